"""Taking records apart into columns, with a loop that is written for their shape.

A function may change an object after it has yielded it, so each record must be looked at before the next is asked
for. A general loop over the fields would cost more than most functions do. But one function's records nearly always
have one shape, and a loop with a line for each field is up to three times as fast. Its columns are their copy.

>>> print(source_of(shape_of(("word", 1))))
def loop(records, room, column0, column1):
    for v in records:
        try:
            if type(v) is not type_v: return room, [v]
            v_0, v_1, = v
            if type(v_0) is not type_v_0: return room, [v]
            if type(v_1) is not type_v_1: return room, [v]
        except ValueError: return room, [v]
        room -= v_0.__sizeof__(); column0.append(v_0)
        column1.append(v_1)
        if room < 0: break
    return room, []
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from sys import getsizeof
from typing import Any, NamedTuple

from minimr.data.batch import Batch, Columns, Tuples, as_batch, parts_of
from minimr.data.column import Column, Frozen, Pickles
from minimr.data.columns import Alike, Row
from minimr.data.copying import ATOMS, FIXED_SIZE, FIXED_SIZE_TYPES, frozen, has_fixed_size
from minimr.data.objects import Objects, fields_of
from minimr.errors import JobFailed, brief
from minimr.keys import SIMPLE_TYPES, rank

_DEEPEST = 3
_MOST_FIELDS = 64
_MOST_RECORDS = 16_384


class RecordShape(NamedTuple):
    """The exact type of some values, and for tuples, dicts and `Objects`, the shapes of their fields."""

    kind: type | None  # None where the values differ, or can change.
    parts: tuple["RecordShape", ...] = ()
    names: tuple[str, ...] = ()  # A dict's keys, or a dataclass's attributes.
    varies: bool = False  # In size.

    def fields(self, variable: str = "v") -> Iterator[tuple[str, "RecordShape"]]:
        """Itself and all that it is made of, each with its variable in the loop."""
        yield variable, self
        for position, part in enumerate(self.parts):
            yield from part.fields(f"{variable}_{position}")

    def leaves(self) -> list[tuple[str, "RecordShape"]]:
        """The fields that become columns."""
        return [(variable, own) for variable, own in self.fields() if not own.parts]

    def widened(self, other: "RecordShape") -> "RecordShape":
        """One that the values of both fit."""
        if ANY in (self, other):
            return ANY
        if (self.kind, self.names, len(self.parts)) != (other.kind, other.names, len(other.parts)):
            return ANY if self.parts or other.parts else ANY_ATOM
        parts = tuple(map(RecordShape.widened, self.parts, other.parts))
        return self._replace(parts=parts, varies=self.varies or other.varies).or_any()

    def or_any(self) -> "RecordShape":
        """A record with other objects in it is pickled whole, as those may refer to it. But a pair's key is not."""
        leaves = [own for _, own in self.leaves()]
        is_plain = self.parts.count(ANY) <= 1 if self.kind is tuple else ANY not in leaves
        return self if is_plain and len(leaves) <= 2 * _MOST_FIELDS else ANY

    def column(self, lists: Iterator[list[Any]]) -> Column:
        """Of the values that have been taken apart into these lists, one for each leaf."""
        if not self.parts:
            values = next(lists)
            if self.kind is None:
                return Pickles.of(values) if Frozen in map(type, values) else values
            return Alike(values)
        parts = [part.column(lists) for part in self.parts]
        size = len(parts[0])
        if self.kind in (dict, Row):
            return Columns(self.names, parts, size, self.kind)
        return Tuples(parts, size) if self.kind is tuple else Objects(parts, size, self.kind)


ANY = RecordShape(None)
# Of several types, such as text and None, none of which can change.
ANY_ATOM = RecordShape(None, varies=True)


def shape_of(value: Any, depth: int = _DEEPEST) -> RecordShape:
    kind: Any = type(value)
    if kind in ATOMS or has_fixed_size(kind):
        # An integer can be of any size, but measuring every field would cost more than it is worth.
        may_be_large = kind is int and (depth == _DEEPEST or getsizeof(value) > 2 * FIXED_SIZE)
        return RecordShape(kind, varies=may_be_large or not has_fixed_size(kind))
    is_dict = kind in (dict, Row)
    fields = value if kind is tuple else value.values() if is_dict else fields_of(value)
    if not depth or not fields or len(fields) > _MOST_FIELDS:
        return ANY
    parts = tuple([shape_of(field, depth - 1) for field in fields])
    names = () if isinstance(value, (tuple, list)) else tuple(value if is_dict else vars(value))
    return RecordShape(kind, parts, names).or_any() if set(map(type, names)) <= {str} else ANY


def source_of(shape: RecordShape) -> str:
    """A loop that ends when the `room` is used up, or at a record that does not fit. It gives both back."""
    tests, appends = [], []
    for variable, own in shape.fields():
        if own == ANY_ATOM:
            tests.append(
                f"if type({variable}) not in ATOMS and not has_fixed_size(type({variable})): return room, [v]"
            )
        elif own != ANY:
            tests.append(f"if type({variable}) is not type_{variable}: return room, [v]")
        parts = [f"{variable}_{position}" for position in range(len(own.parts))]
        if own.names:
            if own.kind not in (dict, Row):
                variable += ".__dict__"
            tests.append(f"{_listed([f'key_{part}' for part in parts])} = {variable}")
            tests += [f"if key_{part} != name_{part}: return room, [v]" for part in parts]
            values = _listed([f"{variable}[key_{part}]" for part in parts])
            tests.append(f"{_listed(parts)} = {values if own.kind is dict else f'{variable}.values()'}")
        elif parts:
            tests.append(f"{_listed(parts)} = {variable}")
    for number, (variable, own) in enumerate(shape.leaves()):
        if own == ANY:
            appends.append(
                f"if type({variable}) not in FIXED: {variable}, size = frozen({variable}); room -= size"
            )
        appends.append(
            f"room -= {variable}.__sizeof__(); " * own.varies + f"column{number}.append({variable})"
        )
    lines = [
        f"def loop(records, room, {', '.join(f'column{number}' for number in range(len(shape.leaves())))}):",
        "    for v in records:",
        "        try:",
        *(f"            {test}" for test in tests or ["pass"]),
        "        except ValueError: return room, [v]",
        *(f"        {append}" for append in appends),
        "        if room < 0: break",
        "    return room, []",
    ]
    return "\n".join(lines)


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items) + ","


@lru_cache(maxsize=64)
def loop_for(shape: RecordShape) -> Callable[..., tuple[int, list[Any]]]:
    """Types and keys reach the loop as variables, so that no text of the user's becomes code."""
    variables: dict[str, Any] = {"FIXED": FIXED_SIZE_TYPES, "ATOMS": ATOMS}
    variables |= {"frozen": frozen, "has_fixed_size": has_fixed_size}
    for variable, own in shape.fields():
        variables[f"type_{variable}"] = own.kind
        variables |= {f"name_{variable}_{position}": name for position, name in enumerate(own.names)}
    exec(compile(source_of(shape), f"{__file__} (written for a shape)", "exec"), variables)
    loop: Callable[..., tuple[int, list[Any]]] = variables["loop"]
    return loop


def copied_batches(
    records: Iterable[Any],
    memory: int,
    checked: Callable[[Any], Any] | None = None,
) -> Iterator[Batch]:
    """Copies of the records, in batches that take about this much memory. One more may have been read by then.

    `checked` refuses a record, or gives what stands for it. It sees the first of each shape, and every record once
    their first field has no one shape.
    """
    records, shape = iter(records), None
    misfits = list(islice(records, 1))
    batch: Batch | None = None
    while misfits or batch:
        if misfits:
            record = checked(misfits[0]) if checked else misfits[0]
            shape = shape.widened(shape_of(record)) if shape else shape_of(record)
            if checked and (record is not misfits[0] or shape.leaves()[0][1] == ANY):
                records, checked = map(checked, records), None
            misfits = [record]
        assert shape is not None
        loop, lists = loop_for(shape), [list[Any]() for _ in shape.leaves()]
        # It is copied before anything else runs, and the new shape is sure to fit it.
        room, unfit = loop(misfits, memory, *lists)
        assert not unfit
        if batch:
            yield batch
        most = max(1, min(_MOST_RECORDS, memory // (FIXED_SIZE * (2 + len(lists)))))
        misfits = loop(islice(records, most - len(misfits) if room >= 0 else 0), room, *lists)[1]
        batch = as_batch(shape.column(iter(lists))) if lists[0] else None


def copied_pairs(pairs: Iterable[Any], memory: int) -> Iterator[tuple[Column, Column]]:
    """Keys and values. What is no pair, or no key, is refused while the error can still name its record."""
    for batch in copied_batches(pairs, memory, _checked_pair):
        keys, values = parts_of(batch, 2)
        yield keys, values


def _checked_pair(pair: Any) -> tuple[Any, ...]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise JobFailed(
            f"A step with `reduce` needs (key, value) pairs, and got {brief(pair)}. "
            "Let the map function `yield key, value`."
        )
    usable_key(pair[0])
    return tuple(pair)


def usable_key(key: Any) -> Any:
    if type(key) not in SIMPLE_TYPES:
        rank(key)
    return key
