"""The store's two kinds of document: its list of nodes, and a manifest for each file."""

import json
from hashlib import sha256
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from minimr.errors import JobFailed

FORMAT = 1

Count = Annotated[int, Meta(ge=0)]
T = TypeVar("T")


class NodeList(Struct):
    nodes: list[str]  # A relative folder lies in the store's own.


class Block(Struct):
    offset: Count
    size: Count
    first_line: Count
    sha256: str
    nodes: Annotated[list[Count], Meta(min_length=1)]  # The first is the one that placement chose.
    histogram: list[int]


class Sampling(Struct):
    key: str
    fraction: float
    groups: list[str]  # A label for each count of a histogram.
    unreadable: Count  # Records that were left out.


class Manifest(Struct):
    name: str
    # New with each `put`, so that its blocks never overwrite those of the file that it replaces.
    version: Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
    size: Count
    block_size: Count
    node_count: Count
    replicas: Count
    placement: str
    seed: int
    source: dict[str, Any]  # How to parse the blocks, as `formats.blocks.describe` gives it.
    sampling: Sampling | None
    blocks: list[Block]


def encode_nodes(nodes: list[str]) -> bytes:
    return json.dumps({"format": FORMAT, "nodes": nodes}, indent=1).encode() + b"\n"


def decode_nodes(data: bytes, path: str) -> list[str]:
    return _convert(_parse(data, path), NodeList, path).nodes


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
