"""minimr with workers that do not watch what tasks use, to measure what that costs. Its kept work is not safe."""

from everyday.on_minimr import main
from minimr.backends import child

PATCH = (
    "import minimr.task.usage as usage; usage._install, usage.Watch.report; usage._install = lambda: None; "
    "usage.Watch.report = lambda watch: usage.Usage(watch._log, [], dict(), []); "
)


def main_with(patch: str) -> None:
    """Each worker runs the patch as it starts."""
    start, freeze, rest = child._BOOT.partition("gc.freeze()")
    if not freeze:
        raise SystemExit("Workers start in another way now, so this patch needs a new place.")
    child._BOOT = start + patch + freeze + rest
    main()


if __name__ == "__main__":
    main_with(PATCH)
