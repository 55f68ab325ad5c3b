"""Turning keys into checked specs, with errors in the user's terms."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import cache
from numbers import Integral, Real
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from minimr.config import spec
from minimr.config.document import Document, KeyPath
from minimr.config.typed import UNBOUNDED
from minimr.config.values import HasRecords, decode
from minimr.data.schema import TYPE_NAMES
from minimr.errors import InvalidJob, brief, suggestion
from minimr.util.signals import uninterrupted

S = TypeVar("S", bound=spec.Spec)

_PLAIN_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "array": "a list in brackets",
    "object": "a mapping",
}
_BOUNDS = {">=": "of at least", "<=": "of at most", ">": "above"}
_EXAMPLES = {
    "join": "{left: ..., right: ...}",
    "left": "{path: a.csv, key: id}",
    "right": "{path: b.csv, key: id}",
    "split": "{train: 0.9, test: 0.1}",
    "types": "{qty: int}",
    "columns": "[id, name]",
    "select": "[id, name]",
    "sample": "the fraction 0.15",
    "timeout": "90 for as many seconds",
}
# What other tools call a key, where the nearest spelling would mislead or be missing.
_SYNONYMS = {
    "mapper": "map", "reducer": "reduce", "combiner": "combine", "filter": "where", "on": "key",
    "type": "how", "sep": "delimiter", "separator": "delimiter", "file": "path", "source": "input",
    "quotechar": "quote", "escapechar": "escape", "partition_cols": "partition_by",
    "top": "limit", "sort_by": "order_by", "random_state": "seed", "mode": "append",
    "max_file_size": "bytes_per_file", "file_size_bytes": "bytes_per_file", "max_shard_size": "bytes_per_file",
    "max_rows": "rows_per_file", "maxRecordsPerFile": "rows_per_file", "max_records_per_file": "rows_per_file",
}  # fmt: skip


@cache
def _prepare(kind: type) -> None:
    """msgspec can crash if an interruption comes while it first studies a class."""
    with uninterrupted():
        msgspec.json.Decoder(kind)


def checked(keys: Mapping[str, Any], kind: type[S], document: Document, at: KeyPath = ()) -> S:
    """The keys as a `kind`. They stand `at` this path in the document, which lets an error give its line."""
    plain = _plain(keys)
    _prepare(kind)
    try:
        return msgspec.convert(plain, kind, strict=False, dec_hook=decode)
    except msgspec.ValidationError as error:
        parts = re.fullmatch(r"(.*?)(?: - at `(?:key` in `)?\$([^`]*)`)?", str(error), re.DOTALL)
        assert parts is not None
        names = re.findall(r"\.(\w+)|\[(\d+)\]", parts[2] or "")
        path: KeyPath = tuple(name or int(number) for name, number in names)
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", parts[1], re.DOTALL):
            known = spec.NESTED.get(_last_key(path), kind).__struct_fields__
            raise unknown_key(document, (*at, *path, unknown[1]), known) from None
        message = "its keys must be text" if "`key` in `$" in str(error) else parts[1]
        refusal = _refusal(message, plain, path, document, at)
        cause = error.__cause__ and error.__cause__.__cause__
    # Such as for a module that failed to import, whose traceback the user needs.
    if isinstance(cause, InvalidJob):
        refusal.traceback = cause.traceback
        raise refusal from cause.__cause__
    raise refusal


def _last_key(path: KeyPath) -> str:
    return next((part for part in reversed(path) if isinstance(part, str)), "")


def _refusal(message: str, keys: Any, path: KeyPath, document: Document, at: KeyPath) -> InvalidJob:
    """Rewords msgspec's message about the value at `path`."""
    value: Any = keys
    for part in path:
        value = value[part] if hasattr(value, "__getitem__") else value
    key = _last_key(path)
    if message.startswith(("Invalid enum", "Expected `str")) and (choices := _choices(key)):
        if key == "types" and isinstance(value, Mapping):
            column = next((name for name in value if value[name] not in choices), None)
            path, value = (path, value) if column is None else ((*path, column), value[column])
        choices = ["true", "false", *choices] if key == "overwrite" else choices
        message = f"{brief(value)} is not one of {', '.join(choices)}"
    elif missing := re.fullmatch(r"Object missing required field (.*)", message):
        message = f"the key {missing[1]} is missing"
    elif expected := re.match(r"Expected `(.*?)`(?: ([<>]=?) (\S+)|( of length))?", message):
        kinds = " or ".join(_PLAIN_WORDS.get(k, k) for k in expected[1].split(" | ") if k != "null")
        bound = f" {_BOUNDS[expected[2]]} {expected[3].removesuffix('.0')}" if expected[2] else ""
        example = f", such as {_EXAMPLES[key]}" if key in _EXAMPLES and path[-1] == key else ""
        shown = value if expected[2] else "this" if key == "storage_options" else brief(value, 80)
        message = "it cannot be empty" if expected[4] else f"expected {kinds}{bound}{example}, not {shown}"
    elif own := re.match(r"`(\w+)` ", message):
        return document.error((*at, *path, own[1]), f"{message}.")
    name = ".".join(map(str, path)).replace("input.path", "input")
    sentence = message if message.endswith((".", "?")) else f"{message}."
    return document.error((*at, *path), f"`{name}`: {sentence}" if name else sentence)


def unknown_key(document: Document, path: KeyPath, known: tuple[str, ...]) -> InvalidJob:
    key = str(path[-1])
    if _SYNONYMS.get(key) in known:
        return document.error(path, f"unknown key {key!r}. Did you mean {_SYNONYMS[key]!r}?")
    if key in spec.HOMES:
        return document.error(path, f"`{key}` does not belong here, but {spec.HOMES[key]}.")
    return document.error(path, f"unknown key {brief(key, 80)}.{suggestion(key, dict.fromkeys(known))}")


def _choices(key: str) -> list[str]:
    words = (part for part in spec.DECLARED.get(key, ()) if isinstance(part, str) and part.isidentifier())
    return list(dict.fromkeys(words))


def argument(method: str, what: str, value: Any, kind: Any) -> Any:
    """A method's argument, checked by its key's type in `typed`: a number with bounds, or one of some words."""
    if get_origin(kind) is Literal:
        *others, last = get_args(kind)
        if value in get_args(kind):
            return value
        expected = f"one of {', '.join(others)} or {last}"
    else:
        number, bounds = get_args(kind)
        is_number = isinstance(value, Integral if number is int else Real) and not isinstance(value, bool)
        if is_number and bounds.ge <= value <= bounds.le:
            return number(value)
        span = f"of at least {bounds.ge}" if bounds.le == UNBOUNDED else f"from {bounds.ge} to {bounds.le:,}"
        expected = f"{_PLAIN_WORDS[number.__name__]} {span}"
    raise InvalidJob(f"`{method}`: {what} is {expected}, not {brief(value)}.")


def _is_union(sources: Sequence[Any]) -> bool:
    """A list of nothing but files, or of stored files, is one source, in which each file is read once."""
    if any(isinstance(source, (Mapping, HasRecords)) for source in sources):
        return True
    kinds = [
        source.partition(":")[0] if str(source).startswith(("step:", "store:")) else "" for source in sources
    ]
    return "step" in kinds or len(set(kinds)) > 1


def _plain(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Spells out the shorthands, most of which only Python has."""
    plain = {}
    for key, value in keys.items():
        if value is None:
            continue
        if key == "input" and isinstance(value, (list, tuple)) and _is_union(value):
            value = [_plain(item if isinstance(item, Mapping) else {"path": item}) for item in value]
        elif key == "input" and not isinstance(value, Mapping):
            value = {"path": value}
        elif key == "types" and isinstance(value, Mapping):
            value = {name: TYPE_NAMES.get(t, t) if isinstance(t, type) else t for name, t in value.items()}
        elif key in spec.NESTED and isinstance(value, Mapping):
            value = _plain(value)
        elif isinstance(value, timedelta):
            value = value.total_seconds()
        elif isinstance(value, Real) and not isinstance(value, int):  # Such as one of numpy's.
            value = int(value) if isinstance(value, Integral) else float(value)
        plain[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return plain
