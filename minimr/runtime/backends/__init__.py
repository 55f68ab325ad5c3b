"""A back end gives the master workers, and carries messages and bytes between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from minimr.job.project import Project
from minimr.runtime.messages import Assign, Cede, FromWorker
from minimr.shuffle.blobs import Blob, Location
from minimr.shuffle.budget import Budget


class Launch(NamedTuple):
    """What a back end needs to know of one job."""

    functions: Sequence[Any]
    project: Project
    scratch: str | None
    budget: Budget
    max_bad_records: int
    inputs: Sequence[str]  # Paths that every worker must be able to read.
    outputs: Sequence[str]  # Folders that every worker must be able to write in.
    nodes: Sequence[str]  # The folders of the store nodes that the job reads.
    strict: bool  # Whether every one of those needs a worker.


class Backend(Protocol):
    name: str

    @property
    def workers(self) -> int:
        """How many there are, or soon will be."""

    def default_memory(self) -> int: ...

    def begin(self, launch: Launch) -> None:
        """Makes scratch space and ships the code. Each worker then reports `Ready`, as does any later one."""

    def nodes_of(self, worker: int) -> frozenset[str]: ...

    def send(self, worker: int, message: Assign | Cede) -> None:
        """Never fails: a dead worker is reported by `receive`."""

    def receive(self, timeout: float) -> list[tuple[int, FromWorker]]: ...

    def kill(self, worker: int) -> None:
        """Stops the worker's task and replaces the worker. Nothing more is heard from the old one."""

    def fetch(self, location: Location, blobs: Sequence[Blob]) -> list[bytes]:
        """Reads from any worker's scratch file, or raises OSError."""

    def end(self) -> None:
        """Stops what still runs and clears the scratch space, even if `begin` failed."""

    def close(self) -> None: ...


def share_nodes(nodes: Sequence[str], worker: int, workers: int) -> frozenset[str]:
    """Deals nodes to workers on one machine, so that each node has a worker and each worker a node."""
    groups = min(workers, len(nodes))
    return frozenset(nodes[worker % groups :: groups]) if nodes else frozenset()
