"""Reading a `Solution` of format 1 or 2. Those files hold private objects as they were then."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from aca._problem.batched_timeline import BatchedTimeline
from aca._problem.state import Layout
from aca._stepping.batched.dense import SampleEvaluator
from aca._stepping.dense import Dense
from aca._stepping.scalar.dense import Evaluator


def _alias(module_name: str, kind: type, old_attribute: str, new_attribute: str) -> None:
    def set_state(self: Any, state: dict[str, Any]) -> None:
        state[new_attribute] = state.pop(old_attribute)
        vars(self).update(state)
        object.__setattr__(self, "__class__", kind)

    sys.modules[module_name] = module = ModuleType(module_name)
    setattr(module, kind.__name__, type(kind.__name__, (kind,), {"__setstate__": set_state}))


def _set_sample_evaluator(self: SampleEvaluator, state: dict[str, Any]) -> None:
    timeline = state.pop("schedule")
    vars(self).update(state, direction=timeline.direction, start=timeline.start, eps=timeline.eps)


SampleEvaluator.__setstate__ = _set_sample_evaluator  # type: ignore[attr-defined]
sys.modules["aca._forward.dense"] = sys.modules[Dense.__module__]
sys.modules["aca._turns.dense"] = sys.modules[SampleEvaluator.__module__]
sys.modules["aca._problem.schedule"] = sys.modules[BatchedTimeline.__module__]
vars(sys.modules["aca._solution"])["Evaluator"] = Evaluator
_alias("aca._dense", Dense, "lifted", "knot_tensor")
_alias("aca._state", Layout, "carried_dtypes", "working_dtypes")
