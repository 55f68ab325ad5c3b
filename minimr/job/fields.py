"""The values in a job that are more than plain data, and how each is read and described."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, ClassVar

from minimr.errors import InvalidJob, brief, suggestion
from minimr.job.records import Records
from minimr.plugins import Partitioner, load_object, partitioner
from minimr.units import parse_size

_REFERENCE = re.compile(r"[\w.]+:[\w.]+")
_TEXT = {"type": "string"}
_TEXTS = {"anyOf": [_TEXT, {"type": "array", "items": _TEXT}]}
BUILT_IN_REDUCERS = ("sum", "count", "min", "max", "mean", "list")
_PYTHON_REDUCERS = ((sum, "sum"), (len, "count"), (min, "min"), (max, "max"), (list, "list"))


class Field:
    """Its constructor raises ValueError or `InvalidJob` for a wrong value."""

    schema: ClassVar[dict[str, Any]] = _TEXT


def _function(value: Any) -> Callable[..., Any]:
    found: Callable[..., Any] = value
    if isinstance(value, str) and _REFERENCE.fullmatch(value):
        if value.partition(":")[0].endswith(".py"):
            raise ValueError(f"name the module without its extension: {value.replace('.py:', ':')}")
        found = load_object(value)
    if not callable(found):
        raise ValueError(f"{brief(value)} is not a function; in a job file, write module:function")
    return found


def _names_function(value: Any) -> bool:
    """A column's name can hold a colon too, so text is a function only if there is such a module."""
    if not isinstance(value, str):
        return callable(value)
    package = re.split("[.:]", value)[0]
    return bool(_REFERENCE.fullmatch(value) and package and (package in sys.modules or find_spec(package)))


def _texts(value: Any, what: str) -> tuple[str, ...]:
    items = value if isinstance(value, (list, tuple)) else [value]
    if not items or not all(isinstance(item, (str, int)) and item != "" for item in items):
        raise ValueError(f"expected {what}, not {brief(value)}")
    return tuple(map(str, items))


class Function(Field):
    def __init__(self, value: Any) -> None:
        self.call = _function(value)


class Reducer(Field):
    def __init__(self, value: Any) -> None:
        value = next((name for builtin, name in _PYTHON_REDUCERS if value is builtin), value)
        self.call: Callable[..., Any] | None = None
        self.built_in = value.lower() if isinstance(value, str) and ":" not in value else None
        if self.built_in is None:
            self.call = _function(value)
        elif self.built_in not in BUILT_IN_REDUCERS:
            raise ValueError(
                f"{value!r} is neither built in nor module:function.{suggestion(value, BUILT_IN_REDUCERS)}"
            )


class ColumnsOrFunction(Field):
    schema = _TEXTS

    def __init__(self, value: Any) -> None:
        self.value: Callable[..., Any] | tuple[str, ...] = (
            _function(value) if _names_function(value) else _texts(value, "a column, several, or a function")
        )


class ValueOrder(Field):
    schema: ClassVar[dict[str, Any]] = {"type": ["boolean", "string"]}

    def __init__(self, value: Any) -> None:
        self.wanted = value is not False
        self.call = None if isinstance(value, bool) else _function(value)


class Paths(Field):
    schema = _TEXTS

    def __init__(self, value: Any) -> None:
        self.records = value if isinstance(value, Records) else None
        items = value if isinstance(value, (list, tuple)) else [value]
        items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
        if not self.records and not (items and all(isinstance(item, str) and item for item in items)):
            raise ValueError(
                f"expected paths, not {brief(value)}; for Python objects, use minimr.records(...)"
            )
        self.patterns: tuple[str, ...] = () if self.records else tuple(items)


class Size(Field):
    schema: ClassVar[dict[str, Any]] = {"type": ["integer", "string"], "examples": ["256MB", "64KiB"]}

    def __init__(self, value: Any) -> None:
        self.bytes = parse_size(value)


class Partitioning(Field):
    schema: ClassVar[dict[str, Any]] = {
        "anyOf": [_TEXT, {"type": "object", "properties": {"name": _TEXT}, "required": ["name"]}]
    }

    def __init__(self, value: Any) -> None:
        options = dict(value) if isinstance(value, Mapping) else {"name": value}
        name = options.pop("name", None)
        self.plugin: Partitioner
        if isinstance(name, str):
            self.name, self.plugin = name, partitioner(name, **options)
        elif callable(getattr(name, "plan", None)):
            self.plugin = name(**options) if isinstance(name, type) else name
            self.name = str(getattr(self.plugin, "name", type(self.plugin).__name__))
        else:
            raise ValueError(f"expected a name, a mapping with `name`, or a partitioner, not {brief(value)}")


class Cluster(Field):
    def __init__(self, value: Any) -> None:
        self.target = value


def decode(kind: Any, value: Any) -> Any:
    try:
        return kind(value)
    except InvalidJob as error:
        # msgspec adds the key's path only to a ValueError.
        raise ValueError(str(error)) from error
