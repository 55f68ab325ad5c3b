"""Where a store keeps what."""

import os
import re
from collections.abc import Sequence
from hashlib import sha256

from minimr.errors import InvalidJob, JobFailed, brief
from minimr.store.durable import make_folder, sync_folder, write_whole
from minimr.store.manifest import Manifest, damaged, decode_nodes, encode_nodes
from minimr.store.replicas import Copies

DEFAULT_FOLDER = ".minimr-store"
SLUG = re.compile(r"[A-Za-z0-9_]{1,40}-[0-9a-f]{16}")
BLOCK_FILE = re.compile(r"[0-9a-f]{16}-\d+\.block(\.draft)?")
_LONGEST_NAME = 1000


def default_folder() -> str:
    return os.environ.get("MINIMR_STORE") or DEFAULT_FOLDER


def slug_of(name: str) -> str:
    """What stands for a name on disk. It holds no dot or slash, and differs also where case is ignored."""
    if (
        not isinstance(name, str)
        or not name.isprintable()
        or len(name) > _LONGEST_NAME
        or re.search(r"[*?\[\\]", name)
        or {"", ".", ".."} & set(name.split("/"))
    ):
        raise InvalidJob(
            f"{brief(name)} cannot name a stored file. A name is like ratings or logs/2024.csv: printable, "
            "without * ? [ or \\, and with no part between slashes that is empty, '.' or '..'."
        )
    return f"{re.sub('[^A-Za-z0-9]', '_', name[:40])}-{sha256(name.encode()).hexdigest()[:16]}"


def list_folder(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def copies_of(manifest: Manifest, number: int, nodes: Sequence[str]) -> Copies:
    block = manifest.blocks[number]
    label = f"block {number} of {manifest.name!r} (bytes {block.offset} to {block.offset + block.size})"
    path = os.path.join(slug_of(manifest.name), f"{manifest.version}-{number:06}.block")
    return Copies(label, block.size, block.sha256, [nodes[node] for node in block.nodes], path)


class Layout:
    """Only the holder of the writers' lock may call the methods that change something."""

    def __init__(self, folder: str) -> None:
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self.node_list = os.path.join(self.folder, "store.json")
        self.lock = os.path.join(self.folder, "store.lock")
        self.files = os.path.join(self.folder, "files")
        self.pending = os.path.join(self.folder, "pending")

    def manifest(self, slug: str) -> str:
        return os.path.join(self.files, f"{slug}.json")

    def slugs(self) -> list[str]:
        stems = (entry.removesuffix(".json") for entry in list_folder(self.files) if entry.endswith(".json"))
        return list(filter(SLUG.fullmatch, stems))

    def nodes(self) -> list[str]:
        """Each node's absolute folder."""
        return [os.path.join(self.folder, node) for node in self._listed_nodes()]

    def is_away(self, node: str) -> bool:
        """Whether the node is on another disk, and that is not mounted or was replaced."""
        return not os.path.isdir(node) and (not node.startswith(self.folder + os.sep) or os.path.islink(node))

    def add_nodes(self, folders: Sequence[str]) -> None:
        """Each becomes a node, in a folder of its own so that nothing else there is ever touched."""
        listed = self._listed_nodes()
        taken = [os.path.realpath(os.path.dirname(node)) for node in self.nodes()]
        for folder in folders:
            if os.path.realpath(folder) in taken:
                raise InvalidJob(f"{folder} holds a node of this store already.")
            taken.append(os.path.realpath(folder))
        added = [os.path.join(folder, f"minimr-node-{os.urandom(4).hex()}") for folder in folders]
        for node in added:
            make_folder(node)
        self._list_nodes(listed + added)

    def writable_nodes(self, count: int) -> list[str]:
        """The first `count` nodes. Those that the store lacks are made in its own folder."""
        listed = self._listed_nodes()
        if len(listed) < count:
            self._list_nodes(listed + [f"nodes/{number}" for number in range(len(listed), count)])
        nodes = self.nodes()[:count]
        for number, node in enumerate(nodes):
            # What is written under an empty mount point vanishes when the disk comes back.
            if self.is_away(node):
                raise JobFailed(
                    f"Node {number}'s folder {node} is missing. Mount its disk; or, if that was replaced, "
                    "create the folder and run `minimr store check --repair`."
                )
            make_folder(node)
        if len(set(map(os.path.realpath, nodes))) < count:
            raise damaged(self.node_list, "two nodes are the same folder")
        return nodes

    def _listed_nodes(self) -> list[str]:
        # Looked at first: the list is written before any manifest, so this order is safe from a first `put`.
        has_files = not os.path.exists(self.node_list) and bool(self.slugs())
        try:
            with open(self.node_list, "rb") as file:
                return decode_nodes(file.read(), self.node_list)
        except FileNotFoundError:
            if has_files:
                raise JobFailed(f"The store's list of nodes, {self.node_list}, is missing.") from None
            return []

    def _list_nodes(self, nodes: list[str]) -> None:
        write_whole(self.node_list, [encode_nodes(nodes)], f"{self.node_list}.draft")
        sync_folder(self.folder)
