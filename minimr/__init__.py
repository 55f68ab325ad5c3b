"""A MapReduce engine for ordinary Python functions.

>>> import minimr
>>> dict(minimr.records("abca").group_by(str).count().order_by(0))
{'a': 2, 'b': 1, 'c': 1}
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minimr.errors import InvalidJob, JobFailed, MinimrError, require_posix
from minimr.version import VERSION as __version__

if TYPE_CHECKING:
    from minimr.api.dataset import Dataset
    from minimr.api.engine import Engine, run
    from minimr.api.job import Job
    from minimr.api.reducers import quantile, top
    from minimr.api.result import Result
    from minimr.api.sources import read, records
    from minimr.api.store import Store
    from minimr.api.writes import write
    from minimr.plugins import partitioner, placement
    from minimr.shuffle.aggregate import Aggregate
    from minimr.task.user_context import current_file, increment, per_worker, worker_index

__all__ = [
    "Aggregate",
    "Dataset",
    "Engine",
    "InvalidJob",
    "Job",
    "JobFailed",
    "MinimrError",
    "Result",
    "Store",
    "__version__",
    "current_file",
    "increment",
    "partitioner",
    "per_worker",
    "placement",
    "quantile",
    "read",
    "records",
    "run",
    "top",
    "worker_index",
    "write",
]

# Loaded on first use, because every worker imports this package and needs little of it.
_HOMES = {
    "Aggregate": "shuffle.aggregate",
    "Dataset": "api.dataset",
    "Engine": "api.engine",
    "Job": "api.job",
    "Result": "api.result",
    "Store": "api.store",
    "current_file": "task.user_context",
    "increment": "task.user_context",
    "partitioner": "plugins",
    "per_worker": "task.user_context",
    "placement": "plugins",
    "quantile": "api.reducers",
    "read": "api.sources",
    "records": "api.sources",
    "run": "api.engine",
    "top": "api.reducers",
    "worker_index": "task.user_context",
    "write": "api.writes",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'minimr' has no attribute {name!r}")
    require_posix()
    globals()[name] = getattr(import_module(f"minimr.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
