"""Numbers and dates as people write them. A spelling that could mean two values raises ValueError."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from decimal import Decimal

POINT, COMMA, DAY_FIRST, MONTH_FIRST = "point", "comma", "day first", "month first"

_MONTHS = "january february march april may june july august september october november december"
_MIDNIGHT = r"[ T]0?0:00(:00(\.0+)?)?$"
_SLASHED = r"(\d\d?)[/-](\d\d?)[/-](\d{4})"
_SPACE_MARKS = " \u00a0\u202f\u2009'\u2019"
_EITHER_MARK = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"


def spelling_of(texts: Iterable[str]) -> str | None:
    """The decimal mark, or the order of day and month, that these values of one column prove."""
    found = set()
    for text in filter(re.compile(r"[.,]|^\s*\d\d?[/-]").search, texts):
        text = text.strip()
        if match := re.fullmatch(_SLASHED, re.sub(_MIDNIGHT, "", text)):
            found |= {order for order, part in ((DAY_FIRST, 1), (MONTH_FIRST, 2)) if int(match[part]) > 12}
        elif not re.fullmatch(_EITHER_MARK, text):
            marks = [mark for mark in (POINT, COMMA) if _plain_number(text, mark)]
            if marks == [POINT]:
                return POINT
            found.update(marks if len(marks) == 1 else ())
    return found.pop() if len(found) == 1 else None


def _plain_number(text: str, mark: str) -> str | None:
    point, other = (",", ".") if mark == COMMA else (".", ",")
    # Groups of two are the Indian way: 12,34,567.
    grouped = rf"[1-9]\d{{0,2}}(?P<group>[{other}{_SPACE_MARKS}])(\d{{2,3}}(?P=group))*\d{{3}}"
    match = re.fullmatch(rf"[-+]?(?=[{point}]?\d)(\d*|{grouped})([{point}]\d*)?([eE][-+]?\d+)?", text)
    return match and text.replace(match["group"] or other, "").replace(point, ".")


def parse_number(text: str, kind: str, spelling: str | None) -> int | float | Decimal:
    text = text.replace("\u2212", "-")
    if kind != "int" and text.lower().lstrip("+-") in ("nan", "inf", "infinity"):
        return float(text) if kind == "float" else Decimal(text)
    either = spelling is None and re.fullmatch(_EITHER_MARK, text)
    if either and ("." if kind == "int" else ",") in text:
        raise ValueError("could have a decimal mark or a thousands separator")
    plain = _plain_number(text, spelling or POINT)
    if plain is None:
        if _plain_number(text, POINT if spelling == COMMA else COMMA):
            raise ValueError("has another decimal mark than the file's first rows")
        raise ValueError("is not a number")
    if kind != "int":
        return float(plain) if kind == "float" else Decimal(plain)
    # An exponent is refused: it is how spreadsheets write a long id, with its last digits lost.
    whole, _, fraction = plain.partition(".")
    with suppress(ValueError):
        if not fraction.strip("0"):
            return int(whole)
    raise ValueError("is not a whole number")


def parse_date(text: str, spelling: str | None) -> date:
    year, month, day = _date_parts(re.sub(_MIDNIGHT, "", text), spelling)
    try:
        return date(int(year), int(month), int(day))
    except ValueError:
        order = f" with the {spelling}, as in the file's first rows" if spelling and "/" in text else ""
        raise ValueError(f"is not a date{order}") from None


def _date_parts(text: str, spelling: str | None) -> tuple[str, str | int, str]:
    if match := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", text) or re.fullmatch(
        r"(\d{4})(\d\d)(\d\d)", text
    ):
        return match[1], match[2], match[3]
    if match := re.fullmatch(r"(\d\d?)\. ?(\d\d?)\. ?(\d{4})", text):
        return match[3], match[2], match[1]
    if match := re.fullmatch(_SLASHED, text):
        first, second = int(match[1]), int(match[2])
        if spelling is None and first != second and max(first, second) <= 12:
            raise ValueError("is ambiguous: the day or the month could be first")
        day_first = spelling == DAY_FIRST or (spelling is None and first > 12)
        return (match[3], second, match[1]) if day_first else (match[3], first, match[2])
    for pattern in (r"(?P<d>\d\d?)\.?[ -](?P<m>[a-z]{3,})", r"(?P<m>[a-z]{3,})\.? (?P<d>\d\d?)"):
        if match := re.fullmatch(pattern + r"\.?,?[ -](?P<y>\d{4})", text.lower()):
            for number, name in enumerate(_MONTHS.split(), 1):
                if name.startswith(match["m"]):
                    return match["y"], number, match["d"]
    raise ValueError("is not a date such as 2024-12-31")
