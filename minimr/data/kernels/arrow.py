"""The kernels on Arrow arrays. Each gives what its namesake in `python` gives, or None where it could not.

Arrow differs from Python in silence: its integers wrap, its float sums round, and it tells 0.0 from -0.0. So each
kernel checks what it needs, and leaves the rest to Python.

No Python value is passed to pyarrow itself, since `pyarrow.array` and `pyarrow.scalar` guess types and import
pandas. Positions come and go as memory views, which Python reads like lists and Arrow without a copy.
"""

import struct
import sys
from array import array
from collections.abc import Callable, Sequence
from datetime import date
from functools import lru_cache
from itertools import accumulate
from math import frexp, isfinite, ldexp
from operator import itemgetter
from os.path import commonprefix
from typing import Any

import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import types

from minimr.data.arrow_values import to_values

Array = Any
# An array, and whether it descends.
KeyPart = tuple[Array, bool]

_EPOCH = date(1970, 1, 1).toordinal()
_PLAIN = {
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    date: pa.date32(),
    str: pa.string(),
    bytes: pa.binary(),
}
_TEXT_IDS = {kind.id for kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())}
_FILLERS = {int: 0, float: 0.0, bool: False, date: date.min, str: "", bytes: b""}
_MOST_BYTES = (1 << 31) - 1  # Of one array of text.
_LARGEST_CODE = 1 << 62
_MOST_COMPARED = 1 << 26  # A group's number and a score must fit in one integer.
# Arrow sorts by counting, in linear time, if the integers lie within 12 bits and are not too few.
_DIGIT_BITS, _MOST_DIGITS, _FEWEST_COUNTED = 12, 3, 4096
_SAMPLE = 4096


# Between Python and Arrow


def from_values(values: Sequence[Any], kinds: set[type]) -> Array | None:
    """An array that gives back the very same values, given the set of their types."""
    if kinds == {type(None)}:
        return pa.nulls(len(values))
    present = kinds - {type(None)}
    if len(present) != 1 or (kind := present.pop()) not in _PLAIN:
        return None
    if len(kinds) > 1:
        filler = _FILLERS[kind]
        filled = from_values([filler if value is None else value for value in values], {kind})
        is_there = from_values([value is not None for value in values], {bool})
        return None if filled is None else pc.if_else(is_there, filled, pa.nulls(1, filled.type)[0])
    try:
        if kind is str or kind is bytes:
            return _texts(values, kind)
        if kind is date:
            days = _numbers(list(map(date.toordinal, values)), "i", pa.int32())
            return pc.subtract(days, _int32(_EPOCH)).view(pa.date32())
        if kind is bool:
            return _over(bytes(values), pa.uint8()).cast(pa.bool_())
        return _numbers(values, "q" if kind is int else "d", _PLAIN[kind])
    except (struct.error, UnicodeEncodeError):  # An integer beyond 64 bits, or a lone surrogate.
        return None


def _texts(values: Sequence[Any], kind: type) -> Array | None:
    data = "\0".join(values).encode() if kind is str else b"".join(values)
    if len(data) > _MOST_BYTES:
        return None
    if kind is str:
        # Splitting in C is twice as fast as measuring each text in Python, but a text may hold the separator.
        if len(texts := pc.split_pattern(_between(data, [0, len(data)], pa.string()), "\0").values) == len(
            values
        ):
            return texts
        data = b"".join(values := [value.encode() for value in values])
    return _between(data, list(accumulate(map(len, values), initial=0)), _PLAIN[kind])


def _between(data: bytes, offsets: Sequence[int], kind: Any) -> Array:
    return pa.Array.from_buffers(
        kind,
        len(offsets) - 1,
        [None, pa.py_buffer(struct.pack(f"{len(offsets)}i", *offsets)), pa.py_buffer(data)],
    )


def _numbers(values: Sequence[Any], code: str, kind: Any) -> Array:
    """`struct` packs them four times as fast as `array` does."""
    return _over(memoryview(struct.pack(f"{len(values)}{code}", *values)).cast(code), kind)  # type: ignore[call-overload]


def _over(buffer: Any, kind: Any) -> Array:
    return pa.Array.from_buffers(kind, len(buffer), [None, pa.py_buffer(buffer)])


def integers(numbers: Any) -> Array:
    if isinstance(numbers, pa.Array):
        return numbers
    if type(numbers) is range and len(numbers) > 256:
        steps = pa.repeat(_int(numbers.step), len(numbers))
        return pc.cumulative_sum(steps, start=integers([numbers.start - numbers.step])[0])
    is_packed = isinstance(numbers, (memoryview, array))
    return _over(numbers, pa.int64()) if is_packed else _numbers(numbers, "q", pa.int64())


@lru_cache(maxsize=64)
def _int(number: int) -> Any:
    return integers([number])[0]


@lru_cache(maxsize=64)
def _int32(number: int) -> Any:
    return _int(number).cast(pa.int32())


def _float(number: float) -> Any:
    return _numbers([number], "d", pa.float64())[0]


def view(numbers: Array) -> Any:
    """Of an array of numbers without nulls."""
    is_float = types.is_floating(numbers.type)
    if numbers.type != (kind := pa.float64() if is_float else pa.int64()):
        numbers = numbers.cast(kind)
    if not len(numbers):
        return memoryview(array("q"))
    data = memoryview(numbers.buffers()[1])[8 * numbers.offset :][: 8 * len(numbers)]
    return data.cast("d") if is_float else data.cast("q")


def values_of(column: Array) -> list[Any]:
    """Raises ValueError or OverflowError for a value that Python cannot hold."""
    kind = column.type
    if not column.null_count and kind in (pa.int64(), pa.float64()):
        return view(column).tolist()  # type: ignore[no-any-return]
    # Dates, times and decimals are slow to make, so each distinct one is made once.
    if len(column) > _SAMPLE // 16 and (types.is_temporal(kind) or types.is_decimal(kind)) and is_key(column):
        encoded = column.dictionary_encode("encode")
        if 2 * len(encoded.dictionary) < len(column):
            return list(itemgetter(*view(encoded.indices))(values_of(encoded.dictionary)))
    if not column.null_count and kind == pa.date32():
        return list(map(date.fromordinal, view(pc.add(column.view(pa.int32()), _int32(_EPOCH)))))
    return to_values(column)


def is_plain(column: Array) -> bool:
    """Whether `from_values` would make this array again from its values."""
    return column.type in _PLAIN.values() and column.null_count < len(column)


def compacted(column: Array) -> Array:
    return pa.concat_arrays([column])


def memory_of(column: Array) -> int:
    """As Python objects, or with the copy that sorting makes where Python would share them."""
    if column.type.num_fields:
        return int(6 * column.nbytes + 100 * len(column))
    return int(2 * column.nbytes + (65 if _is_text(column.type) else 32) * len(column))


def _is_text(kind: Any) -> bool:
    return kind.id in _TEXT_IDS


def lengths(column: Array) -> tuple[int, int] | None:
    """The least and the most bytes of an array of text."""
    if not _is_text(column.type) or column.null_count == len(column):
        return None
    return _range(pc.binary_length(column))


def _range(numbers: Array) -> tuple[Any, Any]:
    found = pc.min_max(numbers)
    return found["min"].as_py(), found["max"].as_py()


# Moving values


def take(column: Array, positions: Sequence[int]) -> Array:
    return pc.array_take(column, integers(positions))


def concat(columns: Sequence[Any]) -> Array | None:
    """Of arrays, and of Python sequences that can be arrays too."""
    arrays = [own if isinstance(own, pa.Array) else from_values(own, set(map(type, own))) for own in columns]
    if any(own is None for own in arrays):
        return None
    kinds = {own.type for own in arrays} - {pa.null()} or {pa.null()}  # type: ignore[union-attr]
    if len(kinds) > 1:
        return None
    kind = kinds.pop()
    try:
        return pa.concat_arrays([own if own.type == kind else pa.nulls(len(own), kind) for own in arrays])  # type: ignore[union-attr, arg-type]
    except pa.ArrowInvalid:  # Too much text, or dictionaries with too many values together.
        return None


def coalesce(first: Array, second: Array) -> Array | None:
    return pc.coalesce(first, second) if first.type == second.type else None


def present(column: Array) -> Sequence[int]:
    """The positions of the values that are not null."""
    positions: Sequence[int] = view(pc.indices_nonzero(column.is_valid()))
    return positions


# Keys


def is_key(column: Array) -> bool:
    """Whether Arrow compares these values as Python does theirs, NaN and -0.0 aside."""
    kind = column.type
    is_time = types.is_timestamp(kind) and not kind.tz and kind.unit != "ns"
    is_number = types.is_integer(kind) or kind in (pa.float32(), pa.float64()) or types.is_decimal128(kind)
    return bool(is_time or is_number or _is_text(kind) or kind in (pa.bool_(), pa.date32(), pa.null()))


def _comparable(column: Array) -> Array | None:
    """In a type that Arrow orders as Python does the values."""
    if not is_key(column):
        return None
    if not types.is_floating(column.type):
        return column.view(pa.int32()) if column.type == pa.date32() else column
    # Adding makes -0.0 a plain zero.
    return None if pc.any(pc.is_nan(column)).as_py() else pc.add(column.cast(pa.float64()), _float(0.0))


def _distinct(column: Array) -> float:
    """A guess at how many distinct values it has, which tells the quickest way to sort it.

    Among n values that are drawn from k, about n * n / 2k come a second time, as with birthdays.
    """
    if (few := pc.count_distinct(column[: _SAMPLE // 16]).as_py()) < min(_SAMPLE // 32, len(column) // 2):
        return float(few)
    # Equal values may stand together, or be as far apart as the runs that have been put one after the other.
    half = _SAMPLE // 2
    far = take(column, range(min(half, len(column)), len(column), len(column) // half + 1))
    sample = pa.concat_arrays([column[:half], far])
    again = len(sample) - pc.count_distinct(sample).as_py()
    return float(1 / (1 / len(column) + 2 * again / len(sample) ** 2))


def _prefixes(column: Array) -> Array | None:
    """Integers that are in the order of these texts or floats, but may be equal where those are not."""
    if types.is_floating(column.type):
        bits = column.view(pa.int64())
        return pc.bit_wise_xor(bits, pc.bit_wise_and(pc.shift_right(bits, _int(63)), _int((1 << 63) - 1)))
    if column.type not in (pa.string(), pa.binary()):
        return None
    column = column.view(pa.binary())
    shared = len(commonprefix(_range(column)))  # noqa: RUF071
    padded = pc.ascii_rpad(pc.binary_slice(column, shared, shared + 7).view(pa.string()), 8, "\0")
    words = array("Q", padded.buffers()[2][: 8 * len(column)].to_pybytes())
    if sys.byteorder == "little":
        words.byteswap()
    return pc.shift_right(_over(words, pa.uint64()), _int(8).cast(pa.uint64())).view(pa.int64())


def _codes_of_part(column: Array, in_order: bool) -> tuple[Array, int] | None:
    """Integers from 0 that are equal where the values are, and how many there may be. None comes first."""
    if column.null_count == len(column):
        return pa.repeat(_int(0), len(column)), 1
    if (column := _comparable(column)) is None:
        return None
    least, most = _range(column) if types.is_signed_integer(column.type) else (0, _LARGEST_CODE)
    bits = (most - least).bit_length()
    if bits <= _DIGIT_BITS or (
        bits <= _DIGIT_BITS * _MOST_DIGITS and _distinct(column) > min(_SAMPLE, len(column) / 3)
    ):
        codes, span = pc.subtract(column.cast(pa.int64()), _int(least)), most - least + 1
    else:
        # Only the distinct values are sorted.
        encoded = column.dictionary_encode()
        codes, span = encoded.indices.cast(pa.int64()), len(encoded.dictionary)
        if in_order:
            # Sorting an order gives each value's place in it.
            places = _sort(_sort_directly(encoded.dictionary, False).view(pa.int64()), span)
            codes = pc.array_take(places.view(pa.int64()), codes)
    return (pc.add(codes, _int(1)).fill_null(_int(0)), span + 1) if column.null_count else (codes, span)


def _codes(parts: Sequence[KeyPart], in_order: bool = True) -> tuple[Array, int] | None:
    """One integer for each key of several parts. If `in_order`, they also sort as the keys do."""
    codes, span = None, 1
    for column, descends in parts:
        if (own := _codes_of_part(column, in_order)) is None:
            return None
        digits, base = own
        digits = pc.subtract(_int(base - 1), digits) if descends else digits
        if span * base >= _LARGEST_CODE:
            codes, span = _dense(codes)
            digits, base = _dense(digits)
        codes = digits if codes is None else pc.add(pc.multiply(codes, _int(base)), digits)
        span *= base
    return codes, span


def _dense(codes: Array) -> tuple[Array, int]:
    return pc.subtract(pc.rank(codes, tiebreaker="dense").view(pa.int64()), _int(1)), len(codes)


def _sort(codes: Array, span: int) -> Array:
    """A stable order. Small integers get a radix sort: one counting sort for each digit, the lowest first."""
    bits = (span - 1).bit_length()
    if bits <= _DIGIT_BITS or bits > _DIGIT_BITS * _MOST_DIGITS or len(codes) < _FEWEST_COUNTED:
        return pc.array_sort_indices(codes)
    mask = _int((1 << _DIGIT_BITS) - 1)
    order = pc.array_sort_indices(pc.bit_wise_and(codes, mask))
    for shift in range(_DIGIT_BITS, bits, _DIGIT_BITS):
        digits = pc.bit_wise_and(pc.shift_right(codes, _int(shift)), mask).cast(pa.int16())
        order = pc.array_take(order, pc.array_sort_indices(pc.array_take(digits, order)))
    return order


def _sort_directly(column: Array, descends: bool) -> Array:
    """Where few values repeat, that is faster than making codes of them."""
    is_worth = _is_text(column.type) and len(column) > _SAMPLE // 8
    terms = [column] if not is_worth or (first := _prefixes(column)) is None else [first, column]
    names, way = list(map(str, range(len(terms)))), "descending" if descends else "ascending"
    return pc.sort_indices(pa.RecordBatch.from_arrays(terms, names), [(name, way) for name in names])


def _bounds(grouped: Array) -> Array:
    """Of the stretches of equal values."""
    ends = pc.add(pc.indices_nonzero(pc.not_equal(grouped[:-1], grouped[1:])).view(pa.int64()), _int(1))
    return pa.concat_arrays([integers([0]), ends, integers([len(grouped)])])


def group(parts: Sequence[KeyPart], in_order: bool) -> tuple[Sequence[int], Sequence[int]] | None:
    column, descends = parts[0]
    is_wide = _is_text(column.type) or types.is_floating(column.type)
    if len(parts) == 1 and is_wide and not column.null_count and _distinct(column) > len(column) / 2:
        if (column := _comparable(column)) is None:
            return None
        order = view(_sort_directly(column, descends))
        return order, view(_bounds(take(column, order)))
    if (found := _codes(parts, in_order)) is None:
        return None
    codes, order = found[0], range(len(column))
    if pc.any(pc.greater(codes[:-1], codes[1:])).as_py():  # Ids and times are often in order already.
        order = view(_sort(*found))
        codes = take(codes, order)
    return order, view(_bounds(codes))


def find(parts: Sequence[KeyPart], distinct: int) -> Sequence[int] | None:
    """The first so many keys are the index, and the others are looked up in it."""
    if (found := _codes(parts, in_order=False)) is None:
        return None
    positions: Sequence[int] = view(
        pc.index_in(found[0][distinct:], found[0][:distinct]).fill_null(_int32(distinct))
    )
    return positions


def at_most(column: Array, limit: Any, descends: bool) -> Sequence[int] | None:
    bound = from_values([limit], {type(limit)})
    if bound is None or bound.type != column.type or column.null_count or limit != limit:
        return None
    # By what is sure to come after, since a NaN compares with nothing.
    is_after = (pc.less if descends else pc.greater)(column, bound[0])
    positions: Sequence[int] = view(pc.indices_nonzero(pc.invert(is_after)))
    return positions


# Groups


def sizes(bounds: Any) -> Array:
    bounds = integers(bounds)
    return pc.subtract(bounds[1:], bounds[:-1])


def _running(numbers: Array) -> Array:
    """From 0 on."""
    return pa.concat_arrays(
        [pa.nulls(1, numbers.type).fill_null(_int(0).cast(numbers.type)), pc.cumulative_sum(numbers)]
    )


def _totals(numbers: Array, bounds: Sequence[int]) -> Array:
    running = take(_running(numbers), bounds)
    return pc.subtract(running[1:], running[:-1])


def totals(numbers: Any, bounds: Sequence[int]) -> Array | None:
    numbers = integers(numbers)
    if numbers.null_count or not (types.is_integer(numbers.type) or numbers.type == pa.bool_()):
        return None
    if max(map(abs, _range(numbers))) * len(numbers) >= 1 << 63:
        return None
    return _totals(numbers.cast(pa.int64()), bounds)


def running(counts: Sequence[int]) -> Sequence[int]:
    so_far: Sequence[int] = view(_running(integers(counts)))
    return so_far


def of_pairs(
    function: Callable[[int, int], int], first: Sequence[int], second: Sequence[int]
) -> Sequence[int]:
    """Most pairs come many times, and the function is called once for each."""
    base = _range(integers(second))[1] + 1
    if (_range(integers(first))[1] + 1) * base * len(first) >= _LARGEST_CODE // 4:
        return list(map(function, first, second))
    pairs = pc.add(pc.multiply(integers(first), _int(base)), integers(second)).dictionary_encode()
    results = integers([function(*divmod(pair, base)) for pair in view(pairs.dictionary)])
    found: Sequence[int] = view(pc.array_take(results, pairs.indices))
    return found


def float_totals(columns: Sequence[Array], bounds: Sequence[int]) -> tuple[Array, Array] | None:
    """For each group, two floats whose exact sum is that of its values in all the columns. The first is that, rounded.

    Adding and taking away a large power of two leaves a float's high bits, and those add up without rounding. The
    bits that are left over go into the next round (Rump, Ogita and Oishi's extraction).
    """
    if any(own.null_count or own.type not in (pa.float32(), pa.float64()) for own in columns):
        return None
    high = low = pc.multiply(sizes(bounds).cast(pa.float64()), _float(0.0))
    for rest in (own.cast(pa.float64()) for own in columns):
        if not isfinite(pc.sum(pc.abs(rest)).as_py() * 8 * len(rest)):
            return None
        while largest := pc.max(pc.abs(rest)).as_py():
            power = _float(ldexp(1.0, frexp(largest)[1] + (len(rest) + 1).bit_length()))
            top = pc.subtract(pc.add(rest, power), power)
            rest = pc.subtract(rest, top)
            high, error = _two_sum(high, _totals(top, bounds))
            low, lost = _two_sum(low, error)
            if pc.max(pc.abs(lost)).as_py():  # Two floats do not have the bits.
                return None
    return _two_sum(high, low)


def _two_sum(first: Array, second: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding has lost (Knuth)."""
    total = pc.add(first, second)
    part = pc.subtract(total, first)
    return total, pc.add(pc.subtract(first, pc.subtract(total, part)), pc.subtract(second, part))


def extremes(parts: Sequence[KeyPart], bounds: Sequence[int], greatest: bool) -> Sequence[int] | None:
    """The position of each group's first least, or first greatest, value. Each part narrows down the candidates."""
    columns = [None if column.null_count else _comparable(column) for column, _ in parts]
    if any(column is None for column in columns) or bounds[-1] >= _MOST_COMPARED:
        return None
    rows, numbers = integers(range(bounds[-1])), integers(group_numbers(bounds))

    def narrow(scores: Array) -> None:
        """To the rows with their group's best score, as far as its highest 36 bits tell."""
        nonlocal rows, numbers
        least, most = _range(scores)
        dropped = max((most - least).bit_length() - 36, 0)
        scores, least, most = pc.shift_right(scores, _int(dropped)), least >> dropped, most >> dropped
        scores = pc.subtract(scores, _int(least)) if greatest else pc.subtract(_int(most), scores)
        # With the group's number in the high bits, a running maximum ends each group at its best score.
        scores = pc.add(pc.shift_left(numbers, _int(37)), scores)
        best = pc.array_take(pc.cumulative_max(scores), pc.subtract(_bounds(numbers)[1:], _int(1)))
        kept = pc.indices_nonzero(pc.equal(scores, pc.array_take(best, numbers)))
        rows, numbers = pc.array_take(rows, kept), pc.array_take(numbers, kept)

    for column in columns:
        if (prefixes := _prefixes(pc.array_take(column, rows))) is not None:
            narrow(prefixes)
        if len(rows) >= len(bounds):
            are_tied = pc.array_take(pc.greater(sizes(_bounds(numbers)), _int(1)), numbers)
            codes, _ = _codes_of_part(pc.array_take(column, pc.array_filter(rows, are_tied)), True)  # type: ignore[misc]
            narrow(pc.replace_with_mask(pa.repeat(_int(0), len(rows)), are_tied, codes))
    positions: Sequence[int] = view(pc.array_take(rows, _bounds(numbers)[:-1]))
    return positions


def group_numbers(bounds: Sequence[int]) -> Sequence[int]:
    edges = integers(bounds)
    lists = pa.LargeListArray.from_arrays(edges, pa.nulls(edges[-1].as_py()))
    numbers: Sequence[int] = view(pc.list_parent_indices(lists))
    return numbers


def shifted(numbers: Sequence[int], by: int) -> Sequence[int]:
    moved: Sequence[int] = view(pc.add(integers(numbers), integers([by])[0]))
    return moved


def bounds_of(bounds: Sequence[int], chosen: Sequence[int]) -> Sequence[int]:
    running: Sequence[int] = view(_running(_chosen_sizes(bounds, integers(chosen))))
    return running


def _chosen_sizes(bounds: Sequence[int], chosen: Array) -> Array:
    edges = integers(bounds)
    return pc.subtract(pc.array_take(edges[1:], chosen), pc.array_take(edges, chosen))


def members(bounds: Sequence[int], chosen: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    numbers = integers(chosen)
    starts = _running(_chosen_sizes(bounds, numbers))
    choices = integers(group_numbers(starts))
    # A row lies as far into its group as it does into its choice.
    shifts = pc.subtract(pc.array_take(integers(bounds), numbers), starts[:-1])
    return view(pc.add(pc.array_take(shifts, choices), integers(range(len(choices))))), view(choices)
