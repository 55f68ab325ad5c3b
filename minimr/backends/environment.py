"""A worker's environment variables: the script's, and those that tell numeric libraries how many threads to use."""

import os
import sys
import time
from collections.abc import Mapping

from minimr.util.machine import usable_cores

_THREAD_COUNTS = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS",
)  # fmt: skip
_LIBRARIES = ("numpy", "torch")  # Whatever else loads a BLAS or OpenMP from Python imports one of these.


class EnvironmentVariables:
    """There is a worker for each core already, so a library gets one thread unless the user says otherwise."""

    def __init__(self, preset: str | None) -> None:
        """`preset` is a value that the variables can have without the user's doing."""
        self._preset = preset
        self._threads = 1
        self._is_users_choice = False

    def begin_job(self, script: Mapping[str, str]) -> None:
        self.share_among(None)
        self._is_users_choice = any(script.get(name, self._preset) != self._preset for name in _THREAD_COUNTS)
        threads = next((script[name] for name in _THREAD_COUNTS[:3] if name in script), "1")
        wanted = dict.fromkeys(_THREAD_COUNTS[:5], threads) | dict.fromkeys(_THREAD_COUNTS[5:], "1")
        # Arrow's own allocator holds on to freed memory, which would take a worker past its budget.
        wanted |= {"ARROW_DEFAULT_MEMORY_POOL": "system", **script}
        if os.environ != wanted:
            os.environ.clear()
            os.environ.update(wanted)
            if hasattr(time, "tzset"):  # Without it, the script cannot change its time zone either.
                time.tzset()

    def share_among(self, workers: int | None) -> None:
        """Shares the cores among the `workers` that run a step on this machine. None stands for all."""
        threads = max(usable_cores() // workers, 1) if workers else 1
        if threads == self._threads or self._is_users_choice:
            return
        self._threads = threads
        # A library reads its variable only when it is loaded.
        os.environ.update(dict.fromkeys(_THREAD_COUNTS, str(threads)))
        if any(name in sys.modules for name in _LIBRARIES):
            from threadpoolctl import threadpool_limits

            threadpool_limits(threads)
