"""Lists, named tuples and dataclasses as columns, one for each field. Pickling each would take ten times as long.

>>> from collections import namedtuple
>>> Hit = namedtuple("Hit", "url size")
>>> hits = Objects([["/", "/a"], [5, 7]], 2, Hit)
>>> hits.records(), hits.part("size")
([Hit(url='/', size=5), Hit(url='/a', size=7)], [5, 7])
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

from minimr.data.column import Column, Composite, compacted, values_of

# A class with one of these of its own has a say in how it is copied, or in what its attributes are.
_HOOKS = (
    *("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getattribute__", "__del__"),
    *("__iter__", "__len__", "__getitem__"),
)


class _Plain:
    pass


@lru_cache(maxsize=256)
def field_names(kind: Any) -> tuple[str, ...] | None:
    """Those of a named tuple or a dataclass, if the fields can be all that there is to an instance."""
    if issubclass(kind, tuple):
        names, base = getattr(kind, "_fields", None), tuple
        if kind.__dictoffset__ or type(names) is not tuple:
            return None
        is_plain = all(type(getattr(kind, name, None)).__name__ == "_tuplegetter" for name in names)
    else:
        names, base = tuple(getattr(kind, "__dataclass_fields__", ())), object  # type: ignore[assignment]
        is_plain = kind.__new__ is object.__new__ and kind.__basicsize__ == _Plain.__basicsize__
        is_plain = is_plain and not any(hasattr(getattr(kind, name, None), "__set__") for name in names)
    has_hook = any(getattr(kind, hook, None) is not getattr(base, hook, None) for hook in _HOOKS)
    return names if names and is_plain and not has_hook else None


def fields_of(value: Any) -> Sequence[Any] | None:
    """If it can be one of some `Objects`."""
    kind: Any = type(value)
    if kind is list:
        return list(value)
    if (names := field_names(kind)) is None:
        return None
    if isinstance(value, tuple):
        return value if len(value) == len(names) else None
    attributes = getattr(value, "__dict__", {})
    return list(attributes.values()) if tuple(attributes) == names else None


class Objects(Composite):
    """Instances of one `kind`. As with a pickle, each reader gets its own, and no `__init__` is called."""

    def __init__(self, parts: Sequence[Column], size: int, kind: Any) -> None:
        super().__init__(parts, size)
        self.kind = kind

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.kind, len(self.parts)

    def like(self, parts: Sequence[Column], size: int) -> "Objects":
        return Objects(parts, size, self.kind)

    def part(self, name: Any) -> Column | None:
        """The column of this attribute."""
        names = field_names(self.kind) or ()
        return self.parts[names.index(name)] if name in names else None

    def records(self) -> Sequence[Any]:
        rows = zip(*map(values_of, self.parts))
        if self.kind is list:
            return list(map(list, rows))
        if issubclass(self.kind, tuple):
            return list(map(tuple.__new__, repeat(self.kind), rows))
        objects, names = list(map(object.__new__, repeat(self.kind, self.size))), field_names(self.kind)
        for own, row in zip(objects, rows):
            own.__dict__.update(zip(names or (), row))
        return objects

    def __reduce__(self) -> tuple[Any, ...]:
        return Objects, (list(map(compacted, self.parts)), self.size, self.kind)
