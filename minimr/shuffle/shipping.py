"""Sending functions and objects from the user's process to a worker, which never imports their script."""

import io
import pickle
import sys
from collections.abc import Mapping
from typing import Any

# The current job's functions, in a worker.
functions: list[Any] = []


def _function(number: int) -> Any:
    return functions[number]


def ship(value: Any, sent: Mapping[int, int] | None = None) -> bytes:
    """Pickles `value`. `sent` gives, by `id`, the numbers of functions that the worker has already."""
    import cloudpickle

    script_classes: list[type] = []
    named = {
        id(found)
        for name, found in list(vars(sys.modules["__main__"]).items())
        if issubclass(type(found), type) and (found.__module__, found.__qualname__) == ("__main__", name)
    }
    numbers = sent or {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if id(obj) in numbers:
                return _function, (numbers[id(obj)],)
            if id(obj) in named:
                script_classes.append(obj)
            return super().reducer_override(obj)

    buffer = io.BytesIO()
    # The list is filled while the value is pickled, and pickled after it.
    Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump((value, script_classes))
    return buffer.getvalue()


def unship(data: bytes) -> Any:
    value, script_classes = pickle.loads(data)
    for script_class in script_classes:
        # Instances can then be pickled by name, which is fast and which the script's process understands.
        setattr(sys.modules["__main__"], script_class.__name__, script_class)
    return value
