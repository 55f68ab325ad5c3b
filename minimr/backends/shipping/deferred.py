"""What a worker puts in the place of a variable that the job does not seem to use."""

import operator
from collections.abc import Callable
from typing import Any

_BUILT_INS = setattr, delattr, repr, str, bytes, format, hash, bool, int, float, len, iter, next, reversed
_OPERATORS = "getitem", "setitem", "delitem", "contains", "eq", "ne", "lt", "le", "gt", "ge", "neg", "invert"
_ARITHMETIC = "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"


class Deferred:
    """Whatever is done to it is done to what `load` gives, which also puts that in the variable."""

    def __init__(self, load: Callable[[], Any]) -> None:
        object.__setattr__(self, "load", load)

    def __get__(self, instance: Any, owner: type) -> Any:
        value = _loaded(self)
        return value.__get__(instance, owner) if hasattr(type(value), "__get__") else value


def _loaded(deferred: Deferred) -> Any:
    return object.__getattribute__(deferred, "load")()


def _forward(name: str, operation: Callable[..., Any]) -> None:
    def method(self: Deferred, /, *arguments: Any, **keywords: Any) -> Any:
        return operation(_loaded(self), *arguments, **keywords)

    setattr(Deferred, f"__{name}__", method)


def _forward_all() -> None:
    """Python looks for special methods in the class, so `__getattribute__` alone would miss them."""
    for function in _BUILT_INS:
        _forward(function.__name__, function)
    for name in _OPERATORS:
        _forward(name, getattr(operator, name))
    for name in _ARITHMETIC:
        operation = getattr(operator, f"__{name}__")
        _forward(name, operation)
        _forward(f"r{name}", lambda value, other, operation=operation: operation(other, value))
    _forward("getattribute", getattr)
    _forward("call", lambda value, /, *arguments, **keywords: value(*arguments, **keywords))
    _forward("enter", lambda value: value.__enter__())
    _forward("exit", lambda value, *details: value.__exit__(*details))


_forward_all()
