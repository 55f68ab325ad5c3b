"""The classes that hold a job's checked keys, with the rules between those keys, and the job file's schema.

Each class gets its fields from `typed`, where the keys are declared.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import attrgetter, or_
from string import punctuation
from types import GenericAlias, UnionType
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, Union, cast, get_args, get_origin, is_typeddict

import msgspec
from msgspec import Meta, Struct

from minimr.config import typed
from minimr.config.formats import format_reference
from minimr.config.values import whole_of


class Spec(Struct, forbid_unknown_fields=True):
    if TYPE_CHECKING:  # A type checker cannot see the fields.

        def __getattr__(self, key: str) -> Any: ...
        def __setattr__(self, key: str, value: Any) -> None: ...


S = TypeVar("S", bound=type[Spec])

_SPECS: dict[Any, type[Spec]] = {}  # By the TypedDict of their keys.


def with_fields(keys: Any) -> Callable[[S], S]:
    """Gives a class a field for each of these keys."""

    def decorate(rules: S) -> S:
        fields = [(name, _field_type(own), own.default) for name, own in typed.options_of(keys).items()]
        about = {"__doc__": rules.__doc__, "__module__": __name__}
        spec: Any = msgspec.defstruct(rules.__name__, fields, bases=(rules,), namespace=about, kw_only=True)
        _SPECS[keys] = spec
        return cast(S, spec)

    return decorate


def _field_type(option: typed.Option) -> Any:
    kind = _with_specs(option.kind) | None if option.default is None else _with_specs(option.kind)
    if not option.help:
        return kind
    return Annotated[kind, Meta(description=option.help, extra={"example": option.example})]


def _with_specs(kind: Any) -> Any:
    """The type, with each TypedDict in it replaced by its class here."""
    if get_origin(kind) in (Union, UnionType):
        return reduce(or_, map(_with_specs, get_args(kind)))
    if get_origin(kind) is list:
        return GenericAlias(list, _with_specs(*get_args(kind)))
    return _SPECS[kind] if is_typeddict(kind) else kind


@with_fields(typed.ParsingKeys)
class Parsing(Spec):
    """How a file's bytes become records. Workers get these keys as `io.read.layout.ReadOptions`."""

    def __post_init__(self) -> None:
        if self.format is not None:
            format_reference(self.format)
        if self.quote is not None and self.quote.lower() == "none":
            self.quote: str | None = "none"
        for key, mark in (("quote", None if self.quote == "none" else self.quote), ("escape", self.escape)):
            if mark is not None and (
                len(mark) != 1 or mark not in punctuation or mark in ("_", self.delimiter)
            ):
                examples = '"\'", or the word none' if key == "quote" else "'\\'"
                raise ValueError(
                    f"`{key}` is one punctuation mark in quotes, such as {examples}, not {mark!r}"
                )
        if self.escape is not None and self.escape == (self.quote or '"'):
            self.escape: str | None = None  # A doubled quote is always read as one.
        if self.delimiter is not None and self.delimiter.lower() in ("\\t", "tab"):
            self.delimiter: str | None = "\t"
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"`delimiter` is one character in quotes, such as ';', not {self.delimiter!r}")
        if self.columns and len(set(self.columns)) < len(self.columns):
            twice = next(name for name in self.columns if self.columns.count(name) > 1)
            raise ValueError(f"`columns` has {twice!r} twice")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(
                f"`encoding` is a name such as cp1252 or utf-16, not {self.encoding!r}"
            ) from None


@with_fields(typed.SourceKeys)
class SourceOptions(Parsing):
    """Files, a step's records (step:NAME) or a stored file (store:NAME), and how to read them."""


@with_fields(typed.JoinSideKeys)
class JoinSide(SourceOptions):
    """A source with the key to join it on."""


@with_fields(typed.JoinKeys)
class JoinOptions(Spec):
    def __post_init__(self) -> None:
        for name, side in (("left", self.left), ("right", self.right)):
            if self.how == "cross" and side.key:
                raise ValueError(f"`{name}` has a `key`, but a cross join pairs all records")
            if self.how != "cross" and not side.key:
                raise ValueError(f"`{name}` is not complete: the key `key` is missing")


@with_fields(typed.OutputKeys)
class Output(Spec):
    """A folder of parts, or one file if the path ends in a format's extension."""

    def __post_init__(self) -> None:
        if self.format is not None:
            format_reference(self.format)
        if len(set(self.partition_columns)) < len(self.partition_columns):
            raise ValueError("`partition_by` has a column twice")
        if self.rows_per_file and self.bytes_per_file:
            raise ValueError("`rows_per_file` fixes the size of a part, so it takes no `bytes_per_file`")

    @property
    def partition_columns(self) -> tuple[str, ...]:
        return (self.partition_by,) if isinstance(self.partition_by, str) else self.partition_by


@with_fields(typed.StepKeys)
class Step(Spec):
    def __post_init__(self) -> None:
        if self.split is not None:
            whole_of(list(self.split.values()))


@with_fields(typed.SettingKeys)
class Settings(Spec):
    pass


SETTINGS = Settings.__struct_fields__
STEP_KEYS = Step.__struct_fields__
PATH_SETTINGS = ("scratch", "store", "checkpoint")
# Where each key belongs. A later entry wins.
HOMES = {
    **dict.fromkeys(JoinSide.__struct_fields__, "under a join's `left` and `right`"),
    **dict.fromkeys(SourceOptions.__struct_fields__, "under `input`, or a join's `left` or `right`"),
    **dict.fromkeys(Output.__struct_fields__, "under `output`"),
    **dict.fromkeys(
        ("path", "format", "storage_options"), "under `input`, `output`, or a join's `left` or `right`"
    ),
    **dict.fromkeys(JoinOptions.__struct_fields__, "right under `join`"),
    "select": "under `input` or `join`",
    **dict.fromkeys(STEP_KEYS, "at the top level of a job, or of one of its steps"),
    **dict.fromkeys((*SETTINGS, "steps"), "at the top level of a job"),
}


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in get_args(annotation):
        yield from _parts(inner)


# The parts of each key's type: its classes, and the words that it may be.
DECLARED = {name: list(_parts(own.kind)) for keys in _SPECS for name, own in typed.options_of(keys).items()}
# The keys that hold further keys, each with the class of those.
NESTED = {key: _SPECS[part] for key, parts in DECLARED.items() for part in parts if is_typeddict(part)}


def json_schema() -> dict[str, Any]:
    """The job file's schema, for editors: one step's keys or `steps`, beside the settings."""
    _, parts = msgspec.json.schema_components([Step, Settings], schema_hook=attrgetter("schema"))
    steps = {"type": "array", "items": {"$ref": "#/$defs/Step"}, "minItems": 1}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "minimr job file",
        "type": "object",
        "properties": parts["Step"]["properties"] | {"steps": steps} | parts.pop("Settings")["properties"],
        "additionalProperties": False,
        "$defs": parts,
    }


def _null_last(part: dict[str, Any]) -> dict[str, Any]:
    """Versions of msgspec differ in where they put it, and the schema's file must not."""
    part.get("anyOf", []).sort(key=lambda choice: choice == {"type": "null"})
    return part


if __name__ == "__main__":
    import json

    print(json.dumps(json.loads(msgspec.json.encode(json_schema()), object_hook=_null_last), indent=2))
