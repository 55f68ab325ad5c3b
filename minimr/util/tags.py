"""Tags by which the engine's code tells the profiler what kind of work it is.

A tag costs nothing while the code runs. Code without one counts as the nearest tagged code that called it.
"""

from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from minimr.util.callables import nested_code

T = TypeVar("T")


class Tag(NamedTuple):
    kind: str = ""  # As reports name it, such as "read", "shuffle" or "join". If empty, the caller's.
    sink: bool = False  # Its time belongs to the step of the task's sink.


# By identity, since code objects of two files can be equal.
_tags: dict[int, tuple[object, Tag]] = {}
_UNTAGGED = None, Tag()


def tagged(kind: str = "", *, sink: bool = False) -> Callable[[T], T]:
    """Decorates a function, or a class for all the methods that it defines."""

    def decorate(owner: T) -> T:
        for own in (owner, *codes_in(owner)):
            _tags[id(own)] = own, Tag(kind, sink)
        return owner

    return decorate


def tag_of(owner: CodeType | type) -> Tag:
    return _tags.get(id(owner), _UNTAGGED)[1]


def codes_in(owner: Any) -> Iterator[CodeType]:
    """The code of a function or of a class's own methods, with the functions and generators nested in it."""
    if isinstance(owner, type):
        for member in vars(owner).values():
            function = getattr(member, "__wrapped__", member)
            # A named tuple also holds methods of the standard library's, which all named tuples share.
            if hasattr(function, "__code__") and function.__module__ == owner.__module__:
                yield from codes_in(function)
    elif isinstance(code := getattr(owner, "__code__", owner), CodeType):
        yield from nested_code(code)
