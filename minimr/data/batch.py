"""Records in batches, and the splits of the input that give them.

A batch is a column of records, in one of three kinds: `Columns` of dicts, `Tuples`, or any `Rows`. A table travels
by column for as long as no function needs its rows, since making a dict of each row costs more than most of what is
done with it.

Every reading of a split numbers its blocks, and the records within each, alike. That lets one worker take over
from another at any record.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from itertools import chain, repeat
from operator import length_hint
from sys import intern
from typing import Any, Literal, NamedTuple, Protocol

from minimr.data.column import Column, Composite, compacted, is_array, take, values_of
from minimr.data.columns import Row, items_by_position, kinds_of
from minimr.data.objects import Objects
from minimr.errors import JobFailed, brief


class Batch(Composite):
    """Some records, which no function of the user's can change any more. It can be pickled."""

    names: tuple[Any, ...] | None = None  # Set if it is a table: then each record is a dict of these columns.
    path: str | None = None
    origin: "Origin | None" = None  # Of its first record, if all come straight from the input.

    @property
    def objects(self) -> Objects | None:
        """Its records, if those are lists or instances that it holds by field."""
        return None

    def column(self, position: int) -> Sequence[Any]:
        """One of its parts, as Python objects."""
        return values_of(self.parts[position])

    def columns(self) -> list[Sequence[Any]]:
        return list(map(self.column, range(len(self.parts))))

    def each(self) -> Iterator[Any]:
        """Its records, made as late as they can be. One that is dropped at once costs the collector nothing."""
        return iter(self.records())

    def take(self, positions: Sequence[int]) -> "Batch":
        return self.like([take(part, positions) for part in self.parts], len(positions))

    def slice(self, start: int, stop: int) -> "Batch":
        return self.take(range(start, stop))

    def between(self, start: int, stop: int) -> "Batch":
        """A slice that keeps its origin."""
        if stop - start == self.size:
            return self
        part = self.slice(start, stop)
        part.origin = self.origin and self.origin._replace(position=self.origin.position + start)
        return part

    def select(self, positions: Sequence[int], names: tuple[Any, ...]) -> "Columns":
        """These columns of a table, under these names."""
        return Columns(names, [self.parts[position] for position in positions], self.size, path=self.path)

    def traced_to(self, origin: "Origin") -> "Batch":
        """A twin with this origin. The origin refers to this batch, and a cycle would keep both in memory."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), origin=origin)
        return twin

    def arrow(self) -> Any:
        """An Arrow table, if it has one without going through Python's values."""
        return None


class Rows(Batch):
    """Records of any kind, as one column."""

    def __init__(self, records: Column) -> None:
        super().__init__([records], len(records))

    def like(self, parts: Sequence[Column], size: int) -> "Rows":
        return Rows(parts[0])

    @property
    def objects(self) -> Objects | None:
        return self.parts[0] if isinstance(self.parts[0], Objects) else None

    def records(self) -> Sequence[Any]:
        self.parts = [values_of(self.parts[0])]
        records: Sequence[Any] = self.parts[0]
        return records

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (compacted(self.parts[0]),)


class Tuples(Batch):
    """Tuples of one length, with a column for each position.

    >>> Tuples([[1, 2], ["x", "y"]], 2).records()
    [(1, 'x'), (2, 'y')]
    """

    def records(self) -> Sequence[Any]:
        return list(self.each())

    def each(self) -> Iterator[Any]:
        return zip(*self.columns()) if self.parts else repeat((), self.size)


class Columns(Batch):
    """A table: dicts of this `kind` with the same keys, with a column for each key. `path` is its file, for errors.

    >>> Columns(("a", "b"), [[1, 2], ["x", "y"]], 2).records()
    [{'a': 1, 'b': 'x'}, {'a': 2, 'b': 'y'}]
    """

    names: tuple[Any, ...]

    def __init__(
        self,
        names: Sequence[Any],
        parts: Sequence[Column],
        size: int,
        kind: type = Row,
        path: str | None = None,
    ) -> None:
        super().__init__(parts, size)
        self.names = tuple(names)
        self.kind = kind
        self.path = path

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.kind, self.names

    def like(self, parts: Sequence[Column], size: int) -> "Columns":
        return Columns(self.names, parts, size, self.kind, self.path)

    def records(self) -> Sequence[Any]:
        return list(self.each())

    def each(self) -> Iterator[Any]:
        if not self.parts:
            return map(self.kind, repeat((), self.size))
        copy = dict.copy if self.kind is dict else self.kind
        # A function's own texts are interned, and a dict is quickest to find the very same object.
        names = [intern(name) if type(name) is str else name for name in self.names]
        return row_filler(len(names), "copy(d)")(zip(*self.columns()), {}, copy, *names)

    def column(self, position: int) -> Sequence[Any]:
        return python_values(self.parts[position], self.names[position], self.path)

    def arrow(self) -> Any:
        if not self.parts or not all(map(is_array, self.parts)) or set(map(type, self.names)) != {str}:
            return None
        import pyarrow

        return pyarrow.Table.from_arrays(list(self.parts), list(self.names))

    def __reduce__(self) -> tuple[Any, ...]:
        return Columns, (
            self.names,
            list(map(compacted, self.parts)),
            self.size,
            self.kind,
            self.path and "".join(self.path),
        )


@lru_cache(maxsize=64)
def row_filler(width: int, gives: Literal["d", "copy(d)"]) -> Callable[..., Iterator[Any]]:
    """A loop that fills one dict `d` with each row. Even with a copy, it is faster than `dict(zip(...))`."""
    names = [f"name{position}" for position in range(width)]
    source = f"lambda rows, d, copy, {', '.join(names)}: ({gives} for d[{'], d['.join(names)}], in rows)"
    maker: Callable[..., Iterator[Any]] = eval(compile(source, f"{__file__} (written for a width)", "eval"))
    return maker


def python_values(column: Column, name: str, path: str | None) -> Sequence[Any]:
    """`values_of`, with an error that says where a value is that Python cannot hold."""
    try:
        return values_of(column)
    except (ValueError, OverflowError) as error:
        if not is_array(column):
            raise
        place = f"{path}: " if path else ""
        if "would lose data" not in str(error) and "nanosecond" not in str(error).lower():
            raise JobFailed(f"{place}Column {name!r} has a value that Python cannot hold: {error}") from None
        advice = "Save it in microseconds."
        if getattr(column.type, "unit", None) == "ns":
            advice = "List it under `types` as `str`, or as `int` for a count of nanoseconds."
        raise JobFailed(
            f"{place}Column {name!r} has nanoseconds, which Python's times cannot hold. {advice}"
        ) from None


def as_batch(column: Column) -> Batch:
    return column if isinstance(column, Batch) else Rows(column)


def parts_of(tuples: Column, width: int) -> Sequence[Column]:
    """A column for each position of tuples of this width."""
    return tuples.parts if isinstance(tuples, Tuples) else list(zip(*values_of(tuples))) or [[]] * width


def as_tuples(records: Sequence[Any], kinds: set[type]) -> Tuples | None:
    """If all are tuples of one length. `kinds` are their types."""
    parts = items_by_position(records) if kinds == {tuple} else None
    return Tuples(parts, len(records)) if parts else None


def as_table(records: Sequence[Any], kinds: set[type] | None = None) -> Columns | None:
    """If all are dicts with the same names in the same order, as they usually are, and not far wider than many."""
    if (kinds or kinds_of(records)) not in ({dict}, {Row}) or not 0 < (
        width := len(names := list(records[0]))
    ) <= 16 * len(records):
        return None
    if set(map(type, names)) != {str} or set(map(len, records)) != {width}:
        return None
    if list(chain.from_iterable(records)) != names * len(records):
        return None
    values = list(chain.from_iterable(map(dict.values, records)))
    return Columns(names, [values[at::width] for at in range(width)], len(records), type(records[0]))


class Place(NamedTuple):
    """Where a batch lies in its task's input. Numbers may have gaps, where rows are blank."""

    block: int
    first: int  # The number, within the block, of the batch's first record.
    block_size: int  # One more than the last record number in this block.
    blocks: int  # Blocks in the input; an estimate will do.


class Named(NamedTuple):
    """A record or a key, as messages and reports show it."""

    noun: str
    text: str = ""

    def __str__(self) -> str:
        return f"{self.noun} {self.text}".rstrip()


def named_record(record: Any, noun: str = "record") -> Named:
    return Named(noun, brief(record, 400))


def named_key(group: tuple[Any, Any]) -> Named:
    return Named("key", brief(group[0]))


class InputBatch(NamedTuple):
    """Consecutive records of one block and one file, with what is needed to say where each came from."""

    place: Place
    batch: Batch
    path: str | None = None
    # The line in the file of the record at this position in the batch. Called for errors only.
    line_of: Callable[[int], int | None] | None = None
    # A number for each record that is the same however the file is split, such as its offset.
    ids: Callable[[], Sequence[int]] | None = None
    describe: Callable[[Any], Named] = named_record

    @property
    def size(self) -> int:
        return self.batch.size


class Origin(NamedTuple):
    """The record of a task's input that another record was made from."""

    source: InputBatch
    position: int
    branch: int = 0  # Tells apart the records that a `flat_map` has made of it, where a sample needs that.

    @property
    def record(self) -> Any:
        return self.source.batch.slice(self.position, self.position + 1).records()[0]

    @property
    def line(self) -> int | None:
        return self.source.line_of(self.position) if self.source.line_of else None

    @property
    def place(self) -> str:
        """Such as "in sales.csv, line 7". Empty if it is from no file."""
        path, line = self.source.path, self.line
        return f"in {path}{f', line {line}' if line else ''}" if path else ""

    @property
    def named(self) -> Named:
        return self.source.describe(self.record)

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.place, f"on the {self.named}"]))


class Cursor(NamedTuple):
    """A loop over a batch's records. The iterator shows how far it has come, so the loop need count nothing."""

    source: InputBatch
    stop: int  # The position at which the loop ends.
    countdown: Iterator[Any]  # Loses an item with each record.

    @property
    def origin(self) -> Origin:
        return Origin(self.source, max(self.stop - 1 - length_hint(self.countdown), 0))


class BadRecord(NamedTuple):
    """A record that cannot be read, and that reading can go on after."""

    place: Place
    path: str
    line_of: Callable[[], int | None]
    cause: str
    text: str


class ReadContext(NamedTuple):
    """What a task offers to the split that it reads. The defaults serve for reading outside any task."""

    nodes: Collection[str] = ()  # The nodes of the store that this worker is on.
    scratch: str | None = None
    load: Callable[[Any], bytes] = bytes  # Fetches bytes that an earlier task has unpacked and stored.
    increment: Callable[[str, int], None] = lambda counter, number: None
    # Adds to a counter for a block, which counts once even if several attempts share that block.
    add_count: Callable[[int, str, int], None] = lambda block, counter, number: None


NO_TASK = ReadContext()


class Split(Protocol):
    """The part of an input that one task reads. It can be pickled."""

    @property
    def size(self) -> int:
        """Bytes of input."""

    @property
    def homes(self) -> tuple[str, ...]:
        """The nodes of the store that hold it."""

    def describe(self) -> str: ...

    def read(
        self, first_block: int, columns: Sequence[str] | None, context: ReadContext = NO_TASK
    ) -> Iterator[InputBatch | BadRecord]:
        """Everything from `first_block` on, in order; with `columns`, as tables of those alone.

        Raises `JobFailed` where reading cannot go on.
        """
        ...
