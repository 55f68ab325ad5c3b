"""What can be told of a user's function without calling it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of all functions, classes and generators that are written within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that the code mentions."""
    return {name for inner in nested_code(code) for name in inner.co_names}


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The values of its closure's variables, but for those that have none yet."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def is_async(function: Any) -> bool:
    from inspect import isasyncgenfunction, iscoroutinefunction  # Most workers never need it.

    calls = (function, type(function).__call__)
    return any(iscoroutinefunction(call) or isasyncgenfunction(call) for call in calls)


# How Spark's `reduceByKey` and `functools.reduce` are usually called. None of these can work on `(key, values)`.
_PAIRWISE: tuple[Any, ...] = (
    lambda a, b: a + b,
    lambda a, b: b + a,
    lambda a, b: a * b,
    lambda a, b: a | b,
    lambda a, b: a & b,
    lambda a, b: max(a, b),
    lambda a, b: min(a, b),
    lambda a, b: a if a > b else b,
    lambda a, b: a if a < b else b,
    lambda a, b: (a[0] + b[0], a[1] + b[1]),
)


def is_pairwise(function: Any) -> bool:
    """Whether it is sure to merge two values into one. Bytecode is compared, so the arguments' names do not matter."""
    if not isinstance(function, FunctionType):
        return getattr(function, "__module__", None) == "_operator"
    code = function.__code__
    has_own_globals = any(name in function.__globals__ for name in code.co_names)  # Such as another `max`.
    known = ((own.__code__.co_code, own.__code__.co_names) for own in _PAIRWISE)
    return not has_own_globals and (code.co_code, code.co_names) in known


def lambda_place(function: Any) -> str:
    """Where a lambda is written, such as job.py:12. Empty for a function that has a name."""
    while isinstance(function, partial):
        function = function.func
    if not isinstance(function, FunctionType) or function.__name__ != "<lambda>":
        return ""
    return f"{os.path.basename(function.__code__.co_filename)}:{function.__code__.co_firstlineno}"


def function_name(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def wrapped_function(function: Any) -> Any:
    """Inside any partials and decorators."""
    for _ in range(10):  # An object may claim to have every attribute.
        is_partial = isinstance(function, partial)
        function = function.func if is_partial else getattr(function, "__wrapped__", function)
    return function


def code_of(function: Any) -> CodeType | None:
    """None for a function that is written in C."""
    with suppress(Exception):  # A user's object may raise anything for an attribute that it lacks.
        function = wrapped_function(function)
        code = getattr(function, "__code__", None) or type(function).__call__.__code__
        return code if isinstance(code, CodeType) else None
    return None
