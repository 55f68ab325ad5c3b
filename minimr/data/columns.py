"""Columns and rows. In a column's name, case and outer spaces do not count unless two names differ only so."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from itertools import chain, islice, repeat
from operator import iadd
from typing import Any, NamedTuple

from minimr.errors import InvalidJob, JobFailed, suggestion

ColumnNames = tuple[str, ...] | None  # None where only running can tell, or where the records are not dicts.
Names = frozenset[Any] | None  # The columns that are needed; None means whole records.
ExactNames = frozenset[
    tuple[str, str]
]  # Each a step, and a column that no other letter case stands for there.

MOST_COLUMNS = 10_000


class Alike(tuple[Any, ...]):
    """Values that are known to be of exactly one type, that of the first."""

    __slots__ = ()


def kinds_of(values: Iterable[Any]) -> set[type]:
    return set(map(type, values[:1] if type(values) is Alike else values))


def items_by_position(tuples: Sequence[Any]) -> Sequence[Sequence[Any]] | None:
    """A column for each position, if all are plain tuples of one length, and not wider than they are many."""
    if not tuples or type(tuples[0]) is not tuple or not 0 < (width := len(tuples[0])) <= max(len(tuples), 8):
        return None
    if set(map(type, tuples)) != {tuple} or set(map(len, tuples)) != {width}:
        return None
    items: list[Any] = reduce(iadd, tuples, [])
    return [items[position::width] for position in range(width)]


def folded(name: object) -> object:
    return name.strip().casefold() if isinstance(name, str) else name


class ColumnIndex(NamedTuple):
    """Finds a name among many in constant time."""

    names: tuple[Any, ...]
    exact: dict[Any, int]
    by_folded: dict[object, int | None]  # None where two names are alike.

    @classmethod
    @lru_cache(maxsize=256)
    def of(cls, names: tuple[Any, ...]) -> "ColumnIndex":
        by_folded: dict[object, int | None] = {}
        for position, name in enumerate(map(folded, names)):
            by_folded[name] = None if name in by_folded else position
        return cls(names, {name: position for position, name in reversed(list(enumerate(names)))}, by_folded)

    def find(self, name: Any) -> int | None:
        """Where `name` stands, or None if it is absent or could mean two columns."""
        position = self.exact.get(name)
        return self.by_folded.get(folded(name)) if position is None else position


def find_column(name: Any, names: tuple[Any, ...]) -> int | None:
    return ColumnIndex.of(names).find(name)


def column_meant(name: str, columns: tuple[str, ...], owner: str) -> str:
    """The column that `name` means. If there is none, the error says that `owner` lacks it."""
    position = find_column(name, columns)
    if position is None:
        advice = suggestion(name, map(str, columns)) + header_hint(name, columns)
        raise InvalidJob(f"{owner} has no column {name!r}.{advice}")
    return columns[position]


def present(columns: tuple[str, ...] | None, wanted: Iterable[Any] | None) -> tuple[str, ...] | None:
    """Those of the `columns` that the `wanted` names may mean, in their own order."""
    if columns is None or wanted is None:
        return columns
    meant = {folded(str(name)) for name in wanted}
    return tuple(name for name in columns if folded(str(name)) in meant)


def keys_of(records: Sequence[Any]) -> tuple[Any, ...] | None:
    """The keys of the records, in order of appearance; None unless all are dicts."""
    if not all(issubclass(kind, dict) for kind in set(map(type, records))):
        return None
    return tuple(dict.fromkeys(chain.from_iterable(dict.fromkeys(map(tuple, records)))))


def merged_columns(found: Sequence[tuple[str, ...] | None]) -> tuple[str, ...] | None:
    """It stops at one more than `MOST_COLUMNS`, since dicts may have any number of different keys."""
    if None in found:
        return None
    return tuple(islice(dict.fromkeys(name for names in found for name in names or ()), MOST_COLUMNS + 1))


def header_hint(name: str, known: Iterable[object]) -> str:
    """A sentence for an error about a missing column, unless the name looks merely misspelt."""
    from difflib import get_close_matches

    if get_close_matches(name.lower(), [str(folded(other)) for other in known], n=1, cutoff=0.65):
        return ""
    return " If a file's first line is not its header, set `skip_rows` or `columns`."


class MissingColumn(KeyError):
    """Its `args` are those of the KeyError that a plain dict raises."""

    known: tuple[Any, ...] = ()


# Every name that has been read in another spelling than its column's. Assigning to any other needs no closer look.
_read_by_alias: set[Any] = set()
_set_item = dict.__setitem__
_changes = 0


def row_changes() -> int:
    """Grows whenever a `Row` is changed. While it does not, rows still equal the columns that they were made of."""
    return _changes


def _note_change() -> None:
    global _changes
    _changes += 1


class Row(dict[str, Any]):
    """A record by column: a dict in which `row["sku"]` also reads the column "SKU ".

    Assigning to a name in another case adds a column, unless the column has been read by that name.
    """

    __slots__ = ("_aliases", "_index")
    _aliases: dict[Any, Any]  # The column behind each other spelling that has been read.
    _index: ColumnIndex  # Of its columns, when a name was last looked up.

    def _column(self, name: Any) -> Any:
        """The column that a name which is not in the dict means, or None."""
        index = getattr(self, "_index", None)
        position = index.find(name) if index and len(index.names) == len(self) else None
        if index is None or position is None or not dict.__contains__(self, index.names[position]):
            self._aliases = getattr(self, "_aliases", {})
            index = self._index = ColumnIndex.of(tuple(self))
            if (position := index.find(name)) is None:
                return None
        _read_by_alias.add(name)
        self._aliases[name] = index.names[position]
        return index.names[position]

    def __missing__(self, name: str) -> Any:
        if (column := self._column(name)) is None:
            error = MissingColumn(name)
            error.known = tuple(self)
            raise error
        return self[column]

    def __contains__(self, name: object) -> bool:
        return dict.__contains__(self, name) or self._column(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def __setitem__(self, name: str, value: Any) -> None:
        global _changes
        _changes += 1
        if name in _read_by_alias and dict.__contains__(
            self, column := getattr(self, "_aliases", {}).get(name, name)
        ):
            name = column
        _set_item(self, name, value)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def __reduce__(self) -> tuple[Any, ...]:
        # By default pickle assigns field by field, which is slow.
        return type(self), (dict(self),)

    def __ior__(self, fields: Any) -> "Row":  # type: ignore[override]
        self.update(fields)
        return self

    def __or__(self, fields: Any) -> "Row":  # type: ignore[override]
        return self.copy().__ior__(fields)

    def update(self, fields: Any = (), /, **more: Any) -> None:
        _note_change()
        if not hasattr(self, "_aliases"):
            dict.update(self, fields, **more)
            return
        for name, value in dict(fields, **more).items():
            self[name] = value

    def pop(self, name: str, *default: Any) -> Any:
        _note_change()
        column = name if dict.__contains__(self, name) else self._column(name)
        return dict.pop(self, name if column is None else column, *default)

    def popitem(self) -> tuple[str, Any]:
        _note_change()
        return dict.popitem(self)

    def clear(self) -> None:
        _note_change()
        dict.clear(self)

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def copy(self) -> "Row":
        row = Row(self)
        if hasattr(self, "_aliases"):
            row._aliases = dict(self._aliases)
        return row


class MapDict(dict[Any, Any]):
    """A value of a Parquet map column. Written again, it is a map, where another dict would be a struct."""

    __slots__ = ()


def columns_of(records: Sequence[dict[str, Any]], names: Sequence[str]) -> list[list[Any]]:
    """The named fields of dicts, column by column. A field that a dict lacks is None."""
    return [list(map(dict.get, records, repeat(name))) for name in names]


def positions_of(wanted: Sequence[str], columns: tuple[str, ...], file: str) -> list[int]:
    positions, find = [], ColumnIndex.of(columns).find
    for name in wanted:
        if (position := find(name)) is None:
            raise JobFailed(f"{file} has no column {name!r}.{suggestion(str(name), columns)}")
        positions.append(position)
    return positions
