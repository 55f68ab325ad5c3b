"""The store's two kinds of document: its list of nodes, and a manifest for each file."""

import json
from hashlib import sha256
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from minimr.errors import JobFailed

FORMAT = 1
DEFAULT_PARTS = 5

Count = Annotated[int, Meta(ge=0)]
T = TypeVar("T")


class NodeList(Struct, omit_defaults=True):
    """A node's number is its position here. It never changes, so a removed node stays listed."""

    nodes: list[str]  # A relative folder lies in the store's own.
    removed: list[Count] = []


class Block(Struct, omit_defaults=True):
    offset: Count
    size: Count
    first_line: Count
    sha256: str
    nodes: Annotated[list[Count], Meta(min_length=1)]  # The first is the one that placement chose.
    histogram: list[int]  # Of the sample.
    counts: list[int] | None = None  # The same of all its records, where that cost nothing to count.


class Sampling(Struct):
    key: str
    fraction: float
    groups: list[str]  # A label for each count of a histogram.
    unreadable: Count  # Records that were left out.
    parts: Count = DEFAULT_PARTS


class Manifest(Struct):
    """All that is known of one stored file. A block exists only where its manifest says so."""

    name: str
    # New with each `put`, so that its blocks never overwrite those of the file that it replaces.
    version: Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
    size: Count
    block_size: Count
    node_count: Count  # Its blocks lie on nodes with lower numbers than this.
    replicas: Count
    placement: str
    seed: int
    source: dict[str, Any]  # How to parse the blocks, as `description_of` gives it.
    sampling: Sampling | None
    blocks: list[Block]
    capacities: list[Count] | None = None  # By node number, if the nodes are to hold unequal shares.
    # None if the placement cannot be made again: it was given as an object, or with options that are not JSON.
    placement_options: dict[str, Any] | None = {}

    @property
    def histograms(self) -> list[list[int]]:
        return [block.histogram for block in self.blocks]

    @property
    def contents(self) -> list[list[int]]:
        """What a placement is told of each block. Without a key, all that is known of it is its size."""
        return self.histograms if self.sampling else [[block.size] for block in self.blocks]

    @property
    def homes(self) -> list[int]:
        """The node that placement chose for each block."""
        return [block.nodes[0] for block in self.blocks]


def encode_nodes(nodes: NodeList) -> bytes:
    return json.dumps({"format": FORMAT} | msgspec.to_builtins(nodes), indent=1).encode() + b"\n"


def decode_nodes(data: bytes, path: str) -> NodeList:
    return _convert(_parse(data, path), NodeList, path)


def encode_manifest(manifest: Manifest) -> bytes:
    document = {"format": FORMAT} | json.loads(json.dumps(msgspec.to_builtins(manifest)))
    return json.dumps(document | {"sha256": _checksum(document)}).encode() + b"\n"


def decode_manifest(data: bytes, path: str) -> Manifest:
    document = _parse(data, path)
    if document.pop("sha256", None) != _checksum(document):
        raise damaged(path, "its checksum does not match")
    return _convert(document, Manifest, path)


def damaged(path: str, cause: object) -> JobFailed:
    return JobFailed(f"The store's file {path} is damaged: {cause}.")


def _checksum(document: dict[str, Any]) -> str:
    return sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _parse(data: bytes, path: str) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise damaged(path, "it is not JSON") from None
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise damaged(path, "it has no format number")
    if document["format"] > FORMAT:
        raise JobFailed(
            f"{path} has store format {document['format']}, and this minimr reads up to {FORMAT}. "
            "Use a newer minimr."
        )
    return document


def _convert(document: dict[str, Any], kind: type[T], path: str) -> T:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise damaged(path, error) from None
