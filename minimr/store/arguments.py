"""What a caller may ask of the store, checked before any work."""

import ast
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from inspect import signature
from pathlib import Path
from typing import Annotated, Any, TypedDict

from msgspec import Meta

from minimr.config.checking import checked
from minimr.config.document import Document
from minimr.config.spec import Parsing, with_fields
from minimr.config.typed import Option, ParsingKeys
from minimr.config.values import ColumnsOrFunction, Size
from minimr.data.columns import find_column
from minimr.errors import InvalidJob, brief, suggestion
from minimr.io.read.layout import Layout
from minimr.plugins import PLACEMENTS, installed, placement
from minimr.store.manifest import Manifest
from minimr.store.placement import BUNDLED, ChosenPlacement
from minimr.store.sampling import Bins, KeyChoice

_MOST_NODES = 1024
Nodes = Annotated[int, Meta(ge=1, le=_MOST_NODES)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Groups = Annotated[int, Meta(ge=1, le=10_000)]
Parts = Annotated[int, Meta(ge=1, le=65_536)]
Sampled = Annotated[float, Meta(gt=0, le=1)]


class Capacities:
    def __init__(self, value: Any) -> None:
        items = value.split(",") if isinstance(value, str) else value
        texts = [str(item).strip() for item in items] if hasattr(items, "__iter__") else []
        if not all(re.fullmatch("[0-9]{1,15}", text) for text in texts) or not any(map(int, texts)):
            raise ValueError(f"expected a whole number for each node, such as 3,3,3,1, not {brief(value)}")
        if len(texts) > _MOST_NODES:
            raise ValueError(f"a store has at most {_MOST_NODES:,} nodes")
        self.weights = list(map(int, texts))


class BlockKeys(TypedDict, total=False):
    overwrite: Annotated[bool, Option(bool, False, help="replace a stored file of this name")]
    nodes: Annotated[
        int | None, Option(Nodes, None, "N", "default: all that the store has, or 4 in a new one")
    ]
    capacities: Annotated[
        Sequence[int] | None,
        Option(Capacities, None, "3,3,3,1", "each node's blocks, or its share of them (default: equal)"),
    ]
    block_size: Annotated[int | str, Option(Size, Size("16MiB"), "SIZE", "default: 16MiB")]
    replicas: Annotated[int, Option(Nodes, 1, "N", "copies of each block, on different nodes (default: 1)")]


class PlacementKeys(TypedDict, total=False):
    placement: Annotated[Any, Option(Any, None, "P", "histogram, random, an installed name or module:Class")]
    seed: Annotated[int, Option(Seed, 0, "N", "for every random choice (default: 0)")]


class HistogramKeys(TypedDict, total=False):
    key: Annotated[
        Any, Option(Any, None, "COLUMN|module:function", "what to count; with it, placement is histogram")
    ]
    groups: Annotated[int | None, Option(Groups, None, "N", "key ranges of about equal weight (default: 16)")]
    bins: Annotated[
        Sequence[Any] | None,
        Option(Bins, None, "1,2,3,4", "edges, each of which starts a group; below zero: --bins=-1,0"),
    ]
    sample: Annotated[
        float | None, Option(Sampled, None, "FRACTION", "share of the records to count (default: 0.15)")
    ]
    parts: Annotated[
        int | None, Option(Parts, None, "N", "parts of each 64 KiB that are sampled equally (default: 5)")
    ]
    workers: Annotated[int | None, Option(int, None, "N", "processes that sample (default: usable cores)")]


class PutKeys(BlockKeys, PlacementKeys, HistogramKeys, ParsingKeys, total=False):
    pass


@with_fields(PutKeys)
class PutOptions(Parsing):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.groups and self.bins:
            raise ValueError("Give `groups` or `bins`, not both")
        if self.capacities:
            if self.nodes not in (None, count := len(self.capacities.weights)):
                raise ValueError(f"`capacities` is for {count} nodes, and `nodes` is {self.nodes}")
            self.nodes: int | None = count


def put_options(keys: Mapping[str, Any]) -> PutOptions:
    known = PutOptions.__struct_fields__
    if unknown := [key for key in keys if key not in known]:
        raise InvalidJob(f"`put` has no option {unknown[0]!r}.{suggestion(unknown[0], known)}")
    return checked(keys, PutOptions, Document({}))


def path_of(value: Any, what: str) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise InvalidJob(f"{what} is a path, not {brief(value)}.")
    return os.path.abspath(os.path.expanduser(path))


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


def first_placement(options: PutOptions) -> ChosenPlacement:
    """The one that places a file when it is put."""
    default = "random" if options.key is None else "histogram"
    chosen = placement_of(default if options.placement is None else options.placement, options.seed)
    samples = options.groups or options.bins or options.sample or options.parts
    if options.key is None and (samples or chosen.name == "histogram"):
        raise InvalidJob("Histograms need a `key`: the column or function whose values are counted.")
    return chosen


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
