"""A job's functions with all that the script had set around them, so that they behave alike in a worker."""

import decimal
import locale
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.machinery import ModuleSpec
from itertools import count
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from minimr.config.project import local_modules
from minimr.data import shipping
from minimr.errors import InvalidJob
from minimr.scheduler.relay import LogSettings, Relay, WarningFilter, warning_filters
from minimr.task.randomness import set_state, state_of, streams

if TYPE_CHECKING:
    from minimr.backends.shipping.module_state import WorkerModules
    from minimr.backends.shipping.pickling import Inspector

_LOCALE_CATEGORIES = locale.LC_CTYPE, locale.LC_COLLATE, locale.LC_TIME, locale.LC_MONETARY, locale.LC_NUMERIC
_jobs = count()


class StateRequest(NamedTuple):
    """The subject of a worker's `Question`: the call of a method of the master's `ScriptModules`."""

    job: int
    method: str
    arguments: tuple[Any, ...]


class ScriptState(NamedTuple):
    job: int  # Counts this process's jobs, so that two of them draw different random numbers.
    functions: bytes
    names: set[str]  # The globals and attributes that the functions mention.
    modules: set[str]  # The user's own that the script has imported.
    has_unsent: bool  # Whether a worker has to fill one of the functions' caches itself.
    generators: dict[str, bytes]  # The states of the global random number generators, by module.
    decimal_context: decimal.Context
    locales: list[str]
    recursion_limit: int
    int_digits: int | None
    argv: list[str]
    logs: LogSettings | None
    warnings: list[WarningFilter]

    @classmethod
    def capture(cls, functions: Sequence[Any], inspector: "Inspector") -> "ScriptState":
        shipped = shipping.ship((list(functions), inspector.generators), visit=inspector.visit)
        states = {
            name: shipping.ship(state_of(shipping.global_generator(name)))
            for name in shipping.GLOBAL_GENERATORS
            if name in sys.modules
        }
        return cls(
            job=next(_jobs),
            functions=shipped,
            names=inspector.names,
            modules=set(local_modules()),
            has_unsent=inspector.has_unsent,
            generators=states,
            decimal_context=decimal.getcontext(),
            locales=list(map(locale.setlocale, _LOCALE_CATEGORIES)),
            recursion_limit=sys.getrecursionlimit(),
            int_digits=getattr(sys, "get_int_max_str_digits", lambda: None)(),
            argv=list(map(str, sys.argv)),
            logs=LogSettings.capture(),
            warnings=warning_filters(),
        )


class StateRestorer:
    """The worker's side. What concerns a module is done when that is imported, since it may never be."""

    def __init__(self, relay: Relay, ask: Callable[[StateRequest], Any]) -> None:
        self._relay = relay
        self._ask = ask
        self._state: ScriptState | None = None
        self._modules: WorkerModules | None = None
        self._waiting: dict[str, Callable[[ModuleType], None]] = {}
        self._thread = threading.local()  # Has `importing` while it imports one of the script's modules.
        sys.meta_path.insert(0, self)

    @property
    def refused(self) -> InvalidJob | None:
        """Set once the job has used a variable that is not as in the script."""
        return self._modules.refused if self._modules else None

    def forget(self) -> bool:
        """Ends the job. True if the modules must be imported anew: no script's value can reset an edited function."""
        modules, self._modules = self._modules, None
        self._state, self._waiting = None, {}
        if modules:
            modules.end()
        return bool(modules and modules.edited)

    def restore(self, state: ScriptState) -> list[Any]:
        """Gives the job's functions."""
        self._state = state
        decimal.setcontext(state.decimal_context)
        _set_locales(state.locales)
        sys.setrecursionlimit(state.recursion_limit)
        if state.int_digits is not None:
            sys.set_int_max_str_digits(state.int_digits)
        streams.begin_job(state.job)
        self._when_imported("logging", partial(self._relay.relay_logs, state.logs))
        # The script has heard what its modules say on import, and need not hear it from every worker.
        with self._relay.muted():
            if loaded := [name for name in list(sys.modules) if name in state.modules]:
                self._script_modules().add(loaded)
                self._script_modules().settle()
            functions, generators = shipping.unship(state.functions)
            if "__subclasses__" in state.names or state.has_unsent:
                self._script_modules().settle()
        self._relay.relay_warnings(state.warnings)
        streams.add(generators)
        for name, generator in state.generators.items():
            self._when_imported(name, partial(_restore_generator, generator))
        return list(functions)

    def _script_modules(self) -> "WorkerModules":
        """Made on first use, since a small script has no modules, and would feel the imports."""
        from minimr.backends.shipping.module_state import WorkerModules

        assert self._state is not None
        if self._modules is None:
            self._modules = WorkerModules(partial(self._call_master, self._state.job), self._state.names)
        return self._modules

    def _call_master(self, job: int, method: str, *arguments: Any) -> Any:
        answer = self._ask(StateRequest(job, method, arguments))
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _when_imported(self, name: str, action: Callable[[ModuleType], None]) -> None:
        if name in sys.modules:
            action(sys.modules[name])
        else:
            self._waiting[name] = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """Python asks this first on every import."""
        if name not in self._waiting and not (self._state and name in self._state.modules):
            return None
        # Other finders that wrap loaders may ask this one in turn, so only those after it are asked.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.loader is not None:
                    spec.loader = _WrappedLoader(spec.loader, self._execute)  # type: ignore[assignment]
                elif name not in self._waiting:  # A namespace package, which has no code to run.
                    self._script_modules().add([name])
                return spec
        return None

    def _execute(self, loader: Any, module: ModuleType) -> None:
        name = module.__name__
        if name in self._waiting:
            loader.exec_module(module)
            self._waiting[name](module)
            return
        # Modules that import each other are whole only when the outermost import ends.
        modules, is_inner = self._script_modules(), getattr(self._thread, "importing", False)
        with nullcontext() if is_inner else modules.importing():
            self._thread.importing = True
            try:
                loader.exec_module(module)
            finally:
                self._thread.importing = is_inner
            modules.add([name])


class _WrappedLoader:
    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader = loader
        self._execute = execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._execute(self._loader, module)


def _set_locales(names: list[str]) -> None:
    for category, name in zip(_LOCALE_CATEGORIES, names):
        try:
            locale.setlocale(category, name)
        except locale.Error:
            # Python sets this one from the environment, which on a cluster is each host's own.
            if category != locale.LC_CTYPE:
                raise InvalidJob(f"The script has set the locale {name}. Install it on every host.") from None


def _restore_generator(state: bytes, module: ModuleType) -> None:
    generator = shipping.global_generator(module.__name__)
    set_state(generator, shipping.unship(state))
    streams.add([generator])
