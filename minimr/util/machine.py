"""The defaults that depend on this machine, or on the container that this process runs in.

Linux tells all this in /proc. Only elsewhere is psutil asked, since its import would slow every small job.
"""

import os
import re
import resource
import sys
import time
from collections.abc import Iterator
from math import ceil

_LEAST_MEMORY = 64_000_000


def usable_cores(root: str = "/") -> int:
    """Also no more than a container's memory can hold workers for. `root` holds proc and sys."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        share = _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(share) == 2 and min(share) > 0:
            cores = min(cores, ceil(share[0] / share[1]))
    for limit, _ in _memory_limits(root):
        cores = min(cores, limit // (2 * _LEAST_MEMORY))
    return max(cores, 1)


def default_memory(workers: int, root: str = "/") -> int:
    """Half of what is available, shared among the workers."""
    if not (available := _table(root, "proc/meminfo").get("MemAvailable:", 0) * 1024):
        import psutil

        available = psutil.virtual_memory().available
    for limit, group in _memory_limits(root):
        used = _numbers(group, "memory.current") or _numbers(group, "memory.usage_in_bytes") or [0]
        # Cached files count as used, but give way.
        details = _table(group, "memory.stat")
        cached = sum(details.get(f"total_{n}", details.get(n, 0)) for n in ("inactive_file", "active_file"))
        available = min(available, limit - max(used[0] - cached, 0))
    return max(available // 2 // max(workers, 1), _LEAST_MEMORY)


def is_in_memory(folder: str, root: str = "/") -> bool:
    device = os.stat(folder).st_dev
    numbers = f"{os.major(device)}:{os.minor(device)}"
    return any(
        line.split()[2] == numbers and line.partition(" - ")[2].startswith(("tmpfs ", "ramfs "))
        for line in _text(root, "proc/self/mountinfo").splitlines()
    )


def core_wait() -> float | None:
    """The seconds for which this thread has been ready to run, but had no core. Only Linux tells."""
    numbers = _numbers("/proc/thread-self", "schedstat")
    return numbers[1] / 1e9 if len(numbers) == 3 else None


def resident_bytes() -> int:
    """Of this process."""
    try:
        with open("/proc/self/statm", "rb", 0) as file:
            return int(file.read(200).split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except FileNotFoundError:
        import psutil

        return psutil.Process().memory_info().rss
    except OSError:
        return 0  # A user's function may hold every descriptor.


def start_time() -> float:
    """Of this process, as `time.time` gives it."""
    if sys.platform == "linux" and (status := _text("/proc/self", "stat")):
        since_boot = int(status.rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot
    import psutil

    return psutil.Process().create_time()


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _memory_limits(root: str) -> Iterator[tuple[int, str]]:
    for group in _control_groups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            yield from ((limit, group) for limit in _numbers(group, name) if limit > 0)


def _control_groups(root: str, controller: str) -> Iterator[str]:
    """The folders of this process's groups and of those above them, any of which may set a limit."""
    paths = {}  # By controller; version 2 has one path, under "".
    for line in _text(root, "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        paths.update(dict.fromkeys(controllers.split(","), path))
    for line in _text(root, "proc/self/mountinfo").splitlines():
        mount, is_group, details = line.partition(" - cgroup")
        version_2 = details.startswith("2")
        if not is_group or not (version_2 or controller in details.split()[-1].split(",")):
            continue
        shown, point = map(_unescaped, mount.split()[3:5])
        inner = os.path.relpath(paths.get("" if version_2 else controller, shown), shown)
        # A container may be shown its own group alone, under a name that is not on its path.
        names = [] if inner.split("/")[0] in (".", "..") else inner.split("/")
        yield from (os.path.join(root, point.lstrip("/"), *names[:depth]) for depth in range(len(names) + 1))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field) if "\\" in field else field


def _text(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _numbers(folder: str, *names: str) -> list[int]:
    """Leaves out `max` and -1, which mean no limit."""
    return [int(word) for name in names for word in _text(folder, name).split() if word.isdigit()]


def _table(folder: str, name: str) -> dict[str, int]:
    rows = map(str.split, _text(folder, name).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
