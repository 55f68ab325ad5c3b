"""Turning keys into checked specs, with errors in the user's terms."""

import os
import re
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

from minimr.errors import suggestion
from minimr.job import spec
from minimr.job.document import Document, KeyPath
from minimr.job.fields import decode

S = TypeVar("S", bound=spec.Spec)

_KEYS_UNDER = {
    "input": spec.Source,
    "join": spec.Join,
    "left": spec.JoinSide,
    "right": spec.JoinSide,
    "output": spec.Output,
}
_TYPE_NAMES = {int: "int", float: "float", Decimal: "decimal", date: "date", str: "str"}
_PLAIN_WORDS = {
    " | null": "",
    "`int`": "a whole number",
    "`float`": "a number",
    "`bool`": "true or false",
    "`str`": "text",
    "`array`": "a list",
    "`object`": "a mapping",
    "Object missing required field": "missing the key",
    "Expected": "expected",
}


def checked(keys: Mapping[str, Any], kind: type[S], document: Document, at: KeyPath = ()) -> S:
    try:
        return msgspec.convert(_plain(keys), kind, strict=False, dec_hook=decode)
    except msgspec.ValidationError as error:
        message, _, place = str(error).partition(" - at `")
        names = re.findall(r"\.(\w+)|\[(\d+)\]", place)
        path: KeyPath = (*at, *(name or int(number) for name, number in names))
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL):
            known = _KEYS_UNDER.get(str(path[-1]) if path else "", kind).__struct_fields__
            raise unknown_key(document, (*path, unknown[1]), known) from None
        if choice := re.fullmatch(r"Invalid enum value '(.*)'", message, re.DOTALL):
            name = "types" if "types" in path else str(path[-1])
            message = f"{choice[1]!r} is not one of {', '.join(_choices(name))}"
        elif message.startswith(("Expected", "Object")):
            for term, words in _PLAIN_WORDS.items():
                message = message.replace(term, words)
        key = ".".join(str(part) for part in path[len(at) :])
        sentence = message if message.endswith((".", "?")) else f"{message}."
        raise document.error(path, f"`{key}`: {sentence}" if key else sentence) from error


def unknown_key(document: Document, path: KeyPath, known: tuple[str, ...]) -> Exception:
    return document.error(path, f"unknown key {path[-1]!r}.{suggestion(str(path[-1]), known)}")


def _choices(key: str) -> list[str]:
    for kind in (spec.Source, spec.Join, spec.Settings):
        if key in kind.__annotations__:
            return re.findall(r"'(\w+)'", str(kind.__annotations__[key]))
    return []


def _plain(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Spells out the shorthands that only Python has."""
    plain = {}
    for key, value in keys.items():
        if key == "input" and not isinstance(value, (Mapping, type(None))):
            value = {"path": value}
        elif key == "types" and isinstance(value, Mapping):
            value = {name: _TYPE_NAMES.get(t, t) if isinstance(t, type) else t for name, t in value.items()}
        elif key in _KEYS_UNDER and isinstance(value, Mapping):
            value = _plain(value)
        plain[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return plain
