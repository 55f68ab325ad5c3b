"""Python values as the fields of a table, and as JSON."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from itertools import chain
from math import isfinite
from typing import TYPE_CHECKING, Any

from minimr.data.columns import Row, items_by_position, kinds_of
from minimr.data.scalars import is_foreign, plain_data, split_nanoseconds
from minimr.errors import JobFailed, brief

if TYPE_CHECKING:
    from json import JSONEncoder

_PLAIN = frozenset({str, int, float, bool, Decimal, date, datetime, time})
_PLAIN_OR_NONE = _PLAIN | {type(None)}
_FEW_NUMBERS = 200  # Too few to be worth importing msgspec for.
# Types that msgspec writes just as `json_line` does.
_JSON_SCALARS = frozenset({str, int, bool, type(None), Decimal, date})
# A key that may have been no text.
_OTHER_KEY = re.compile(r'"(?:-?\d[^"]*|true|false|null)":')


def cannot_hold(format: str, value: object, reason: str) -> JobFailed:
    return JobFailed(f"The {format} output cannot hold {brief(value)}: {reason}")


def _is_dataclass(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _attributes(value: Any) -> dict[str, Any]:
    from dataclasses import fields

    return {field.name: getattr(value, field.name) for field in fields(value)}


def flattened(record: Any) -> Sequence[Any]:
    """The fields of a record that is not a dict. A list is a row by itself, and one field within a row."""
    return _flat(record if isinstance(record, (tuple, list)) else (record,))


def _flat(items: Iterable[Any]) -> list[Any]:
    fields = []
    for item in items:
        if isinstance(item, tuple):
            fields += _flat(item)
        elif _is_dataclass(item):
            fields += _flat(_attributes(item).values())
        else:
            fields.append(item)
    return fields


def flat_columns(records: Sequence[Any]) -> list[Sequence[Any]] | None:
    """The flattened records, column by column; None unless they are all of one shape and of plain values."""
    kinds = kinds_of(records)
    if kinds <= _PLAIN_OR_NONE:
        return [records]
    if not all(issubclass(kind, tuple) for kind in kinds) or len(set(map(len, records))) > 1:
        return None
    return flat_items(items_by_position(records) or zip(*records))


def flat_items(items: Iterable[Sequence[Any]]) -> list[Sequence[Any]] | None:
    """The same, for tuples that are given as a column for each item."""
    columns = []
    for column in items:
        if (inner := flat_columns(column)) is None:
            return None
        columns += inner
    return columns or None


def texts_of(column: Sequence[Any], format: str) -> Sequence[str]:
    kinds = kinds_of(column)
    if kinds == {str}:
        return column
    if kinds <= {int, float} and len(column) > _FEW_NUMBERS and (texts := _number_texts(column)):
        return texts
    if kinds == {date} and len(column) > _FEW_NUMBERS:
        import msgspec

        return msgspec.json.encode(column).decode()[2:-2].split('","')
    if kinds <= _PLAIN:
        return list(map(str, column))
    if kinds <= _PLAIN_OR_NONE:
        return ["" if value is None else str(value) for value in column]
    return [_text_of(value, format) for value in column]


def _number_texts(column: Sequence[int | float]) -> list[str] | None:
    """What `str` gives, four times as fast. None where JSON's spelling may differ: NaN, and powers of ten."""
    import msgspec

    try:
        text = msgspec.json.encode(column).decode()
    except (TypeError, ValueError, OverflowError):
        return None
    return None if "n" in text or "e" in text or "0.0000" in text else text[1:-1].split(",")


def _text_of(value: Any, format: str) -> str:
    try:
        if value is not None and type(value) not in _PLAIN and not isinstance(value, (tuple, list, dict)):
            value = simplified(value)
        if isinstance(value, (tuple, list, dict)):
            return _json(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise cannot_hold(format, value, f"{error}.") from None
    return "" if value is None else str(value)


def simplified(value: Any) -> Any:
    """What stands for a value that is not of a JSON type. Raises TypeError if nothing would be true to it."""
    if isinstance(value, Enum):
        return value.value
    if is_foreign(type(value)):
        return _simplified_foreign(value)
    if isinstance(value, (date, time)):
        return value.isoformat()
    if isinstance(value, (bytes, bytearray, memoryview)):
        raise TypeError("bytes are not text; decode them, or write parquet")
    if isinstance(value, (set, frozenset)):
        # A set's own order differs from one process to the next.
        return sorted(value, key=None if set(map(type, value)) in ({int}, {float}, {str}) else repr)
    if isinstance(value, Mapping):
        return dict(value)
    if _is_dataclass(value):
        return _attributes(value)
    if hasattr(value, "tolist"):  # Arrays, whose text leaves items out.
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    kind: Any = type(value)
    if kind.__str__ is object.__str__ and not isinstance(value, (int, float, complex)):
        raise TypeError(f"a {kind.__name__} has no form as text")
    return str(value)


def _simplified_foreign(value: Any) -> Any:
    python = plain_data(value)
    if python is not value:
        return simplified(python) if isinstance(python, (date, timedelta, bytes, complex)) else python
    if isinstance(value, timedelta) or type(value).__name__ == "timedelta64":
        coarse, nanoseconds = split_nanoseconds(value)
        return (
            f"{coarse}{'' if coarse.microseconds else '.000000'}{nanoseconds:03}"
            if nanoseconds
            else str(coarse)
        )
    return value.isoformat() if isinstance(value, datetime) else str(value)


@cache
def _encoder() -> "JSONEncoder":
    from json import JSONEncoder

    return JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=simplified)


def is_plain_json(values: Sequence[Any]) -> bool:
    """Whether msgspec can be trusted with these. It writes NaN as null and bytes as base64, without a word.

    It looks at all values of one depth at once, which takes few steps in Python.
    """
    kinds = kinds_of(values)
    for kind in kinds - _JSON_SCALARS:
        own: Sequence[Any] = values if len(kinds) == 1 else [value for value in values if type(value) is kind]
        if kind is float:
            plain = isfinite(sum(own))
        elif kind is dict or kind is Row:
            plain = set(map(type, set().union(*own))) <= {str}
            plain = plain and is_plain_json(list(chain.from_iterable(map(dict.values, own))))
        elif kind is tuple and len(set(map(len, own))) == 1:
            plain = all(map(is_plain_json, zip(*own)))
        else:
            plain = kind in (list, tuple) and is_plain_json(list(chain.from_iterable(own)))
        if not plain:
            return False
    return True


def _json(value: Any) -> str:
    value = plain_data(value)  # The encoder itself takes no numpy value as a key.
    text = _encoder().encode(value)
    if '":' in text and _OTHER_KEY.search(text):
        from json import loads

        loads(text, object_pairs_hook=_refuse_repeats)
    return text


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("two of its keys would be the same text in JSON")


def json_line(record: Any) -> bytes:
    try:
        # A lone surrogate becomes its escape.
        return (_json(record) + "\n").encode(errors="backslashreplace")
    except (TypeError, ValueError, RecursionError) as error:
        reason = str(error)
        if "Out of range" in reason:
            reason = (
                "JSON has no NaN or infinity. Replace them with None in a map, or list them under the source's "
                "`missing`, as in [NaN, Infinity]; or write csv or parquet"
            )
        raise cannot_hold("jsonl", record, f"{reason}.") from None
