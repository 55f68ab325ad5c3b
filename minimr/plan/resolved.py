"""What a job asks for, and one run of it with the settings that it was called with."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from minimr.config.project import Project
from minimr.config.spec import Settings
from minimr.config.values import Partitioning
from minimr.data.columns import ExactNames
from minimr.plan.node import Node
from minimr.plan.settings import Distribution, PlanStep


class LogicalPlan(NamedTuple):
    name: str  # Empty for a chain.
    result: Node  # Its records go to the caller, unless it is an output.
    others: tuple[Node, ...] = ()  # Further nodes that must run, such as an earlier step with an output.
    settings: Mapping[str, Any] = {}
    project: Project = Project(None)


class ResolvedJob(NamedTuple):
    plan: LogicalPlan
    settings: Settings
    called: Mapping[str, Any]  # The settings that were given with the call.
    auto: Partitioning
    # What an earlier try at this run has shown; see `Replan`.
    can_store: bool = True  # Whether the records between two steps can be pickled, for a checkpoint.
    exact_names: ExactNames = frozenset()

    @classmethod
    def of(cls, plan: LogicalPlan, settings: Settings, called: Mapping[str, Any]) -> "ResolvedJob":
        return cls(plan, settings, called, Partitioning("auto"))

    @property
    def folder(self) -> str:
        return self.plan.project.folder or os.getcwd()

    def distribution(self, step: PlanStep) -> Distribution:
        own = {key: value for key in ("reducers", "partitioner") if (value := getattr(step, key))}
        chosen = {**self.plan.settings, **own, **self.called}
        return Distribution(
            chosen.get("reducers", self.settings.reducers),
            chosen.get("partitioner", self.settings.partitioner) or self.auto,
            "reducers" not in chosen and "partitioner" not in chosen,
        )
