"""Checking what a caller asks of the store, before any work."""

import ast
import json
import os
import re
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from inspect import signature
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from minimr.config.values import ColumnsOrFunction
from minimr.data.columns import find_column
from minimr.errors import InvalidJob, brief, suggestion
from minimr.io.read.layout import Layout
from minimr.plugins import PLACEMENTS, installed, placement
from minimr.store.manifest import Manifest
from minimr.store.placement import BUNDLED, ChosenPlacement, Spread
from minimr.store.sampling import Bins, KeyChoice
from minimr.util.units import parse_size

_DEFAULT_GROUPS = 16
_MOST_NODES = 1024
_MOST_GROUPS = 10_000


def path_of(value: Any, what: str) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise InvalidJob(f"{what} is a path, not {brief(value)}.")
    return os.path.abspath(os.path.expanduser(path))


def count_of(value: Any, name: str, most: int, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) <= most:
        raise InvalidJob(f"`{name}` is a whole number from {least:,} to {most:,}, not {brief(value)}.")
    return int(value)


def seed_of(value: Any) -> int:
    return count_of(value, "seed", 2**63 - 1, -(2**63))


def size_of(value: Any) -> int:
    try:
        return parse_size(value)
    except ValueError as error:
        raise InvalidJob(f"`block_size`: {error}.") from None


def fraction_of(value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise InvalidJob(f"`sample` is a fraction above 0 and up to 1, such as 0.15, not {brief(value)}.")
    return float(value)


def spread_of(nodes: Any, replicas: Any, capacities: Any) -> Spread:
    if capacities is not None:
        capacities = _capacities_of(capacities)
        if nodes not in (None, len(capacities)):
            raise InvalidJob(f"`capacities` is for {len(capacities)} nodes, and `nodes` is {brief(nodes)}.")
        nodes = len(capacities)
    count = None if nodes is None else count_of(nodes, "nodes", _MOST_NODES)
    return Spread(count, count_of(replicas, "replicas", _MOST_NODES), capacities)


def _capacities_of(value: Any) -> list[int]:
    items = value.split(",") if isinstance(value, str) else value
    texts = [str(item).strip() for item in items] if hasattr(items, "__iter__") else []
    if not all(re.fullmatch("[0-9]{1,15}", text) for text in texts) or not any(map(int, texts)):
        raise InvalidJob(
            f"`capacities` is a whole number for each node, such as 3,3,3,1, not {brief(value)}."
        )
    return list(map(int, texts))


def grouping_of(groups: Any, bins: Any) -> Bins | int:
    if bins is None:
        return _DEFAULT_GROUPS if groups is None else count_of(groups, "groups", _MOST_GROUPS)
    if groups is not None:
        raise InvalidJob("Give `groups` or `bins`, not both.")
    if isinstance(bins, str):
        return Bins([edge.strip() for edge in bins.split(",")])
    if not hasattr(bins, "__iter__"):
        raise InvalidJob(
            f"`bins` is a list of edges, such as [1, 2, 3]. For {brief(bins)} groups, use `groups`."
        )
    return Bins(list(bins))


def key_of(value: Any, layout: Layout) -> KeyChoice:
    columns = layout.columns
    if isinstance(value, str) and value in (columns or ()):
        return (value,)
    try:
        key = ColumnsOrFunction(value).value
    except ValueError as error:
        raise InvalidJob(f"`key`: {str(error).removesuffix('.')}.") from None
    if callable(key) or layout.format in ("json", "jsonl"):
        return key
    if columns is None:
        raise InvalidJob(
            f"The file has no column {key[0]!r}, since it is read as {layout.format} without names. "
            "Set `format` or `columns`, or make `key` a function, as module:function."
        )
    for name in key:
        if columns and find_column(name, columns) is None:
            nor = ", nor is there such a module" if ":" in name else ""
            raise InvalidJob(f"The file has no column {name!r}{nor}.{suggestion(name, columns)}")
    return key


def placement_of(value: Any, seed: int) -> ChosenPlacement:
    """From a name, a mapping with `name` and options, or a placement that is set up."""
    options = dict(value) if isinstance(value, Mapping) else {"name": value}
    name = options.pop("name", None)
    if isinstance(name, str):
        plugin = placement(name, **options)
        if "seed" not in options and "seed" in signature(type(plugin).__init__).parameters:
            options["seed"] = seed
            plugin = placement(name, **options)
        return ChosenPlacement(name, options if _survives_json(options) else None, plugin)
    if options or isinstance(name, type) or not callable(getattr(name, "place", None)):
        raise InvalidJob(f"`placement` is a name, a mapping with `name`, or a placement, not {brief(value)}.")
    return ChosenPlacement(type(name).__name__.lower(), None, name)


def _survives_json(value: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
    except (TypeError, ValueError):
        return False


def own_placement(manifest: Manifest, seed: int | None) -> ChosenPlacement | None:
    """The placement that balances this file unless another is given. None if it cannot be made again."""
    name, options = manifest.placement, manifest.placement_options
    if name == "random" and manifest.sampling:  # Evening out a random placement is what `balance` is for.
        name, options = "histogram", {}
    if name not in BUNDLED and (
        options is None or not (name in installed(PLACEMENTS) or _is_placement(name))
    ):
        return None
    options = {key: value for key, value in (options or {}).items() if key != "seed" or seed is None}
    return placement_of(options | {"name": name}, manifest.seed if seed is None else seed)


def _is_placement(reference: str) -> bool:
    """Whether `module:Class` is a class with a method `place`.

    A manifest is data, and must not run whatever code it names. So a module is read here, and not imported.
    """
    module, _, name = reference.partition(":")
    if module in sys.modules:
        found = vars(sys.modules[module]).get(name)
        return isinstance(found, type) and hasattr(found, "place")
    folders, source = sys.path, ""
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return False
        folders, source = list(spec.submodule_search_locations or ()), spec.origin or ""
    if not source.endswith(".py"):
        return False
    classes = (node for node in ast.parse(Path(source).read_bytes()).body if isinstance(node, ast.ClassDef))
    methods = (node for own in classes if own.name == name for node in own.body)
    return any(isinstance(node, ast.FunctionDef) and node.name == "place" for node in methods)
