"""Calling users' functions by their contract.

Only a generator or a comprehension may call them. Under `map` or `filter`, a StopIteration that escapes
from one would pass for the end of the input.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from types import FunctionType
from typing import Any

from minimr.errors import JobFailed, brief

Function = Callable[..., Any]

_GENERATOR_FLAG = 0x20  # inspect.CO_GENERATOR, whose module takes a worker 5 ms to import.


def flat_map(function: Function, role: str, *arguments: Iterable[Any]) -> Iterator[Any]:
    """All that `function` yields or returns for each set of arguments."""
    if type(function) is FunctionType and function.__code__.co_flags & _GENERATOR_FLAG:
        # Safe under `map`: the call runs none of its body, and Python guards the body itself.
        return chain.from_iterable(map(function, *arguments))
    return chain.from_iterable(_results(function, role, zip(*arguments)))


def _results(function: Function, role: str, calls: Iterable[tuple[Any, ...]]) -> Iterator[Iterable[Any]]:
    for arguments in calls:
        result = function(*arguments)
        if type(result) is list:
            yield result
        elif result is not None:
            if isinstance(result, (tuple, Mapping, str, bytes, bytearray)) or not isinstance(
                result, Iterable
            ):
                raise JobFailed(
                    f"The {role} function returned a value of type {type(result).__name__}: {brief(result)}. "
                    "Use `yield` for each result, or return a list of them."
                )
            yield result


def kept(where: Function, records: Iterable[Any]) -> Iterator[Any]:
    return (record for record in records if where(record))
