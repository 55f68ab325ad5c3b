"""Folders on a disk and at URLs behind one interface, so that globs match alike in both.

A folder is listed whole or not at all: whatever goes wrong is raised, where `glob` and fsspec would leave it out.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

from minimr.errors import InvalidJob
from minimr.io.fs.remote import REQUESTS_AT_ONCE, AccessDenied, Url, concurrently


class Folder:
    """Lists itself when it is first asked what it holds."""

    def __init__(self, path: str, name: str = "", parent: "Folder | None" = None) -> None:
        self.path = path  # With no slash at its end, so "" is the root of a disk.
        self.name = name
        self.parent = parent  # The folder in whose listing it was found.
        self._files: dict[str, Any] = {}
        self._folders: dict[str, Folder] = {}
        self._is_listed = False

    @property
    def files(self) -> dict[str, Any]:
        """By name: on a disk the path, and else the `Url` with fsspec's facts about it."""
        self.load()
        return self._files

    @property
    def folders(self) -> "dict[str, Folder]":
        self.load()
        return self._folders

    def load(self) -> None:
        if not self._is_listed:
            self._list()
            self._is_listed = True

    def _list(self) -> None:
        raise NotImplementedError

    def above(self) -> "Folder | None":
        raise NotImplementedError

    def may_list(self) -> bool:
        """For a folder that the job does not read, and so needs no right to."""
        raise NotImplementedError

    def prefetch(self, subfolders: Iterable["Folder"], deep: bool) -> None:
        """Says that these will be listed, with `deep` to any depth, which may then take fewer round trips."""


class LocalFolder(Folder):
    def _list(self) -> None:
        try:
            with os.scandir(self.path or "/") as entries:
                for entry in entries:
                    if (is_folder := _is_folder(entry)) is False:
                        self._files[entry.name] = entry.path
                    elif not (is_folder and entry.is_symlink() and self._lies_in(entry.path)):
                        self._folders[entry.name] = LocalFolder(entry.path, entry.name, self)
        except OSError as error:
            raise InvalidJob(f"Cannot list the folder {error.filename}: {error.strerror}.") from None

    def _lies_in(self, link: str) -> bool:
        """Whether following the link would go round in a circle."""
        return os.path.samefile(self.path or "/", link) or (
            isinstance(self.parent, LocalFolder) and self.parent._lies_in(link)
        )

    def above(self) -> Folder | None:
        return LocalFolder(self.path.rpartition("/")[0])

    def may_list(self) -> bool:
        return os.access(self.path or "/", os.R_OK)


def _is_folder(entry: os.DirEntry[str]) -> bool | None:
    """None for a link to a place that may not be looked at. A glob that goes in there must fail."""
    try:
        return entry.is_dir()
    except PermissionError:
        return None
    except OSError:  # A circle of links. Like any broken link, it is refused if it is to be read.
        return False


class RemoteFolder(Folder):
    path: Url

    def _list(self) -> None:
        self._add(self.path.children(required=self.parent is not None))

    def _list_deep(self) -> None:
        self._folders = {}
        self._add(self.path.below())
        self._is_listed = True

    def _add(self, found: dict[str, dict[str, Any]]) -> None:
        """Takes facts by relative path. A folder on the way to a file is known to hold only what is found here."""
        # In reverse order, a folder's contents come before an object of the same name.
        for path, info in sorted(found.items(), reverse=True):
            *between, name = path.removesuffix("/").split("/")
            folder = self
            for step in between:
                if step not in folder._folders:
                    folder._subfolder(step, {})._is_listed = True
                folder = folder._folders[step]  # type: ignore[assignment]
            if path.endswith("/"):
                folder._subfolder(name, info)
            # Some tools mark a folder with an empty object of its name.
            elif info.get("size") or name not in folder._folders:
                folder._files[name] = folder._url_of(name, info), info

    def _url_of(self, name: str, info: dict[str, Any]) -> Url:
        return Url(info.get("address") or f"{self.path.address}/{name}", self.path.options)

    def _subfolder(self, name: str, info: dict[str, Any]) -> Folder:
        url = self._url_of(name, info)
        self._folders[name] = RemoteFolder(url if not name else without_slash(url), name, self)
        return self._folders[name]

    def above(self) -> Folder | None:
        # A web server's other pages need not be folders at all.
        return None if self.path.is_web or self.path.count("/") < 3 else RemoteFolder(self.path.parent)

    def may_list(self) -> bool:
        try:
            self.load()
        except AccessDenied:
            return False
        return True

    def prefetch(self, subfolders: Iterable[Folder], deep: bool) -> None:
        pending = [own for own in subfolders if isinstance(own, RemoteFolder) and not own._is_listed]
        if not (deep and self.path.is_object_store):
            concurrently(Folder.load, pending)
        elif len(pending) > max(REQUESTS_AT_ONCE, len(self._folders) // 2):
            self._list_deep()  # One paged listing takes far fewer requests than one for each.
        else:
            concurrently(RemoteFolder._list_deep, pending)


def without_slash(url: Url) -> Url:
    """A folder's URL, in the form that `Folder.path` has."""
    address, mark, query = url.address.partition("?") if url.is_web else (url.address, "", "")
    return Url(address.rstrip("/") + mark + query, url.options)


_HIDDEN = re.compile(
    r"""\..* | __MACOSX
    | _SUCCESS | _temporary | _(common_)?metadata | .*_\$folder\$ | .*\._COPYING_    # Hadoop and Spark
    | _(started|committed)_(vacuum)?\d+ | _impala_insert_staging
    | _delta_log | _spark_metadata
    | _manifest\.json | _run\.json | _report\.html | _bad_records\.jsonl | (_.+\.\w+)?_staging | _minimr.*
    """,
    re.VERBOSE | re.DOTALL,
)


def is_hidden(name: str) -> bool:
    """Whether it starts with a dot, or is one that engines give to their own files."""
    return _HIDDEN.fullmatch(name) is not None
