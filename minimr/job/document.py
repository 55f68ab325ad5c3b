"""Reading YAML as a job file means it: scalars are text as written, and every key remembers its line."""

import re
from typing import Any, NamedTuple

import yaml

from minimr.errors import InvalidJob

KeyPath = tuple[str | int, ...]

_MOST_BYTES = 1_000_000
_MOST_VALUES = 100_000
_MOST_DEPTH = 32
_SWITCHES = ("sort", "sort_values", "overwrite", "takeover", "progress")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Document(NamedTuple):
    keys: dict[str, Any]
    name: str | None = None
    lines: dict[KeyPath, int] | None = None

    def error(self, path: KeyPath, message: str) -> InvalidJob:
        lines = self.lines or {}
        line = next((lines[path[:n]] for n in range(len(path), 0, -1) if path[:n] in lines), None)
        return _error(self.name, line, message)


def _error(name: str | None, line: int | None, message: str) -> InvalidJob:
    return InvalidJob((f"{name}, line {line}: " if line else f"{name}: ") + message if name else message)


def read_document(path: str) -> Document:
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InvalidJob(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > _MOST_BYTES:
        raise InvalidJob(f"{path} is larger than 1 MB, the limit for a job or settings file.")
    reader = _Reader(path)
    keys = reader.parse(content, ())
    if not isinstance(keys, dict | None):
        raise InvalidJob(f"{path} should hold keys with their values, such as `input: data.csv`.")
    return Document(keys or {}, path, reader.lines)


def read_value(key: str, text: str) -> Any:
    """The value of `--set KEY=VALUE`. The shell has done the quoting, so only a list or mapping is YAML."""
    if text.startswith(("[", "{")):
        return _Reader(f"--set {key}").parse(text.encode(), (key,))
    return _TRUTH.get(text.lower(), text) if key in _SWITCHES else text


class _Reader:
    def __init__(self, name: str) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._name = name
        self._values = 0

    def parse(self, content: bytes, path: KeyPath) -> Any:
        try:
            root = yaml.compose(content, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, content) from None
        except yaml.YAMLError as error:
            raise InvalidJob(f"{self._name} is not UTF-8 text: {str(error).splitlines()[0]}.") from None
        except RecursionError:
            raise InvalidJob(f"{self._name} is nested more than {_MOST_DEPTH} deep.") from None
        return None if root is None else self._value(root, path)

    def _syntax_error(self, error: yaml.MarkedYAMLError, content: bytes) -> InvalidJob:
        line = error.problem_mark.line if error.problem_mark else 0
        text = b"".join(content.splitlines()[line : line + 1]).decode(errors="replace")
        advice = ""
        if "\t" in text:
            advice = " Use spaces, not tabs."
        elif "escape" in str(error.problem):
            advice = " Put text with a backslash in single quotes."
        elif special := re.search(r"(?:[:,\[-]\s*)([*|>,@%`&!?])", text):
            advice = f" Put a value that starts with {special[1]} in quotes."
        return _error(self._name, line + 1, f"this is not valid YAML: {error.problem}.{advice}")

    def _refuse(self, node: yaml.Node, message: str) -> InvalidJob:
        return _error(self._name, node.start_mark.line + 1, message)

    def _value(self, node: yaml.Node, path: KeyPath) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES:
            raise self._refuse(node, f"with its aliases expanded, it has more than {_MOST_VALUES:,} values.")
        if len(path) > _MOST_DEPTH:
            raise self._refuse(node, f"it is nested more than {_MOST_DEPTH} deep.")
        if node.tag.removeprefix("tag:yaml.org,2002:") not in ("str", "seq", "map"):
            raise self._refuse(node, f"the tag {node.tag!r} is not allowed.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            self.lines.update({(*path, n): item.start_mark.line + 1 for n, item in enumerate(node.value)})
            return [self._value(item, (*path, n)) for n, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        return self._scalar(node, path)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value
            if not isinstance(key, str):
                raise self._refuse(key_node, "a key must be text.")
            if key in own:
                raise self._refuse(
                    key_node, f"{key!r} is given twice, first on line {self.lines[(*path, key)]}."
                )
            self.lines[(*path, key)] = key_node.start_mark.line + 1
            value = self._value(value_node, (*path, key))
            if key != "<<":
                own[key] = value
                continue
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    raise self._refuse(key_node, "`<<` merges only mappings.")
                merged = other | merged
        return {key: value for key, value in (merged | own).items() if value is not None}

    def _scalar(self, node: yaml.ScalarNode, path: KeyPath) -> Any:
        text, key = node.value, path[-1] if path else None
        if node.style in ("|", ">") and not text:
            raise self._refuse(
                node, f"YAML reads a bare {node.style} as empty. Put it in quotes: '{node.style}'."
            )
        if node.style or (isinstance(key, int) and "partitioner" not in path):
            return text
        if "partitioner" in path[:-1] and "types" not in path:
            # A plugin's options have no schema that could say what type they are.
            return yaml.safe_load(text)
        if text in ("", "~", "null") and key not in ("missing", "key"):
            return None
        return _TRUTH.get(text.lower(), text) if key in _SWITCHES else text
