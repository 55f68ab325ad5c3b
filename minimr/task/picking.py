"""Taking fields out of one record, with a function that is written for those fields.

It is called for every record, where a general loop over the fields would cost more than most of users' functions.
It knows only the usual cases, and leaves all others to `rest`, which also notes what has been found.

>>> print(source_of((len, "url", None), as_tuple=True))
def pick(record):
    made0 = field0(record)
    kind = type(record)
    try:
        if (kind is dict or kind is Row) and not unseen and (len(record) == width or are_known(record)):
            return made0, record[field1], record,
        if kind in others:
            return made0, getattr(record, field1), record,
    except (LookupError, AttributeError):
        pass
    found1, = rest(record)
    return made0, found1, record,
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from minimr.data.columns import Row, folded
from minimr.data.fields import Field, position_of


def source_of(fields: Sequence[Field], as_tuple: bool) -> str:
    """Fields reach it as variables, so that no text of the user's becomes code."""

    def returned(named: Callable[[int, Any], str]) -> str:
        values = [
            "record" if field is None else f"made{number}" if callable(field) else named(number, field)
            for number, field in enumerate(fields)
        ]
        return f"return {', '.join(values)}{',' * as_tuple}" if values else "return 0"

    def of_other(number: int, field: Any) -> str:
        return f"getattr(record, field{number})" if (at := position_of(field)) is None else f"record[{at:d}]"

    lines = [
        f"made{number} = field{number}(record)" for number, field in enumerate(fields) if callable(field)
    ]
    if found := [f"found{number}," for number, field in enumerate(fields) if isinstance(field, (str, int))]:
        lines += [
            "kind = type(record)",
            "try:",
            "    if (kind is dict or kind is Row) and not unseen and (len(record) == width or are_known(record)):",
            "        " + returned(lambda number, _: f"record[field{number}]"),
            "    if kind in others:",
            "        " + returned(of_other),
            "except (LookupError, AttributeError):",
            "    pass",
            f"{' '.join(found)} = rest(record)",
        ]
    return "\n    ".join(["def pick(record):", *lines, returned(lambda number, _: f"found{number}")])


@lru_cache(maxsize=64)
def _compiled(source: str) -> CodeType:
    return compile(source, f"{__file__} (written for some fields)", "exec")


def picker(
    fields: Sequence[Field],
    as_tuple: bool,
    field_of: Callable[[Any, Any], Any],
    unseen: set[str | int],
    known: set[Any],
) -> Callable[[Any], Any]:
    """What gives a record's one field, or a tuple of several. `field_of(field, record)` can find any named one.

    It is not needed for a dict that has all fields and only `known` keys, once none of the fields is `unseen`.
    """
    if not as_tuple and fields and callable(fields[0]):
        return fields[0]
    named = [field for field in fields if isinstance(field, (str, int))]
    has_positions = any(position_of(field) is not None for field in named)
    others: set[type] = set()  # Kinds of record whose fields are their attributes, or their items.

    def rest(record: Any) -> list[Any]:
        found = [field_of(field, record) for field in named]
        if isinstance(record, (tuple, list)) or not (has_positions or isinstance(record, dict)):
            others.add(type(record))
        return found

    variables: dict[str, Any] = {f"field{number}": field for number, field in enumerate(fields)}
    variables |= {"Row": Row, "unseen": unseen, "are_known": known.issuperset, "others": others, "rest": rest}
    variables["width"] = len(set(map(folded, named)))
    exec(_compiled(source_of(fields, as_tuple)), variables)
    pick: Callable[[Any], Any] = variables.pop("pick")
    return pick
