"""The files that paths, globs, folders and URLs name."""

import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import translate
from typing import Any, BinaryIO, NamedTuple

from minimr.errors import InvalidJob, JobFailed
from minimr.io.fs import web
from minimr.io.fs.listing import Folder, LocalFolder, RemoteFolder, is_hidden, without_slash
from minimr.io.fs.remote import AccessDenied, Url, concurrently, is_url, stamp_of
from minimr.io.fs.storage import SMALL_FILE, File
from minimr.io.read.folders import columns_in
from minimr.io.read.published import files_to_read
from minimr.io.read.table_logs import check_folders

# Copies a stream to a file. It is given the stream's name, a way to open it, and the stamp of its contents.
Copier = Callable[[str, Callable[[], BinaryIO], str | None], File]

_DESCRIPTORS = re.compile(r"/dev/stdin|/(dev|proc/self)/fd/\d+")


class Selection(NamedTuple):
    """The files that one path or glob names."""

    name: str  # The path or glob, as it may be shown.
    files: list[File]
    is_folder: bool = False


def in_order(selections: Iterable[Selection]) -> list[File]:
    """Each file once, sorted by its absolute path."""
    # Two signed URLs may differ only in what is not shown.
    found = {getattr(file.source, "address", file.path): file for own in selections for file in own.files}
    return [found[path] for path in sorted(found)]


def find_files(
    pattern: str, folder: str, copy: Copier, options: Mapping[str, Any] | None, as_records: bool
) -> Selection:
    """A local pattern is relative to `folder`. `as_records` is false if the files are to be taken whole."""
    if pattern == "-":
        return Selection(pattern, [copy("standard input", lambda: open(0, "rb", closefd=False), None)])
    where = ""
    if is_url(pattern) and not pattern.startswith("file://"):
        pattern = Url(pattern, options)
        start = _remote_start(pattern, copy)
    else:
        pattern = pattern.removeprefix("file://")
        start = _local_start(os.path.expanduser(pattern), folder, copy)
        where = "" if os.path.isabs(pattern) else f" in {folder}"
    if isinstance(start, File):
        return Selection(str(pattern), [start])
    root, parts = start
    search = _Search()
    search.match(root, parts)
    if as_records:
        check_folders(root, search.holders())
    files = files_to_read(root.path or "/", search.files(root, copy), search.whole)
    if not files and not parts and (root.files or root.folders or not isinstance(pattern, Url)):
        raise InvalidJob(f"The folder {str(pattern)!r} has no files to read.")
    if not files:
        raise InvalidJob(f"No file matches {str(pattern)!r}{where}.")
    return Selection(str(pattern), files, not parts)


# The file that a pattern names, or else the folder that its fixed part names, and the parts of a glob in there.
_Start = File | tuple[Folder, list[str]]


def _local_start(pattern: str, folder: str, copy: Copier) -> _Start:
    path = os.path.abspath(os.path.join(folder, pattern))
    if mode := _mode_of(path, follow=False):
        mode = _mode_of(path)
        if stat.S_ISFIFO(mode) or _DESCRIPTORS.fullmatch(path):  # A worker has other descriptors.
            return copy(path, lambda: open(path, "rb"), None)
        return (LocalFolder(path.rstrip("/")), []) if stat.S_ISDIR(mode) else _local_file(path)
    # A folder that exists is taken as written, also with brackets in its name.
    root, parts = os.path.abspath("/" if os.path.isabs(pattern) else folder), pattern.split("/")
    while len(parts) > 1 and stat.S_ISDIR(_mode_of(inner := os.path.join(root, parts[0]))):
        root, parts = os.path.abspath(inner), parts[1:]
    return LocalFolder(root.rstrip("/")), _normalised(parts)


def _mode_of(path: str, follow: bool = True) -> int:
    """0 if nothing is there. Unlike `os.path.exists`, it does not say so of what it may not look at."""
    try:
        return os.stat(path, follow_symlinks=follow).st_mode
    except PermissionError as error:
        raise InvalidJob(f"Cannot list the folder {os.path.dirname(path)}: {error.strerror}.") from None
    except (OSError, ValueError):
        return 0


def _local_file(path: str) -> File:
    if not stat.S_ISREG(_mode_of(path)):
        raise InvalidJob(f"{path} is not a regular file. A device or a broken link cannot be an input.")
    return File.local(path)


def _remote_start(url: Url, copy: Copier) -> _Start:
    names = url.address.split("/")

    def up_to(count: int) -> Url:
        return without_slash(Url("/".join(names[:count]), url.options))

    # On the web, a question mark starts the query, and nothing in an address with one is a wildcard.
    wildcards = "*?[" if not url.is_web else "" if "?" in url.address else "*"
    wild = [number for number, name in enumerate(names) if number > 2 and set(name) & set(wildcards)]
    # A star is always taken for a wildcard. Some rights allow a listing, but no question about an absent name.
    if not any("*" in names[number] for number in wild) and (info := url.info()):
        folder = RemoteFolder(without_slash(url))
        if info["type"] == "directory" or (not url.is_web and _stands_for(folder, url, info)):
            return folder, []
        return _remote_file(url, info, copy)
    for number in wild:
        # A folder that exists is taken as written here too.
        if "*" in names[number] or number == len(names) - 1 or not up_to(number + 1).children():
            from urllib.parse import unquote

            parts = [unquote(name).replace("[", "[[]") if url.is_web else name for name in names[number:]]
            return RemoteFolder(up_to(number)), _normalised(parts)
    raise InvalidJob(f"No file matches {str(url)!r}.")


def _stands_for(folder: Folder, url: Url, info: Mapping[str, Any]) -> bool:
    """Whether the folder is meant, where an object has the same name. Some tools mark folders with empty ones."""
    with suppress(AccessDenied):  # The right to read an object is enough to read it.
        return url.endswith("/") or (not info["size"] and bool(folder.files or folder.folders))
    return False


def _remote_file(url: Url, info: dict[str, Any], copy: Copier) -> File:
    if info.get("size") is None:
        # Some servers unpack a .gz file on its way, unless they are told that gzip is welcome.
        if url.is_web and web.is_gzip(url):
            url = Url(url.address, web.with_header(url.options, "Accept-Encoding", "gzip"))
    elif not url.is_web or info["size"] <= SMALL_FILE or url.call("read", _serves_ranges):
        return File.remote(url, info)
    return copy(url, lambda: url.call("read", lambda fs, path: fs.open(path, block_size=0)), stamp_of(info))


def _serves_ranges(fs: Any, path: str) -> bool:
    try:
        with fs.open(path, "rb", cache_type="none") as file:
            file.seek(1)
            return len(file.read(1)) == 1
    except ValueError:  # This is how fsspec says that the server has sent the whole file.
        return False


def _facts_about(link: Url) -> dict[str, Any]:
    if (info := link.info()) is None or info["type"] == "directory":
        raise JobFailed(f"Cannot read {link}: its folder's page links to it, but it is not a file there.")
    return info


def _normalised(parts: Sequence[str]) -> list[str]:
    """A last part of "" says that only folders match."""
    plain = posixpath.normpath("/".join(parts)).split("/")
    return plain if parts[-1] or plain[-1] == "**" else [*plain, ""]


class _Search:
    """Collects the files that a glob matches. A folder that it matches stands for all files below."""

    def __init__(self) -> None:
        self._found: dict[Folder, set[str]] = {}  # The names of the files.
        # By the path of each folder that is read whole, all names in it.
        self.whole: dict[str, list[str]] = {}

    def match(self, folder: Folder, parts: Sequence[str]) -> None:
        part, rest = (parts[0], parts[1:]) if parts else ("", ())
        if not part:
            self._take_all(folder)
        elif part == "**" and rest:  # Any number of folders, also none.
            folder.prefetch([folder], deep=True)
            self.match(folder, rest)
            self._descend(folder, "*", parts, deep=True)
        else:
            if not rest:
                self._take(folder, _matching(folder.files, part))
            self._descend(folder, part, rest, deep=not any(rest))

    def _take_all(self, folder: Folder) -> None:
        folder.prefetch([folder], deep=True)
        self.whole[str(folder.path)] = [*folder.files, *folder.folders]
        self.match(folder, ["*"])

    def _take(self, folder: Folder, names: Sequence[str]) -> None:
        if names:
            self._found.setdefault(folder, set()).update(names)

    def _descend(self, folder: Folder, part: str, rest: Sequence[str], deep: bool) -> None:
        names = _matching(folder.folders, part)
        folder.prefetch([folder.folders[name] for name in names], deep)
        for name in names:
            if name in folder.folders:  # A new listing may have come meanwhile, which has no empty folders.
                self.match(folder.folders[name], rest)

    def holders(self) -> Iterator[Folder]:
        """The folders that hold the files, and those above them. A hidden one was asked for, and ends the way up."""
        seen = set()
        for start in self._found:
            folder: Folder | None = start
            while folder and folder not in seen:
                seen.add(folder)
                yield folder
                folder = None if is_hidden(folder.name) else folder.parent

    def files(self, root: Folder, copy: Copier) -> list[File]:
        """With the columns that folders such as `year=2024` give them, counting only those below `root`."""
        places = [(folder, name) for folder, names in self._found.items() for name in sorted(names)]
        entries = [folder.files[name] for folder, name in places]
        if not isinstance(root.path, Url):
            files = list(map(_local_file, entries))
        else:
            urls = [url for url, _ in entries]
            # A page of links tells nothing about them.
            facts = concurrently(_facts_about, urls) if root.path.is_web else [info for _, info in entries]
            files = [_remote_file(url, info, copy) for url, info in zip(urls, facts)]
        columns = {folder: columns_in(_path_from_root(folder)) for folder in self._found}
        return [file._replace(folders=columns[folder]) for file, (folder, _) in zip(files, places)]


def _path_from_root(folder: Folder) -> str:
    return f"{_path_from_root(folder.parent)}{folder.name}/" if folder.parent else ""


def _matching(names: Iterable[str], part: str) -> list[str]:
    """A hidden name is matched only by a part that spells out its first character."""
    matches = re.compile(translate(part)).match
    return [name for name in names if matches(name) and (name[:1] == part[0] or not is_hidden(name))]
