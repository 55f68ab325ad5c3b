"""Rows of just the columns that a function reads.

Making a dict of a table's row costs more than most functions do, and most read only a few of its columns. If the
bytecode shows that a function does nothing with its record but look up fixed names, it can neither keep the record,
nor change it, nor miss the other columns. So one small dict serves for all rows, and the rest stay in the table.

>>> rows, table = NarrowRows(["n"]), Columns(("n", "name"), [[1, 2], ["a", "b"]], 2)
>>> [(dict(row), rows.whole(row)) for row in rows(table)]
[({'n': 1}, {'n': 1, 'name': 'a'}), ({'n': 2}, {'n': 2, 'name': 'b'})]
>>> rows.batch_of(row for row in rows(table) if row["n"] > 1).records()
[{'n': 2, 'name': 'b'}]
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from operator import length_hint
from types import CodeType, FunctionType
from typing import Any

from minimr.data.batch import Batch, Columns, Rows, row_filler
from minimr.data.column import arrow_kernels, is_array, is_flat

# Through these, code can reach a variable without naming it.
_SEE_VARIABLES = frozenset(
    {"locals", "vars", "eval", "exec", "breakpoint", "set_trace", "_getframe", "currentframe", "super"}
)
_LOADS = ("LOAD_FAST", "LOAD_FAST_BORROW")
_CALLS = ("CALL", "PRECALL", "CALL_METHOD")


def columns_read(functions: Iterable[Any]) -> list[str] | None:
    """The names that these functions look up in their argument. None if one does anything else with it.

    >>> columns_read([lambda sale: sale["qty"] * sale.get("price", 0)]), columns_read([lambda sale: len(sale)])
    (['qty', 'price'], None)
    """
    found = [_looked_up(own.__code__) if type(own) is FunctionType else None for own in functions]
    return None if None in found else list(dict.fromkeys(name for own in found for name in own or ()))


@lru_cache(maxsize=64)
def _looked_up(code: CodeType) -> list[str] | None:
    import dis

    if not code.co_argcount or code.co_varnames[0] in code.co_cellvars or _SEE_VARIABLES & {*code.co_names}:
        return None
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    argument, names = code.co_varnames[0], []
    for number, step in enumerate(steps):
        if "_FAST" not in step.opname:
            continue
        # From Python 3.13 on, one step may stand for two.
        *first, last = step.argval if type(step.argval) is tuple else (step.argval,)
        if argument not in (*first, last):
            continue
        is_loaded = argument not in first and step.opname.endswith(_LOADS)
        if not is_loaded or (name := _name_after(steps[number + 1 : number + 5])) is None:
            return None
        names.append(name)
    return names


def _name_after(steps: Sequence[Any]) -> str | None:
    """If these steps are `["name"]`, `.get("name")` or `.get("name", 0)`."""
    match [(step.opname, step.argval) for step in steps]:
        case [("LOAD_CONST", str(name)), ("BINARY_SUBSCR" | "BINARY_OP" as operation, _), *_]:
            return name if operation == "BINARY_SUBSCR" or steps[1].argrepr == "[]" else None
        case [("LOAD_METHOD" | "LOAD_ATTR", "get"), ("LOAD_CONST", str(name)), (call, 1), *_] if (
            call in _CALLS
        ):
            return name
        case [
            ("LOAD_METHOD" | "LOAD_ATTR", "get"),
            ("LOAD_CONST", str(name)),
            ("LOAD_CONST" | "LOAD_SMALL_INT", _),
            (call, 2),
        ] if call in _CALLS:
            return name
    return None


class NarrowRows:
    """Gives the records of one batch after another, for functions that read only these `names`, one call at a time."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._row: dict[str, Any] = {}
        self.table: Columns | None = None  # The last batch, if its rows are narrow.
        self._left: Iterator[Any] = iter(())  # Loses an item with each row.

    def __call__(self, batch: Batch) -> Iterable[Any]:
        """A name in another spelling is left to the whole row, and so is a value that a function could change."""
        self.table, names = None, list(dict.fromkeys(self.names))
        if not isinstance(batch, Columns) or not names or any(batch.names.count(own) != 1 for own in names):
            return batch.each()
        positions = list(map(batch.names.index, names))
        if not all(is_flat(batch.parts[position]) for position in positions):
            return batch.each()
        first, *others = map(batch.column, positions)
        self.table, self._left = batch, iter(first)
        return row_filler(len(names), "d")(zip(self._left, *others), self._row, None, *names)

    def whole(self, record: Any) -> Any:
        """What the record that was given last stands for."""
        if record is not self._row or self.table is None:
            return record
        position = self.table.size - 1 - length_hint(self._left)
        return self.table.slice(position, position + 1).records()[0]

    def batch_of(self, records: Iterable[Any]) -> Batch:
        """Of some of the last batch's records. Any that follow need not come from a batch."""
        if self.table is None:
            return Rows(list(records))
        last, left = self.table.size - 1, self._left
        positions = [last - length_hint(left) for _ in records]
        table, self.table = self.table, None
        kept = table.take(positions)
        if table.path:  # Then the plan knows its types, and an output has those either way.
            return kept
        # Whole rows would not keep a type such as int32, and an output's types must not depend on the way.
        parts = [
            kept.column(at) if is_array(own) and not arrow_kernels().is_plain(own) else own
            for at, own in enumerate(kept.parts)
        ]
        return kept.like(parts, kept.size)
