"""The modules beside a job file, kept apart from those of the process that loads it."""

import importlib
import os
import re
import site
import sys
import threading
from functools import cache
from types import ModuleType

_lock = threading.RLock()
_STANDARD_LIBRARY = (os.path.dirname(os.__file__), os.path.join(os.path.dirname(os.__file__), "lib-dynload"))
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (*_STANDARD_LIBRARY, *site.getsitepackages(), site.getusersitepackages())
)
# Tools such as uv and Nix put other environments' site directories on the import path.
_SITE_DIRECTORY = re.compile(r"/python\d[\d.]*t?/(site|dist)-packages/")


def is_local(module: ModuleType) -> bool:
    """Whether this is the user's own code, rather than Python's, minimr's or an installed package's."""
    path = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    # Some libraries make modules with a file name that is only for show, as `torch.ops` has "_ops.py".
    is_real = isinstance(path, str) and (os.path.isabs(path) or os.path.exists(path))
    return is_real and is_local_file(module.__name__, str(path))


def local_modules() -> dict[str, ModuleType]:
    """The user's own modules that are imported, in the order in which their imports ended."""
    return {
        name: module
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType) and is_local(module) and module.__name__ == name
    }


@cache  # Each job asks again for every module that is loaded.
def is_local_file(name: str, path: str) -> bool:
    """`is_local` for the module of this name and path, which need not be imported."""
    return (
        name.partition(".")[0] not in ("__main__", "minimr", "minimr_plugins")
        and not path.startswith(_INSTALLED)
        and not _SITE_DIRECTORY.search(path)
    )


class Project:
    """While it is entered, imports find the folder's modules first. Outside, they are not in `sys.modules`."""

    entered: str | None = None  # The folder of the innermost project that is entered.

    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self._modules: dict[str, ModuleType] = {}
        self._hidden: dict[str, ModuleType] = {}
        self._depth = 0
        entries = os.listdir(folder) if folder else ()
        self._names = {name for entry in entries if (name := entry.removesuffix(".py")).isidentifier()}
        # A file such as random.py must not hide the module that the engine means.
        self._shadows_python = not self._names.isdisjoint(sys.stdlib_module_names)
        if folder:
            importlib.invalidate_caches()

    def __enter__(self) -> None:
        if self.folder is None:
            return
        _lock.acquire()
        self._depth += 1
        if self._depth == 1:
            self._hidden = self._take_out()
            # What the process itself imported from this folder is shared, or its classes would exist twice.
            own = {name: module for name, module in self._hidden.items() if self._holds(module)}
            sys.modules.update(own | self._modules)
            python = [path for path in sys.path if path in _STANDARD_LIBRARY] if self._shadows_python else []
            self._path = [*python, self.folder]
            sys.path[:0] = self._path
            self._outer, Project.entered = Project.entered, self.folder
            # Cached bytecode would hide an edit made within the same second.
            self._caching, sys.dont_write_bytecode = sys.dont_write_bytecode, True

    def __exit__(self, *_: object) -> None:
        if self.folder is None:
            return
        self._depth -= 1
        if self._depth == 0:
            sys.dont_write_bytecode = self._caching
            Project.entered = self._outer
            for path in self._path:
                if path in sys.path:
                    sys.path.remove(path)
            self._modules = self._take_out()
            sys.modules.update(self._hidden)
        _lock.release()

    def _holds(self, module: ModuleType) -> bool:
        home = os.path.join(str(self.folder), *module.__name__.split("."))
        return getattr(module, "__file__", None) in (f"{home}.py", os.path.join(home, "__init__.py"))

    def _take_out(self) -> dict[str, ModuleType]:
        """Removes the user's modules that have the names of this folder's from `sys.modules`, and gives them."""
        loaded = (name for name in self._names if name in sys.modules and is_local(sys.modules[name]))
        tops = tuple(f"{name}." for name in loaded)
        names = [name for name in list(sys.modules) if f"{name}.".startswith(tops)] if tops else []
        return {name: sys.modules.pop(name) for name in names}
