"""The copies of a block. No byte is handed out before its checksum has matched."""

import os
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from minimr.errors import JobFailed


class Copies(NamedTuple):
    """All that a worker needs to read one block."""

    label: str
    size: int
    sha256: str
    nodes: Sequence[str]  # Folders, in the order to try them.
    path: str  # Within each of those.

    def on(self, node: str) -> str:
        return os.path.join(node, self.path)

    def inspect(self, node: str) -> bytes | str:
        """The block's bytes on this node, or what is wrong with them."""
        try:
            with open(self.on(node), "rb") as file:
                data = file.read(self.size + 1)
        except FileNotFoundError:
            return "missing"
        except OSError as error:
            return f"unreadable ({error.strerror})"
        return data if sha256(data).hexdigest() == self.sha256 else "damaged"

    def read(self) -> tuple[bytes, int]:
        """The first good copy, and how many bad ones were passed over."""
        faults: list[str] = []
        for node in self.nodes:
            found = self.inspect(node)
            if isinstance(found, bytes):
                return found, len(faults)
            faults.append(f"{self.on(node)} is {found}")
        raise JobFailed(f"There is no good copy of {self.label}: {'; '.join(faults)}.")
