"""Between two fused functions, a record must behave as if it had been copied, as it is when it is stored.

A copy matters only if the record can be changed and something else still holds it. Its reference count tells.
Not even that look is needed before a function that plainly only reads, as most filters do.

>>> kept = {"n": 1}
>>> [record is kept for record in unshared(iter([kept, ("a", kept)]))]
[False, False]
"""

import builtins
import math
import re
from collections.abc import Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from sys import getrefcount
from types import FunctionType
from typing import Any

from minimr.data.blobs import Unpicklable
from minimr.data.copying import detach
from minimr.util.callables import closure_of, nested_code
from minimr.util.tags import tagged

IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None), Decimal, date, datetime, time, timedelta})
are_immutable = IMMUTABLE.issuperset  # Of types.
# By custom, no class changes its object in a method of such a name. That is not so of `partition` or `translate`.
_READING_METHODS = frozenset(
    """
    get items keys values count index find startswith endswith split rsplit splitlines strip lstrip rstrip lower upper
    casefold join format encode decode hex isalpha isdigit isalnum isspace match fullmatch search findall group groups
    year month day hour weekday isoformat fromisoformat log exp sqrt floor ceil isnan isfinite
    """.split()  # noqa: SIM905
)
_READING_FUNCTIONS = (abs, all, any, isinstance, len, max, min, round, sorted, sum, tuple)
_CHANGING_STEPS = ("STORE_", "DELETE_", "INPLACE_", "IMPORT_")  # Of bytecode.


def only_reads(function: Any, depth: int = 2) -> bool:
    """True only if it can neither change its argument nor keep it: it stores nothing, and calls only its like.

    >>> only_reads(lambda hit: hit["url"].startswith("/") and len(hit) > 2), only_reads(lambda hit: hit.pop("url"))
    (True, False)
    """
    if type(function) is not FunctionType or depth < 0:
        return False
    import dis

    used = [*closure_of(function).values(), *(function.__defaults__ or ()), function.__kwdefaults__]
    steps = [step for code in nested_code(function.__code__) for step in dis.get_instructions(code)]
    # An attribute that is never called is data, such as a named tuple's field.
    calls = any("CALL" in step.opname for step in steps)
    for step in steps:
        if step.opname == "BINARY_OP" and step.argrepr.endswith("="):  # Such as +=.
            return False
        if step.opname == "LOAD_GLOBAL":
            used.append(function.__globals__.get(step.argval, getattr(builtins, step.argval, builtins)))
        elif step.opcode in dis.hasname:
            if (calls and step.argval not in _READING_METHODS) or not step.opname.startswith("LOAD_"):
                return False
        elif "_FAST" not in step.opname and step.opname.startswith(_CHANGING_STEPS):
            return False
    data = (*IMMUTABLE, re.Pattern, set, frozenset)
    known = set(map(id, (*_READING_FUNCTIONS, *IMMUTABLE, math)))
    return all(type(own) in data or id(own) in known or only_reads(own, depth - 1) for own in used)


def _count_of_one_variable() -> int:
    value = object()
    return getrefcount(value)


ALONE = _count_of_one_variable()  # What that is depends on Python's version.


@tagged("pass")
def is_shared(value: Any, is_held: bool, given: Any = None, depth: int = 3) -> bool:
    """Whether others could see a change in `value`, which `is_held` by one of them. The `given` record is exempt."""
    if isinstance(value, tuple) or (type(value) is list and not is_held):
        fields: Iterable[Any] = value
    elif isinstance(value, dict) and not is_held:
        fields = dict.values(value)
    else:
        return is_held
    for field in fields:
        if type(field) not in IMMUTABLE and field is not given:
            has_others = is_held or getrefcount(field) > ALONE + 1
            if is_shared(field, has_others, given, depth - 1) if depth else has_others:
                return True
    return False


def copy_of(record: Any) -> Any:
    """What cannot be pickled passes as it is, since the next function may still be able to use it."""
    try:
        return detach(record)[0]
    except Unpicklable:
        return record


@tagged("pass")
def unshared(records: Iterator[Any]) -> Iterator[Any]:
    """With a copy in place of each record that is shared."""
    for record in records:
        callable(record)  # Lets the profiler look between a generator function and the next.
        # This spares the commonest records a call.
        kind: Any = type(record)
        if (kind is dict and getrefcount(record) == ALONE) or isinstance(record, tuple):
            for field in record.values() if kind is dict else record:
                if type(field) not in IMMUTABLE:
                    break
            else:
                yield record
                continue
            del field
        elif kind in IMMUTABLE:
            yield record
            continue
        is_held = getrefcount(record) > ALONE
        yield copy_of(record) if is_shared(record, is_held) else record
