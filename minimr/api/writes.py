"""Several outputs from one run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from minimr.api.arguments import check_keys
from minimr.api.dataset import Dataset, dataset_of
from minimr.api.engine import run
from minimr.config import typed
from minimr.config.job import given_output
from minimr.config.typed import takes
from minimr.errors import InvalidJob, brief
from minimr.ops.write import Write
from minimr.plan.resolved import LogicalPlan

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from minimr.api.result import Result

P = TypeVar("P", bound=typed.Path)


@takes(typed.WriteActionKeys)
def write(
    outputs: Mapping[P, Dataset[Any] | tuple[Dataset[Any], Mapping[str, Any]]],
    **keys: Unpack[typed.WriteActionKeys],
) -> dict[P, Result[Any]]:
    """Writes each dataset to its path, in one run that computes what they share once.

    `keys` are those of `Dataset.write`. A pair of a dataset and a dict gives one output keys of its own.
    """
    if not isinstance(outputs, Mapping) or not outputs:
        raise InvalidJob(f"`write` takes a dict from paths to datasets, not {brief(outputs, 80)}.")
    check_keys(keys, typed.WriteActionKeys)
    settings: Any = dict(keys)
    common = {key: settings.pop(key) for key in typed.OutputKeys.__annotations__ if key in settings}
    writes = []
    for path, given in outputs.items():
        is_pair = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping)
        data, own = cast(Any, given if is_pair else (given, {}))
        # These two exclude each other, so an output that has one of its own inherits neither.
        modes = {"append": False, "overwrite": False} if own.get("append") or own.get("overwrite") else {}
        output = given_output({**common, **modes, **own, "path": path})
        writes.append(Write(dataset_of("write", data).plan_node(), None, output, None))
    return dict(zip(outputs, run(_Writes(writes), **settings).of_each_output()))


class _Writes(tuple[Write, ...]):
    def logical_plan(self) -> LogicalPlan:
        return LogicalPlan("", self[-1], self[:-1])
