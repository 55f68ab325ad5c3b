"""All that the engine raises, and helpers for wording it."""

import os
import sys
from collections.abc import Iterable

from minimr.util.terminal import inert

PACKAGE_FOLDER = os.path.dirname(__file__)


class MinimrError(Exception):
    """The base of every error that minimr raises."""

    traceback = ""  # Of the user's code, if that is what failed.

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows: the user's own frames, in the script and in the function that failed."""
        from traceback import extract_tb, format_list

        own = [frame for frame in extract_tb(self.__traceback__) if not is_engine_file(frame.filename)]
        del own[:1]  # The notebook's own, which runs the cell.
        title = "Traceback (most recent call last):\n"
        frames = "".join([title, *format_list(own), self.traceback.removeprefix(title)])
        return inert(f"{frames}\n{type(self).__name__}: {self}").split("\n")


class InvalidJob(MinimrError):
    """The job file or the call is wrong. The command line exits with 2."""


class JobFailed(MinimrError):
    """The job began and could not finish. The command line exits with 1."""


def is_engine_file(path: str) -> bool:
    return path.startswith(PACKAGE_FOLDER + os.sep)


def require_posix() -> None:
    if sys.platform == "win32":
        raise MinimrError("minimr needs Linux or macOS. On Windows, run it inside WSL.")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about the unknown `name`."""
    from difflib import get_close_matches

    choices = list(known)
    nearest = get_close_matches(name.lower(), choices, n=1)
    if nearest:
        return f" Did you mean {nearest[0]!r}?"
    return f" Known: {', '.join(choices[:40])}." if choices else ""


def brief(value: object, most: int = 200) -> str:
    """A `repr` that fits in a message."""
    try:
        text = repr(value[: most + 1] if isinstance(value, (str, bytes)) else value)
    except Exception:
        text = f"<{type(value).__name__}>"
    return text if len(text) <= most else text[: most - 1] + "…"
