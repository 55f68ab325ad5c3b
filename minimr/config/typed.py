"""Every key of a job, declared once: `name: Annotated[the type that Python takes, Option(...)]`.

Type checkers and editors read the first half. From the second, `spec` makes the classes that check a job, and so
the job file's schema. None always means that a key is not set.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from datetime import timedelta
from inspect import Parameter, signature
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypedDict, TypeVar, get_args, get_origin

from msgspec import NODEFAULT, Meta

from minimr.config import values
from minimr.config.formats import BUNDLED
from minimr.config.values import HasRecords as HasRecords
from minimr.plugins import Partitioner

F = TypeVar("F", bound=Callable[..., Any])


class Option(NamedTuple):
    kind: (
        Any  # What the value is checked as and becomes: a type that msgspec knows, or a class from `values`.
    )
    default: Any = None
    # For editors, and for its flag of `minimr store put`.
    example: str = ""
    help: str = ""


def options_of(keys: Any) -> dict[str, Option]:
    """Of one of the classes below."""
    return {name: get_args(annotation)[1] for name, annotation in keys.__annotations__.items()}


class TableLike(Protocol):
    """A pandas or Polars DataFrame, or an Arrow table."""

    @property
    def columns(self) -> Any: ...

    @property
    def shape(self) -> tuple[int, int]: ...


class Folding(Protocol):
    """A `minimr.Aggregate`."""

    def merge(self, state: Any, other: Any, /) -> Any: ...


# What Python takes.
Path = str | os.PathLike[str]
Paths = Path | Sequence[Path] | Set[Path] | Iterator[Path]
Size = int | str
RecordFunction = str | Callable[[Any], Any]  # Text is `module:function`.
Field = str | int | Callable[[Any], Any]
Key = Field | Sequence[Field]
BuiltInReducer = Literal["mean"] | Callable[[Any], Any]
Reducer = str | Callable[..., Any] | Folding | Mapping[str, Any]
Aggregated = str | tuple[Field, Reducer] | list[Any]
Partitioning = str | Mapping[str, Any] | Partitioner | type
ErrorClass = str | type[Exception]

# Words, and values with bounds.
How = Literal["inner", "left", "right", "full", "semi", "anti", "cross"]
Kernels = Literal["auto", "arrow", "python"]
BatchFormat = Literal["list", "pandas", "arrow", "numpy"]
Compression = Literal["gzip", "bz2", "xz", "zstd"]
TypeName = Literal["int", "float", "decimal", "date", "datetime", "bool", "str"]
ErrorHandling = Literal["strict", "replace"]
Mark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy"]
Locality = Literal["prefer", "strict"]
Overwrite = bool | Literal["partitions"]
UNBOUNDED = 1 << 60
Count = Annotated[int, Meta(ge=0, le=UNBOUNDED)]
BatchSize = Annotated[int, Meta(ge=1, le=UNBOUNDED)]
Threads = Annotated[int, Meta(ge=1, le=10_000)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Seconds = Annotated[float, Meta(gt=0, le=10**9)]
Text = Annotated[str, Meta(min_length=1)]
Format = Annotated[str, Meta(examples=list(BUNDLED))]  # Or a plugin's name.
SomeColumns = Annotated[tuple[str, ...], Meta(min_length=1)]


class ParsingKeys(TypedDict, total=False):
    format: Annotated[
        str | None, Option(Format, None, "csv", "the file's format (default: by its extension)")
    ]
    columns: Annotated[
        Sequence[str] | None, Option(SomeColumns, None, "A,B", "names for a file with no header row")
    ]
    types: Annotated[
        Mapping[str, str | type] | None,
        Option(dict[str, TypeName], None, "A=int,B=date", "int, float, decimal, date, datetime, bool or str"),
    ]
    missing: Annotated[
        str | Sequence[str] | None, Option(str | tuple[str, ...], (), "TEXT", "texts that mean no value")
    ]
    delimiter: Annotated[str | None, Option(str, None, "CHARACTER", "what lies between two fields")]
    quote: Annotated[
        str | None, Option(str, None, "CHARACTER", "what encloses a field; or none, to make quotes data")
    ]
    escape: Annotated[str | None, Option(str, None, "CHARACTER", "what makes the next character data")]
    encoding: Annotated[str | None, Option(str, None, "NAME", "such as cp1252 or utf-16")]
    errors: Annotated[
        ErrorHandling | None,
        Option(ErrorHandling, None, "replace", "replace reads undecodable bytes as U+FFFD"),
    ]
    skip_rows: Annotated[int | None, Option(Count, 0, "N", "lines above the header")]
    header: Annotated[
        bool | None, Option(bool, help="whether the first row is the header, whatever it holds")
    ]
    decimal: Annotated[
        str | Mapping[str, str] | None,
        Option(Mark | dict[str, Mark], None, "MARK", "the decimal mark: . or ,"),
    ]
    date_order: Annotated[
        str | Mapping[str, str] | None, Option(DateOrder | dict[str, DateOrder], None, "ORDER", "dmy or mdy")
    ]


class ReadKeys(ParsingKeys, total=False):
    where: Annotated[RecordFunction | None, Option(values.Function)]
    select: Annotated[Sequence[str] | None, Option(SomeColumns)]
    block_sample: Annotated[float | None, Option(Annotated[float, Meta(gt=0, le=1)])]
    sample: Annotated[float | None, Option(Fraction)]
    storage_options: Annotated[Mapping[str, Any] | None, Option(dict[str, Any])]


class SourceKeys(ReadKeys, total=False):
    path: Annotated[Paths | HasRecords, Option(values.Paths, NODEFAULT)]


class JoinSideKeys(SourceKeys, total=False):
    key: Annotated[Key | None, Option(values.ColumnsOrFunction)]


class JoinKeys(TypedDict, total=False):
    left: Annotated[JoinSideKeys, Option(JoinSideKeys, NODEFAULT)]
    right: Annotated[JoinSideKeys, Option(JoinSideKeys, NODEFAULT)]
    how: Annotated[How, Option(How, "inner")]
    select: Annotated[Sequence[str] | None, Option(SomeColumns)]


class WriteKeys(TypedDict, total=False):
    format: Annotated[str | None, Option(Format)]
    compression: Annotated[Compression | None, Option(Compression)]
    partition_by: Annotated[str | Sequence[str] | None, Option(Text | tuple[Text, ...], ())]
    rows_per_file: Annotated[int | None, Option(BatchSize)]
    bytes_per_file: Annotated[Size | None, Option(values.Size)]
    schema: Annotated[Any, Option(values.OutputSchema)]
    append: Annotated[bool | None, Option(bool, False)]
    storage_options: Annotated[Mapping[str, Any] | None, Option(dict[str, Any])]


class OutputKeys(WriteKeys, total=False):
    path: Annotated[Path, Option(Text, NODEFAULT)]
    overwrite: Annotated[Overwrite | None, Option(Overwrite)]  # By default, the setting.


class DistributionKeys(TypedDict, total=False):
    reducers: Annotated[int | None, Option(Annotated[int, Meta(ge=1, le=100_000)])]
    partitioner: Annotated[Partitioning | None, Option(values.Partitioning)]


class SettingKeys(DistributionKeys, total=False):
    workers: Annotated[int | None, Option(Annotated[int, Meta(ge=0, le=1024)])]
    memory: Annotated[Size | None, Option(values.Size)]
    split_size: Annotated[Size | None, Option(values.Size)]
    scratch: Annotated[Path | None, Option(Text)]
    retries: Annotated[int | None, Option(Count, 3)]
    timeout: Annotated[float | timedelta | None, Option(Seconds)]
    max_bad_records: Annotated[int | None, Option(Count, 0)]
    max_record_size: Annotated[Size | None, Option(values.Size)]
    store: Annotated[Path | None, Option(Text)]
    locality: Annotated[Locality | None, Option(Locality, "prefer")]
    cluster: Annotated[Any, Option(values.Cluster)]
    max_errors: Annotated[float | None, Option(Count | Share, 0)]
    record_timeout: Annotated[float | timedelta | None, Option(Seconds)]
    resume: Annotated[bool | None, Option(bool, False)]
    checkpoint: Annotated[Path | None, Option(Text)]
    profile: Annotated[bool | None, Option(bool, True)]
    overwrite: Annotated[Overwrite | None, Option(Overwrite, False)]
    takeover: Annotated[bool | None, Option(bool, True)]
    kernels: Annotated[Kernels, Option(Kernels, "auto")]
    progress: Annotated[bool | None, Option(bool, False)]


class CallKeys(TypedDict, total=False):
    threads: Annotated[int | None, Option(Threads)]
    retry: Annotated[int | None, Option(Annotated[int, Meta(ge=0, le=10_000)])]
    retry_on: Annotated[ErrorClass | Sequence[ErrorClass] | None, Option(values.ErrorClasses)]
    rate: Annotated[float | None, Option(Annotated[float, Meta(ge=1e-6, le=10**9)])]
    concurrency: Annotated[int | None, Option(Threads)]


class StepKeys(DistributionKeys, CallKeys, total=False):
    name: Annotated[str | None, Option(Text)]
    input: Annotated[
        Paths | HasRecords | SourceKeys | Sequence[Path | HasRecords | SourceKeys] | None,
        Option(str | list[str | SourceKeys] | SourceKeys),
    ]
    join: Annotated[JoinKeys | None, Option(JoinKeys)]
    filter: Annotated[RecordFunction | None, Option(values.WaitingFunction)]
    map: Annotated[RecordFunction | None, Option(values.WaitingFunction)]
    map_batches: Annotated[RecordFunction | None, Option(values.WaitingFunction)]
    batch_size: Annotated[int | None, Option(BatchSize)]
    batch_format: Annotated[BatchFormat | None, Option(BatchFormat)]
    distinct: Annotated[bool | Key | None, Option(values.DistinctKey)]
    combine: Annotated[str | Callable[[Any, Sequence[Any]], Any] | None, Option(values.CombineFunction)]
    reduce: Annotated[Reducer | None, Option(values.Reducer)]
    group_by: Annotated[Key | None, Option(values.ColumnsOrFunction)]
    aggregate: Annotated[Mapping[str, Aggregated] | None, Option(values.Aggregates)]
    sort: Annotated[bool | None, Option(bool, False)]
    sort_values: Annotated[bool | Key | None, Option(values.ValueOrder)]
    order_by: Annotated[Key | None, Option(values.ColumnsOrFunction)]
    shuffle: Annotated[bool | None, Option(bool, False)]
    limit: Annotated[int | None, Option(Count)]
    with_index: Annotated[bool, Option(bool, False)]
    split: Annotated[Mapping[str, float] | None, Option(dict[Text, Fraction])]
    seed: Annotated[int | None, Option(int)]
    output: Annotated[Path | OutputKeys | None, Option(Text | OutputKeys)]


# What a function takes as `**keys`. It takes them apart, and has each part checked.


class ActionKeys(SettingKeys, total=False):
    config: Path | None


class RunKeys(ActionKeys, total=False):
    output: Path | OutputKeys | None


class WriteActionKeys(ActionKeys, WriteKeys, total=False):
    pass


class JobKeys(StepKeys, SettingKeys, total=False):
    steps: Sequence[StepKeys] | None


def _without_option(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def takes(keys: Any) -> Callable[[F], F]:
    """Lets `help` and a notebook's completion list the keys that a function takes as `**keys`."""

    def decorate(function: F) -> F:
        own = signature(function)
        named = [
            parameter for parameter in own.parameters.values() if parameter.kind < Parameter.VAR_POSITIONAL
        ]
        named += [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=_without_option(kind))
            for name, kind in keys.__annotations__.items()
        ]
        function.__signature__ = own.replace(parameters=named)  # type: ignore[attr-defined]
        return function

    return decorate
