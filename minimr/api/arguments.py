"""Checking what `Dataset`'s methods are given. Each refusal names the `method`."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, TypeVar

from minimr.config import typed
from minimr.config.checking import argument, unknown_key
from minimr.config.document import Document
from minimr.config.typed import CallKeys
from minimr.config.values import (
    ErrorClasses,
    function_of,
)
from minimr.data.fields import KeyFields
from minimr.errors import InvalidJob, brief
from minimr.task.pacing import CallOptions
from minimr.util.callables import is_async

U = TypeVar("U")


def checked_for(method: str, check: Callable[..., U], *arguments: Any, **options: Any) -> U:
    """Calls one of the job file's checks, and words its refusal for this method."""
    try:
        return check(*arguments, **options)
    except ValueError as error:
        sentence = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise InvalidJob(f"`{method}`: {sentence}") from None


def key_of(method: str, given: Any) -> KeyFields:
    key = KeyFields.of(given)
    for field in key.fields or [given]:
        if callable(field):
            checked_for(method, function_of, field, "record")
        elif isinstance(field, bool) or not isinstance(field, (str, int)) or field == "":
            raise InvalidJob(
                f"`{method}`: expected a column, a tuple position, a function or a list of those, not {brief(given)}."
            )
    return key


def bare(key: KeyFields) -> KeyFields:
    """A list of one field is that field, where nobody sees the key itself."""
    return key._replace(as_tuple=len(key.fields) != 1)


def column_names(method: str, columns: Any) -> tuple[str, ...]:
    names = tuple(columns) if isinstance(columns, (list, tuple)) else (columns,)
    if not names or not all(isinstance(name, str) for name in names):
        raise InvalidJob(f"`{method}` takes the names of one or more columns, not {brief(columns)}.")
    if twice := [name for name in names if names.count(name) > 1][:1]:
        raise InvalidJob(f"`{method}` has {twice[0]!r} twice.")
    return names


def seed_of(method: str, seed: Any) -> int:
    if not isinstance(seed, Integral):
        raise InvalidJob(f"`{method}`: the seed is a whole number, not {brief(seed)}.")
    return int(seed)


def check_keys(keys: Mapping[str, Any], known: Any) -> None:
    """`known` is the TypedDict of an action's keys."""
    for key in keys:
        if key == "output":
            raise InvalidJob("An action takes no `output`. To keep the records in files, use .write(path).")
        if key not in known.__annotations__:
            raise unknown_key(Document({}), (key,), tuple(known.__annotations__))


def call_options(method: str, function: Any, keys: Mapping[str, Any]) -> CallOptions:
    check_keys(keys, CallKeys)
    given = {
        key: argument(method, f"`{key}`", keys[key], option.kind)
        for key, option in typed.options_of(CallKeys).items()
        if keys.get(key) is not None and key != "retry_on"
    }
    if keys.get("retry_on") is not None:
        given["retry_on"] = checked_for(method, ErrorClasses, keys["retry_on"]).classes
    if is_async(function):
        given.setdefault("threads", 1)
    return CallOptions(**given)
