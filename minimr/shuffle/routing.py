"""Asking a plan that is not made of key ranges where keys go."""

from collections.abc import Sequence
from typing import NamedTuple

from minimr.errors import JobFailed, brief
from minimr.keys import Key
from minimr.plugins import Plan


class Routing(NamedTuple):
    plan: Plan
    reducers: int

    def reducers_for(self, keys: Sequence[Key]) -> list[int]:
        ask_all, ask = getattr(self.plan, "reducers_for", None), self.plan.reducer_for
        answers: list[int] = ask_all(keys) if ask_all else [ask(key) for key in keys]
        valid = range(self.reducers)
        if set(map(type, answers)) == {int} and min(answers) in valid and max(answers) in valid:
            return answers
        for key, reducer in zip(keys, answers):
            if reducer not in valid:
                raise JobFailed(
                    f"The partitioner sends the key {brief(key)} to reducer {brief(reducer)}, "
                    f"but the reducers are numbered 0 to {self.reducers - 1}."
                )
        return list(map(int, answers))
