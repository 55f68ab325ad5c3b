"""The files that paths, globs and folders name."""

import os
import re
from collections.abc import Iterator, Sequence

from minimr.errors import InvalidJob
from minimr.formats.run_records import RunRecords, check_parts

_HIDDEN = ("_", ".")


def find_files(patterns: Sequence[str], folder: str) -> list[str]:
    """The absolute, sorted paths that these paths, globs and folders name, relative to `folder`."""
    records = RunRecords()
    found: set[str] = set()
    for pattern in patterns:
        literal = os.path.abspath(os.path.join(folder, os.path.expanduser(pattern)))
        if os.path.lexists(literal) and not os.path.isdir(literal):
            files = [literal]
        else:
            matches = [literal] if os.path.isdir(literal) else _matches(os.path.expanduser(pattern), folder)
            files = [
                path for match in matches for path in _files_in(match, ()) if not records.is_companion(path)
            ]
        if not files and os.path.isdir(literal):
            raise InvalidJob(f"The folder {pattern!r} has no files to read.")
        if not files:
            raise InvalidJob(
                f"No file matches {pattern!r}" + ("." if os.path.isabs(pattern) else f" in {folder}.")
            )
        found.update(files)
    for path in found:
        if not os.path.isfile(path):
            raise InvalidJob(f"{path} is not a regular file. A pipe or a broken link cannot be an input.")
    return sorted(found)


def _matches(pattern: str, folder: str) -> Iterator[str]:
    import glob
    from fnmatch import fnmatchcase

    # A folder that exists is taken as written, also with brackets in its name.
    parts = pattern.split(os.sep)
    root = os.sep if os.path.isabs(pattern) else folder
    while len(parts) > 1 and os.path.isdir(os.path.join(root, parts[0])):
        root = os.path.join(root, parts.pop(0))
    asked_for = [part for part in parts if part.startswith(_HIDDEN)]
    # A folder that `**` matches is walked anyway.
    rest = re.sub(r"(^|/)\*\*/?$", r"\1*", os.sep.join(parts))
    for match in glob.glob(rest, root_dir=root, recursive=True):
        hidden = [name for name in match.split(os.sep) if name.startswith(_HIDDEN)]
        if all(any(fnmatchcase(name, part) for part in asked_for) for name in hidden):
            yield os.path.abspath(os.path.join(root, match))


def _files_in(path: str, above: tuple[str, ...]) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in above:  # A link may lead back up.
        try:
            names = os.listdir(path)
        except OSError as error:
            raise InvalidJob(f"Cannot list the folder {path}: {error.strerror}.") from None
        check_parts(path, names)
        for name in names:
            if not name.startswith(_HIDDEN):
                yield from _files_in(os.path.join(path, name), (*above, real))
