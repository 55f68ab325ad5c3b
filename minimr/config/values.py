"""The values in a job that are more than plain data, such as functions, and how each is read and checked."""

import builtins
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from inspect import isfunction, isgeneratorfunction, signature
from itertools import islice
from math import fsum, isclose
from typing import Any, ClassVar, Protocol, runtime_checkable

from minimr.config.project import Project, is_local
from minimr.data.schema import TYPE_NAMES, ColumnType
from minimr.errors import InvalidJob, brief, suggestion
from minimr.plugins import Partitioner, load_object, name_of, partitioner
from minimr.util.callables import function_name, is_async, is_pairwise
from minimr.util.units import parse_size

_REFERENCE = re.compile(r"[\w.-]+:[\w.]+")


def function_of(value: Any, *arguments: str, may_wait: bool = False) -> Callable[..., Any]:
    """`value`, or what it names as `module:function`. Only one that `may_wait` can be `async`."""
    found: Callable[..., Any] = value
    if isinstance(value, str):
        check_reference(value)
        found = load_object(value)
        if not callable(found):
            raise ValueError(f"{value} is not a function, but a value of type {type(found).__name__}")
    elif not callable(value):
        advice = ". Pass the function itself, without calling it" if hasattr(value, "gi_frame") else ""
        raise ValueError(f"expected a function, not {brief(value)}{advice}")
    if not may_wait and is_async(found):
        raise ValueError(f"{function_name(found)} is `async`, which only a map or filter can be")
    if isfunction(found):
        _check_signature(found, arguments)
    return found


def _check_signature(function: Callable[..., Any], arguments: tuple[str, ...]) -> None:
    # A decorator may supply arguments of its own, so only the outermost function counts.
    taken = signature(function, follow_wrapped=False)
    try:
        taken.bind(*arguments)
    except TypeError:
        raise ValueError(
            f"the function is called with ({', '.join(arguments)}), "
            f"but {function.__name__} takes ({', '.join(taken.parameters)})"
        ) from None


def names_function(value: Any) -> bool:
    """A column's name can hold a colon too, so text is a function only if there is such a module."""
    if not isinstance(value, str):
        return callable(value)
    package = re.split("[.:]", value)[0]
    return bool(_REFERENCE.fullmatch(value) and package and (package in sys.modules or find_spec(package)))


def check_reference(reference: str) -> None:
    """Refuses the usual slips in `module:name`, in better words than a failed import has."""
    if not _REFERENCE.fullmatch(reference) or ".py:" in reference:
        mended = re.sub(r"^\./|\.py\b|\(\)$", "", reference).replace("/", ".").replace("::", ":")
        mended = mended if ":" in mended else ":".join(mended.rsplit(".", 1))
        advice = f" Did you mean {mended!r}?" if _REFERENCE.fullmatch(mended) else ""
        raise ValueError(f"{brief(reference)} is not of the form module:function.{advice}")
    package, folder = re.split("[.:]", reference)[0], Project.entered
    if folder is None or not package:
        return
    is_library = package in sys.modules and not is_local(sys.modules[package])
    taken = is_library or package in sys.stdlib_module_names
    if taken and os.path.isfile(os.path.join(folder, f"{package}.py")):
        raise ValueError(f"{package}.py has the name of one of Python's or minimr's own modules. Rename it")
    if package not in sys.modules and not find_spec(package):
        modules = sorted(name.removesuffix(".py") for name in os.listdir(folder) if name.endswith(".py"))
        raise ValueError(
            f"there is no {package}.py beside the job file, and no such module is installed."
            + suggestion(package, modules)
        )


_TEXT = {"type": "string"}
_COLUMN = {"type": ["string", "integer"]}
BUILT_IN_REDUCERS = (
    "sum",
    "count",
    "min",
    "max",
    "mean",
    "list",
    "first",
    "last",
    "count_distinct",
    "std",
    "median",
)
_OTHER_NAMES = {"avg": "mean", "stddev": "std", "stddev_samp": "std", "nunique": "count_distinct"}
_WITH_ARGUMENTS = {"top": "3", "quantile": "0.9"}
_PYTHON_REDUCERS = ((sum, "sum"), (len, "count"), (min, "min"), (max, "max"), (list, "list"))


class Field:
    """Its constructor raises ValueError or `InvalidJob` for a wrong value."""

    schema: ClassVar[dict[str, Any]] = _TEXT


def _texts(value: Any, what: str) -> tuple[str, ...]:
    items = value if isinstance(value, (list, tuple)) else [value]
    if not items or not all(isinstance(item, (str, int)) and item != "" for item in items):
        raise ValueError(f"expected {what}, not {brief(value)}")
    return tuple(map(str, items))


class Function(Field):
    def __init__(self, value: Any) -> None:
        self.call = function_of(value, "record")


class WaitingFunction(Field):
    def __init__(self, value: Any) -> None:
        self.call = function_of(value, "record", may_wait=True)


def _function_of_group(value: Any) -> Callable[..., Any]:
    function = function_of(value, "key", "values")
    if is_pairwise(function):
        raise ValueError(
            "the function gets a key and all its values, not two values as in Spark. Use a built-in reducer such "
            "as `sum` or `max`, or the reducer lambda key, values: [(key, functools.reduce(your_function, values))]"
        )
    return function


class CombineFunction(Field):
    def __init__(self, value: Any) -> None:
        if any(value in names for names in _PYTHON_REDUCERS):
            raise ValueError("expected a function of (key, values). A built-in `reduce` combines by itself")
        self.call = _function_of_group(value)
        if isgeneratorfunction(self.call) or isgeneratorfunction(type(self.call).__call__):
            raise ValueError("the function must `return` one value, not `yield` it")


class Reducer(Field):
    """Either `built_in` names it, with any `arguments`, or it is `given`: a function or an `Aggregate`."""

    schema: ClassVar[dict[str, Any]] = {"type": ["string", "object"], "examples": list(BUILT_IN_REDUCERS)}

    def __init__(self, value: Any, of_list: bool = False) -> None:
        """With `of_list`, a function takes just the values."""
        value = next((name for builtin, name in _PYTHON_REDUCERS if value is builtin), value)
        self.given: Any = None
        self.built_in: str | None = None
        self.arguments: tuple[Any, ...] = ()
        if isinstance(value, Reducer):
            vars(self).update(vars(value))
        elif isinstance(value, Mapping):
            self.built_in, self.arguments = _with_arguments(value)
        elif isinstance(value, str) and value.isidentifier():
            self.built_in = _built_in(value)
        elif hasattr(found := _loaded(value), "fold_groups"):
            self.given = _whole_aggregate(found)
        elif of_list:
            self.given = function_of(value, "values")
        elif any(value is builtin for builtin in vars(builtins).values() if callable(builtin)):
            raise ValueError(
                f"`{value.__name__}` is not one of the built-in reducers. "
                f"Write lambda key, values: [(key, {value.__name__}(values))]"
            )
        else:
            self.given = _function_of_group(value)


def _loaded(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    check_reference(value)
    return load_object(value)


def _built_in(given: str) -> str:
    if example := _WITH_ARGUMENTS.get(name := given.lower()):
        raise ValueError(
            f"`{name}` needs a number: minimr.{name}({example}), or in a job file {{{name}: {example}}}"
        )
    if name not in BUILT_IN_REDUCERS:
        advice = suggestion(_OTHER_NAMES.get(name, name), BUILT_IN_REDUCERS)
        raise ValueError(f"{given!r} is neither built in nor module:function.{advice}")
    return name


def _with_arguments(keys: Mapping[str, Any]) -> tuple[str, tuple[Any, ...]]:
    """Numbers may come as text, as in a job file."""
    if keys.keys() == {"quantile"}:
        if not re.fullmatch(r"\d*\.?\d+(e-\d+)?", str(keys["quantile"])) or float(keys["quantile"]) > 1:
            raise ValueError(f"`quantile` takes a number from 0 to 1, not {brief(keys['quantile'])}")
        return "quantile", (float(keys["quantile"]),)
    if keys.keys() - {"key"} != {"top"}:
        raise ValueError(f"expected {{top: 3, key: price}} or {{quantile: 0.9}}, not {brief(keys)}")
    if not str(keys["top"]).isdecimal() or not int(keys["top"]):
        raise ValueError(f"`top` takes a whole number of at least 1, not {brief(keys['top'])}")
    return "top", (int(keys["top"]), None if keys.get("key") is None else _key_of_values(keys["key"]))


def _key_of_values(given: Any) -> Any:
    if names_function(given):
        return function_of(given, "value")
    for field in given if isinstance(given, (list, tuple)) and given else [given]:
        if callable(field):
            function_of(field, "value")
        elif isinstance(field, bool) or not isinstance(field, (str, int)) or field == "":
            raise ValueError(
                f"expected a column, a tuple position, a function or a list of those, not {brief(given)}"
            )
    return given


def _whole_aggregate(given: Any) -> Any:
    if isinstance(given, type):
        raise ValueError(f"expected an instance, such as {given.__name__}(), not the class")
    if not type(given).__module__.startswith("minimr.ops."):
        for name in ("start", "add", "merge"):
            if getattr(getattr(given, name), "__qualname__", "") == f"Aggregate.{name}":
                raise ValueError(f"{type(given).__name__} lacks `{name}`, which every Aggregate needs")
    return given


class ColumnsOrFunction(Field):
    schema: ClassVar[dict[str, Any]] = {"anyOf": [_COLUMN, {"type": "array", "items": _COLUMN}]}

    def __init__(self, value: Any) -> None:
        self.value: Callable[..., Any] | tuple[str, ...] = (
            function_of(value, "record")
            if names_function(value)
            else _texts(value, "a column, several, or a function")
        )


class DistinctKey(Field):
    schema: ClassVar[dict[str, Any]] = {"anyOf": [{"type": "boolean"}, ColumnsOrFunction.schema]}

    def __init__(self, value: Any) -> None:
        self.wanted = value is not False
        self.key = None if isinstance(value, bool) else ColumnsOrFunction(value)


class Aggregates(Field):
    schema: ClassVar[dict[str, Any]] = {
        "type": "object",
        "additionalProperties": {
            "anyOf": [{"const": "count"}, {"type": "array", "minItems": 2, "maxItems": 2}]
        },
    }

    def __init__(self, value: Any) -> None:
        if not isinstance(value, Mapping) or not value:
            raise ValueError(
                f"expected columns, such as hits: count or bytes: [size, sum], not {brief(value)}"
            )
        self.results = {str(name): _aggregated(name, given) for name, given in value.items()}


def _aggregated(name: str, given: Any) -> tuple[Any, Reducer]:
    if given is len or (isinstance(given, str) and given.lower() == "count"):
        return None, Reducer("count")
    if not isinstance(given, (list, tuple)) or len(given) != 2:
        raise ValueError(
            f"{name!r} is `count`, or a value and a reducer such as (size, sum), not {brief(given)}"
        )
    field, reducer = given
    if names_function(field):
        field = function_of(field, "record")
    elif isinstance(field, bool) or not isinstance(field, (str, int)):
        raise ValueError(f"the value of {name!r} is a column, a position or a function, not {brief(field)}")
    return field, Reducer(reducer, of_list=True)


class OutputSchema(Field):
    """Column to type: a name from `types`, an Arrow name, a Python class or a pyarrow type. Or a pyarrow schema."""

    schema: ClassVar[dict[str, Any]] = {"type": "object", "additionalProperties": {"type": "string"}}

    def __init__(self, value: Any) -> None:
        if isinstance(value, OutputSchema):
            self.types: dict[str, ColumnType] = value.types
        elif isinstance(value, Mapping) and value:
            self.types = {str(name): _column_type(name, kind) for name, kind in value.items()}
        elif hasattr(value, "empty_table") and len(value):
            self.types = {field.name: _column_type(field.name, field.type, field.nullable) for field in value}
        else:
            raise ValueError(f"expected columns with types, such as {{price: float32}}, not {brief(value)}")


def _column_type(column: Any, given: Any, nullable: bool = True) -> ColumnType:
    given = TYPE_NAMES.get(given, given) if isinstance(given, type) else given
    if isinstance(given, str) and given in TYPE_NAMES.values():
        return ColumnType(given)
    from minimr.data.arrow_types import FAILURES, column_type, type_named

    try:
        return column_type(type_named(given) if isinstance(given, str) else given, nullable)
    except (*FAILURES, AttributeError):
        raise ValueError(
            f"the type of {column!r}, {brief(given)}, is neither one of {', '.join(TYPE_NAMES.values())}, nor an "
            "Arrow type such as float32, list<float32> or decimal(9, 2)"
        ) from None


class ValueOrder(Field):
    schema: ClassVar[dict[str, Any]] = DistinctKey.schema

    def __init__(self, value: Any) -> None:
        self.wanted = value is not False
        self.key = None if isinstance(value, bool) else _key_of_values(value)


def grouping_problems(
    reducer: Reducer | None, combiner: CombineFunction | None, order: ValueOrder | None
) -> Iterator[tuple[str, str]]:
    """Where these three do not go together: the key to blame, and the message."""
    orders_values = order and order.wanted
    if combiner and not reducer:
        yield "combine", "`combine` needs a `reduce` to finish its work."
    if combiner and reducer and not callable(reducer.given):
        name = reducer.built_in or type(reducer.given).__name__
        yield "combine", f"the reducer `{name}` takes no `combine`; it has its own."
    if orders_values and not reducer:
        yield "sort_values", "`sort_values` needs a `reduce`."
    if combiner and orders_values:
        yield (
            "sort_values",
            "`combine` would merge values before `sort_values` could order them. Use one of the two.",
        )


def whole_of(fractions: Sequence[float]) -> float:
    """The sum of a split's fractions, which may differ from 1 only by rounding."""
    if not isclose(total := fsum(fractions), 1):
        raise ValueError(f"the fractions of `split` must add up to 1, not to {total:.10g}")
    return total


@runtime_checkable
class HasRecords(Protocol):
    """A `Dataset` or a `Result`."""

    def plan_node(self) -> Any: ...


class Paths(Field):
    schema: ClassVar[dict[str, Any]] = {"anyOf": [_TEXT, {"type": "array", "items": _TEXT}]}

    def __init__(self, value: Any) -> None:
        self.records = value if isinstance(value, HasRecords) else None
        self.patterns: tuple[str, ...] = () if self.records is not None else _patterns(value)


def _patterns(value: Any) -> tuple[str, ...]:
    items = list(value) if isinstance(value, (list, tuple, set, frozenset)) else [value]
    if isinstance(value, Iterator):
        # Such as `Path.glob`. An iterator of anything else could be endless.
        first = list(islice(value, 1))
        items = [*first, *value] if all(isinstance(item, os.PathLike) for item in first) else items
    if not items:
        raise ValueError("there are no paths in it. For no records at all, use minimr.records([])")
    for item in items:
        if item == "" if isinstance(item, str) else not isinstance(item, os.PathLike):
            advice = "" if isinstance(item, str) else ". Give Python objects as minimr.records(...)"
            raise ValueError(f"expected a path or a list of paths, not {brief(item, 80)}{advice}")
    return tuple(map(os.fspath, items))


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
            if ":" in name:
                check_reference(name)
            self.name, self.plugin = name, partitioner(name, **options)
        elif callable(getattr(name, "plan", None)):
            if options and not isinstance(name, type):
                raise ValueError("options go with a name or a class, not with a partitioner that is set up")
            self.plugin = name(**options) if isinstance(name, type) else name
            self.name = name_of(self.plugin)
        else:
            raise ValueError(f"expected a name, a mapping with `name`, or a partitioner, not {brief(value)}")


class ErrorClasses(Field):
    """One or several, each a class, the name of a built-in one, or `module:Class`."""

    schema: ClassVar[dict[str, Any]] = {"type": ["string", "array"], "items": {"type": "string"}}

    def __init__(self, value: Any) -> None:
        self.classes = tuple(
            map(_error_class, value if isinstance(value, (list, tuple)) and value else [value])
        )


def _error_class(given: Any) -> type[Exception]:
    found = given
    if isinstance(given, str):
        found = function_of(given) if ":" in given else getattr(builtins, given, None)
    if not (isinstance(found, type) and issubclass(found, Exception)):
        raise ValueError(
            f"expected an exception's class, such as OSError or module:Class, not {brief(given)}"
        )
    return found


class Cluster(Field):
    def __init__(self, value: Any) -> None:
        if isinstance(value, (int, list, tuple, Mapping)) or value == "":
            raise ValueError(f"expected an address such as tcp://scheduler:8786, not {brief(value)}")
        self.target = value


def decode(kind: Any, value: Any) -> Any:
    try:
        return kind(value)
    except InvalidJob as error:
        # msgspec adds the key's path only to a ValueError.
        raise ValueError(str(error)) from error
