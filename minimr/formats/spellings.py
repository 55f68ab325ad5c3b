"""Numbers and dates as people write them. A spelling that could mean two values raises ValueError."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from decimal import Decimal

POINT, COMMA, DAY_FIRST, MONTH_FIRST = "point", "comma", "day first", "month first"
# The evidence conflicts, so a value is read only if it can mean one thing.
EITHER_MARK, EITHER_ORDER = "either mark", "either order"
DECLARED = {".": POINT, ",": COMMA, "dmy": DAY_FIRST, "mdy": MONTH_FIRST}

_MONTHS = "january february march april may june july august september october november december"
_MIDNIGHT = r"[ T]0?0:00(:00(\.0+)?)?$"
_SLASHED = r"(\d\d?)[/-](\d\d?)[/-](\d{4})"
_SPACE_MARKS = " \u00a0\u202f\u2009'\u2019"
_AMBIGUOUS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_SET_MARK = "Set `decimal` to the column's mark, ',' or '.'"
_SET_ORDER = "Set `date_order` to dmy or mdy"


def spelling_of(texts: Iterable[str]) -> str | None:
    """The decimal mark, or the order of day and month, that these values of one column prove."""
    found: set[str] = set()
    for text in filter(re.compile(r"^[-+\u2212\d\s'\u2019]*[.,]|^\s*\d\d?[/-]").match, texts):
        if POINT in found and "," not in text and text.count(".") == 1:
            continue  # It can prove nothing new.
        text = text.strip().replace("\u2212", "-")
        if match := re.fullmatch(_SLASHED, re.sub(_MIDNIGHT, "", text)):
            found |= {order for order, part in ((DAY_FIRST, 1), (MONTH_FIRST, 2)) if int(match[part]) > 12}
        elif not re.fullmatch(_AMBIGUOUS, text):
            marks = [mark for mark in (POINT, COMMA) if _plain_number(text, mark)]
            found.update(marks if len(marks) == 1 else ())
    for both, either in (({POINT, COMMA}, EITHER_MARK), ({DAY_FIRST, MONTH_FIRST}, EITHER_ORDER)):
        if proven := found & both:
            return either if proven == both else proven.pop()
    return None


def kind_of(text: str) -> str:
    """Whether a field looks like a "number", a "date" or "text"."""
    if len(text) < 50 and re.search(r"\d", text):
        if re.match(r"\d{4}[-/]\d\d?[-/]\d\d?(?![^ T])|\d\d?([-/.])\d\d?\1(\d\d){1,2}(?![^ T])", text):
            return "date"
        if _plain_number(text, POINT) or _plain_number(text, COMMA):
            return "number"
    return "text"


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
    doubted = ".," if spelling == EITHER_MARK else "" if spelling else "." if kind == "int" else ","
    if re.fullmatch(_AMBIGUOUS, text) and text[-4] in doubted:
        why = ", since other values in this source have decimal commas" if spelling else ""
        raise ValueError(f"could have a decimal mark or a thousands separator{why}. {_SET_MARK}")
    own, other = (COMMA, POINT) if spelling == COMMA else (POINT, COMMA)
    plain = _plain_number(text, own) or (_plain_number(text, other) if spelling == EITHER_MARK else None)
    if plain is None:
        if _plain_number(text, other):
            raise ValueError(f"does not fit the decimal {own} that the column is read with. {_SET_MARK}")
        raise ValueError("is not a number")
    if kind != "int":
        return float(plain) if kind == "float" else Decimal(plain)
    # An exponent is refused: it is how spreadsheets write a long id, with its last digits lost.
    whole, _, fraction = plain.partition(".")
    with suppress(ValueError):
        if not fraction.strip("0"):
            return int(whole)
    raise ValueError("is not a whole number")


def parse_date(text: str, spelling: str | None, declared: bool = False) -> date:
    if declared:  # Else dots mean that the day is first.
        text = re.sub(r"^(\d\d?)\. ?(\d\d?)\. ?", r"\1/\2/", text)
    text = re.sub(_MIDNIGHT, "", text)
    spelling = None if spelling == EITHER_ORDER else spelling
    year, month, day = _date_parts(text, spelling)
    try:
        return date(int(year), int(month), int(day))
    except ValueError:
        order = f" with the {spelling}. {_SET_ORDER}" if spelling and re.fullmatch(_SLASHED, text) else ""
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
            raise ValueError(f"is ambiguous: the day or the month could be first. {_SET_ORDER}")
        day_first = spelling == DAY_FIRST or (spelling is None and first > 12)
        return (match[3], second, match[1]) if day_first else (match[3], first, match[2])
    for pattern in (r"(?P<d>\d\d?)\.?[ -](?P<m>[a-z]{3,})", r"(?P<m>[a-z]{3,})\.? (?P<d>\d\d?)"):
        if match := re.fullmatch(pattern + r"\.?,?[ -](?P<y>\d{4})", text.lower()):
            for number, name in enumerate(_MONTHS.split(), 1):
                if name.startswith(match["m"]):
                    return match["y"], number, match["d"]
    raise ValueError("is not a date such as 2024-12-31")
