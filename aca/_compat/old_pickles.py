"""Reading a `Solution` of format 1 or 2. Those files hold private objects as they were then."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from aca._forward.dense import Dense
from aca._problem.state import Layout
from aca._turns.dense import SampleEvaluator


def _alias(module_name: str, kind: type, old_attribute: str, new_attribute: str) -> None:
    def set_state(self: Any, state: dict[str, Any]) -> None:
        state[new_attribute] = state.pop(old_attribute)
        vars(self).update(state)
        object.__setattr__(self, "__class__", kind)

    sys.modules[module_name] = module = ModuleType(module_name)
    setattr(module, kind.__name__, type(kind.__name__, (kind,), {"__setstate__": set_state}))


def _set_sample_evaluator(self: SampleEvaluator, state: dict[str, Any]) -> None:
    schedule = state.pop("schedule")
    vars(self).update(state, direction=schedule.direction, start=schedule.start, eps=schedule.eps)


SampleEvaluator.__setstate__ = _set_sample_evaluator  # type: ignore[attr-defined]
_alias("aca._dense", Dense, "lifted", "knot_tensor")
_alias("aca._state", Layout, "carried_dtypes", "working_dtypes")
