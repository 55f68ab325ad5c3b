"""Finding the function that a job names, and checking that it takes what it will be given."""

import os
import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from inspect import isasyncgenfunction, iscoroutinefunction, isfunction, signature
from typing import Any

from minimr.errors import brief, suggestion
from minimr.job.project import Project, is_local
from minimr.plugins import load_object

_REFERENCE = re.compile(r"[\w.-]+:[\w.]+")


def function_of(value: Any, *arguments: str) -> Callable[..., Any]:
    """`value`, or what it names as `module:function`."""
    found: Callable[..., Any] = value
    if isinstance(value, str):
        check_reference(value)
        found = load_object(value)
        if not callable(found):
            raise ValueError(f"{value} is not a function, but a value of type {type(found).__name__}")
    elif not callable(value):
        advice = ". Pass the function itself, without calling it" if hasattr(value, "gi_frame") else ""
        raise ValueError(f"expected a function, not {brief(value)}{advice}")
    if isfunction(found):
        _check_signature(found, arguments)
    return found


def _check_signature(function: Callable[..., Any], arguments: tuple[str, ...]) -> None:
    if iscoroutinefunction(function) or isasyncgenfunction(function):
        raise ValueError(f"{function.__name__} is `async`. Use a plain function, which may call asyncio.run")
    # A decorator may supply arguments of its own, so only the outermost function counts.
    taken = signature(function, follow_wrapped=False)
    try:
        taken.bind(*arguments)
    except TypeError:
        raise ValueError(
            f"the function is called with ({', '.join(arguments)}), "
            f"but {function.__name__} takes ({', '.join(taken.parameters)})"
        ) from None


def names_function(value: Any) -> bool:
    """A column's name can hold a colon too, so text is a function only if there is such a module."""
    if not isinstance(value, str):
        return callable(value)
    package = re.split("[.:]", value)[0]
    return bool(_REFERENCE.fullmatch(value) and package and (package in sys.modules or find_spec(package)))


def check_reference(reference: str) -> None:
    """Refuses the usual slips in `module:name`, in better words than a failed import has."""
    if not _REFERENCE.fullmatch(reference) or ".py:" in reference:
        mended = re.sub(r"^\./|\.py\b|\(\)$", "", reference).replace("/", ".").replace("::", ":")
        mended = mended if ":" in mended else ":".join(mended.rsplit(".", 1))
        advice = f" Did you mean {mended!r}?" if _REFERENCE.fullmatch(mended) else ""
        raise ValueError(f"{brief(reference)} is not of the form module:function.{advice}")
    package, folder = re.split("[.:]", reference)[0], Project.entered
    if folder is None or not package:
        return
    taken = package in sys.stdlib_module_names or (
        package in sys.modules and not is_local(sys.modules[package])
    )
    if taken and os.path.isfile(os.path.join(folder, f"{package}.py")):
        raise ValueError(f"{package}.py has the name of one of Python's or minimr's own modules. Rename it")
    if package not in sys.modules and not find_spec(package):
        modules = sorted(name.removesuffix(".py") for name in os.listdir(folder) if name.endswith(".py"))
        raise ValueError(
            f"there is no {package}.py beside the job file, and no such module is installed."
            + suggestion(package, modules)
        )
