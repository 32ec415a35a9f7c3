"""The private state of `fully_shard`, which has no API for a backward pass inside another.

FSDP is slow to import, so nothing here imports it.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from aca._torch.support import lookup, needs


def gathers_when_called(module: nn.Module) -> bool:
    """Whether the module is sharded, and not in the middle of a call that encloses the caller."""
    if not isinstance(module, sys.modules["torch.distributed.fsdp"].FSDPModule):
        return False
    return _phase(_state(module)) not in ("FORWARD", "PRE_BACKWARD")


def gathered_weights(module: nn.Module) -> list[Tensor]:
    """The leaves that stand for the module's weights during a call. They have no memory between."""
    return [x.unsharded_param for x in _parameters(module) if hasattr(x, "_unsharded_param")]


def mesh_of(module: nn.Module) -> Any:
    """The ranks that share the module's weights, or None if it has no weights of its own."""
    return next((x.sharded_param.device_mesh for x in _parameters(module)), None)


def reshard_after_call(module: nn.Module) -> None:
    """Free the weights, as after any other call. Inside a backward pass, FSDP would keep them."""
    for group in _groups(module):
        if _phase(group) == "IDLE" and lookup("_reshard_after_forward", group):
            group.reshard()


def end_inner_backward(module: nn.Module) -> None:
    """Reduce the gradients that are left, and let the module be called again.

    FSDP does that only when the outermost backward pass ends. Until then it would take each call
    for a recomputation, and would never reduce that call's gradients.
    """
    state = _state(module)
    idle = type(state._training_state).IDLE
    for group in _groups(module):
        if _phase(group) == "PRE_BACKWARD":
            group.post_backward()
        group._training_state = idle
    state._training_state = idle


@needs("torch.autograd._is_checkpoint_valid")
def accumulates_into_all_leaves() -> bool:
    """Whether the running pass is a `backward()` without `inputs`, and no `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def _state(module: nn.Module) -> Any:
    return lookup("_get_fsdp_state", module)()


def _phase(state_or_group: object) -> str:
    return lookup("_training_state.name", state_or_group)


def _groups(module: nn.Module) -> list[Any]:
    state = _state(module)
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return list(filter(None, [lookup("_fsdp_param_group", state)]))  # torch 2.11 has only one


def _parameters(module: nn.Module) -> list[Any]:
    return [parameter for group in _groups(module) for parameter in group.fsdp_params]
