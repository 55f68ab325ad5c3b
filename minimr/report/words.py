"""Numbers, kinds of work and users' text, as every report words them."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import TextIO

from minimr.record import StepRecord
from minimr.util.terminal import inert

_KINDS = {
    "source": "taking the given records",
    "listing": "listing the input",
    "read": "reading the input",
    "unpack": "unpacking the input",
    "pass": "passing records from step to step",
    "convert": "converting batches",
    "small batches": "handling small batches",
    "code": "sending the functions to the workers",
    "map": "mapping",
    "reduce": "reducing",
    "shuffle": "shuffling",
    "sort": "sorting by key",
    "spill": "spilling to disk",
    "aggregate": "aggregating",
    "join": "joining",
    "fan-out": "a join's fan-out",
    "plan": "planning the shuffle",
    "write": "writing the output",
    "compress": "compressing the output",
    "fetch": "fetching the result",
    "start-up": "starting up",
    "waiting": "waiting for a last task",
    "rate": "waiting for the rate",
    "backoff": "waiting to retry calls",
    "retries": "work that was lost",
}


def name_of(kind: str, name: str = "", role: str = "") -> str:
    """What to call an activity in a sentence."""
    if kind == "function":
        # A job file's `map` is a chain's `flat_map`.
        role = "map" if role == "flat_map" else role
        called = "lambda" if name == "<lambda>" else f"function {clipped(name)}"
        return f"the {clipped(role)}{' ' if role else ''}{called}"
    if kind == "setup":
        return f"the per_worker set-up {clipped(name)}"
    return f"sorting for {clipped(name)}" if name else _KINDS.get(kind, clipped(kind))


def step_names(steps: Sequence[StepRecord]) -> list[str]:
    """As reports show them: `map(lambda) at job.py:12`, with a number only among lambdas of one line."""
    names, uses = [], Counter[str]()
    for step in steps:
        name = step["name"]
        if "place" in step:
            name = f"{re.sub(r' #[0-9]+$', '', name)} at {step['place']}"
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name} #{uses[name]}")
    return names


def is_unnamed(step: str) -> bool:
    """Whether a job's step is only called after what it does, such as map+reduce."""
    return bool(re.fullmatch(r"(\+?(map|reduce|join))+( #?\d+)?", step))


def about(seconds: float) -> str:
    return duration(seconds) if seconds < 0.00095 else f"about {duration(seconds)}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.00095 else "under 1 ms"
    if seconds < 99.5:
        return f"{seconds:.2f} s" if seconds < 9.995 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def percent(part: float, whole: float = 1) -> str:
    share = min(part / whole, 1) if whole > 0 else 0
    return f"{share:.1%}" if 0 < share < 0.0095 else f"{share:.0%}"


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1.495 else 1 if ratio < 20 else 0}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float) -> str:
    if isinstance(value, int) or not 1e-4 <= abs(value) < 1e21:
        return f"{value:,}"
    return f"{value:,.{max(10 - len(str(int(abs(value)))), 2)}f}".rstrip("0").rstrip(".")


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def uncapital(text: str) -> str:
    return text[:1].lower() + text[1:]


def first_line(message: str, most: int) -> str:
    """Of an error, for a label."""
    return clipped(message.partition("\n")[0].replace("`", ""), most)


def columns_of(stream: TextIO) -> int:
    try:
        return os.get_terminal_size(stream.fileno()).columns or 100
    except (OSError, ValueError):
        return 100


def clipped(text: str, most: int = 40) -> str:
    """Users' text for one line. The middle goes first, since paths and keys differ at their ends."""
    text = inert(text).replace("\n", "\\n").replace("\t", "\\t")
    half = (most - 1) // 2
    return text if len(text) <= most else f"{text[:half]}…{text[-half:]}"
