"""The defaults that depend on this machine."""

import os


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_memory(workers: int) -> int:
    import psutil

    return max(int(psutil.virtual_memory().available / 2 / max(workers, 1)), 64_000_000)
