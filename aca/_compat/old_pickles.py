"""A `Solution` with dense output that was pickled by release 0.1.0 names two private modules."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from aca._forward.dense import Dense
from aca._problem.state import Layout


def _alias(module_name: str, kind: type, old_attribute: str, new_attribute: str) -> None:
    def set_state(self: Any, state: dict[str, Any]) -> None:
        state[new_attribute] = state.pop(old_attribute)
        vars(self).update(state)
        object.__setattr__(self, "__class__", kind)

    sys.modules[module_name] = module = ModuleType(module_name)
    setattr(module, kind.__name__, type(kind.__name__, (kind,), {"__setstate__": set_state}))


_alias("aca._dense", Dense, "lifted", "knot_tensor")
_alias("aca._state", Layout, "carried_dtypes", "working_dtypes")
