"""Sending functions and objects from the user's process to a worker, which never imports their script."""

import gc
import io
import linecache
import marshal
import pickle
import sys
from abc import ABCMeta
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache, singledispatch, singledispatchmethod
from importlib import import_module
from operator import attrgetter
from struct import Struct
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

# The current job's functions, in a worker.
functions: list[Any] = []
# The `Shared` lists of the current stage, in a worker, by their `id` in the master.
_shared: dict[int, Any] = {}

# The random number generators behind `random.random` and `numpy.random.random`, by module.
GLOBAL_GENERATORS = {"random": "_inst", "numpy.random": "mtrand._rand"}
CACHED_FUNCTION = type(lru_cache(print))
_DISPATCHER_CODE = singledispatch(print).__code__  # type: ignore[attr-defined]
# The classes that have arrived by value, by cloudpickle's token for each.
_classes: "WeakValueDictionary[str, type]" = WeakValueDictionary()

# Is shown each object that is pickled, but for Python's own numbers, strings and containers. It may say how to
# pickle the object, as `__reduce__` does.
Visitor = Callable[[Any], tuple[Any, ...] | None]


class Shared(list[Any]):
    """A list that many tasks of a stage hold, such as all maps' runs. It is not changed once it is made."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, referred: Mapping[Any, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._referred = referred

    def persistent_load(self, reference: Any) -> Any:
        return self._referred[reference]


def _function(number: int) -> Any:
    return functions[number]


def _shared_list(number: int) -> Any:
    return _shared[number]


def global_generator(module: str) -> Any:
    return attrgetter(GLOBAL_GENERATORS[module])(import_module(module))


def is_importable(function: Any) -> bool:
    try:
        module = sys.modules[function.__module__]
        return module.__name__ != "__main__" and attrgetter(function.__qualname__)(module) is function
    except (KeyError, AttributeError):
        return False


def is_dispatcher(obj: Any) -> bool:
    """Whether `functools.singledispatch` made it."""
    return type(obj) is FunctionType and obj.__code__ is _DISPATCHER_CODE


def register_all(dispatcher: Any, registry: Mapping[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def cached_results(function: Any) -> list[tuple[Any, Any]]:
    """Each key of an `lru_cache` with its result, the oldest first. Only the garbage collector is shown these."""
    size = function.cache_info().currsize
    held = gc.get_referents(function)
    table = next(part for part in reversed(held) if type(part) is dict and part is not vars(function))
    if function.cache_parameters()["maxsize"] is None:
        return list(table.items())
    keys = set(map(id, table))
    first = next((at for at, part in enumerate(held) if id(part) in keys), 0)
    # Each key and result is followed by the class of the link that holds them.
    return [(held[at], held[at + 1]) for at in range(first, first + 3 * size, 3)]


def _class_once(make: Callable[..., type], *arguments: Any) -> type:
    """cloudpickle makes a class anew even if it has it, and `__init_subclass__` would register that empty copy."""
    token = arguments[-2]
    if (kind := _classes.get(token)) is None:
        kind = _classes[token] = make(*arguments)
    return kind


def pickler(
    file: Any,
    sent: Mapping[int, int] | None = None,
    visit: Visitor | None = None,
    apart: dict[int, Shared] | None = None,
    refer: Callable[[Any], Any] | None = None,
) -> Any:
    """A cloudpickle pickler that also takes what scripts are commonly made of.

    `sent` gives, by `id`, the numbers of functions that the worker has already. If `apart` is given, `Shared`
    lists are put there, and the pickle only refers to them. `refer` is pickle's `persistent_id`.
    """
    import cloudpickle

    numbers = sent or {}
    generators = {id(global_generator(name)): name for name in GLOBAL_GENERATORS if name in sys.modules}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        if refer:
            persistent_id = staticmethod(refer)

        def reducer_override(self, obj: Any) -> Any:
            if id(obj) in numbers:
                return _function, (numbers[id(obj)],)
            if id(obj) in generators:
                return global_generator, (generators[id(obj)],)
            if type(obj) is Shared and apart is not None:
                apart[id(obj)] = obj
                return _shared_list, (id(obj),)
            if visit and (reduced := visit(obj)):
                return reduced
            if type(obj) is CodeType:  # cloudpickle would drop the file's name, which tracebacks need.
                return marshal.loads, (marshal.dumps(obj),)
            if type(obj) is CACHED_FUNCTION and not is_importable(obj):
                return cached, (obj.__wrapped__, obj.cache_parameters())
            if is_dispatcher(obj) and not is_importable(obj):
                return singledispatch, (obj.__wrapped__,), dict(obj.registry), None, None, register_all
            if type(obj) is singledispatchmethod:
                registry = dict(obj.dispatcher.registry)
                return singledispatchmethod, (obj.func,), registry, None, None, register_all
            if type(obj) is cached_property:  # Before Python 3.12, it holds a lock.
                return cached_property, (obj.func,), {"attrname": obj.attrname}
            if type(obj) is Struct:
                return Struct, (obj.format,)
            reduced = super().reducer_override(obj)
            if type(reduced) is tuple and reduced[0].__name__ == "_make_skeleton_class":
                _, _, bases, namespace, *_ = reduced[1]
                # cloudpickle would give its instances a `__dict__` instead. `NamedTuple` adds the slots itself.
                if "__slots__" in vars(obj) and type(obj) in (type, ABCMeta) and NamedTuple not in bases:
                    namespace["__slots__"] = obj.__slots__
                return _class_once, (reduced[0], *reduced[1]), *reduced[2:]
            return reduced

    return Pickler(file, pickle.HIGHEST_PROTOCOL)


def ship(
    value: Any, sent: Mapping[int, int] | None = None, visit: Visitor | None = None, **how: Any
) -> bytes:
    """Pickles `value` as `pickler` does, with the script's classes and the source lines that a worker needs."""
    script_classes: list[Any] = []
    sources: dict[str, list[str]] = {}
    script = vars(sys.modules["__main__"])

    def note(obj: Any) -> tuple[Any, ...] | None:
        if type(obj) is CodeType:
            sources[obj.co_filename] = linecache.getlines(obj.co_filename)
        elif (
            issubclass(type(obj), type)
            and obj.__module__ == "__main__"
            and script.get(obj.__qualname__) is obj
        ):
            script_classes.append(obj)
        return visit(obj) if visit else None

    buffer = io.BytesIO()
    # The last two are filled while the value is pickled, and pickled after it.
    pickler(buffer, sent, note, **how).dump((value, script_classes, sources))
    return buffer.getvalue()


def with_lists(shipped: bytes, lists: Mapping[int, bytes], held: Collection[int]) -> bytes:
    """Adds the shipped `Shared` lists that a worker lacks. Of those that it has, it keeps only the `held`."""
    return pickle.dumps([shipped, lists, set(held)], pickle.HIGHEST_PROTOCOL)


def unship(data: bytes, referred: Mapping[Any, Any] | None = None) -> Any:
    """`referred` has the objects for what `refer` gave."""
    loaded = pickle.loads(data) if referred is None else _Unpickler(data, referred).load()
    if isinstance(loaded, list):  # From `with_lists`.
        shipped, lists, held = loaded
        for number in _shared.keys() - held:
            del _shared[number]
        _shared.update((number, unship(pickled)) for number, pickled in lists.items())
        loaded = pickle.loads(shipped)
    value, script_classes, sources = loaded
    for script_class in script_classes:
        # Instances can then be pickled by name, which is fast and which the script's process understands.
        setattr(sys.modules["__main__"], script_class.__name__, script_class)
    for file, lines in sources.items():
        if lines:  # A notebook's cell is in no file, and a script need not be on this host.
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    return value
