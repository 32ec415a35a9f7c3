"""Telling torch's errors apart.

Torch raises a plain RuntimeError for each of these, so only the text shows the cause. If the
wording changes, the user sees torch's own error in place of our advice.
"""

from __future__ import annotations

import torch


def is_no_grad_error(error: RuntimeError) -> bool:
    """Whether code differentiated, or put a hook on, a tensor that does not require grad."""
    return "does not require grad" in str(error) or "cannot register a hook" in str(error)


def is_freed_graph_error(error: RuntimeError) -> bool:
    """Whether a backward pass ran into a graph that an earlier one had freed."""
    return "a second time" in str(error)


def is_vmap_error(error: RuntimeError) -> bool:
    """Whether `vmap` refused an operation, such as reading a batched tensor as a number."""
    return "vmap" in str(error)


def is_shape_error(error: Exception) -> bool:
    """Whether shapes did not fit, or a tensor of several elements was read as one number."""
    signs = ("size of tensor", "broadcast", "and shapes", "converted to Scalar", "is ambiguous")
    return any(sign in str(error) for sign in signs)


def is_modified_in_place_error(error: RuntimeError) -> bool:
    """Whether a backward pass found that a tensor had been written since its graph saved it."""
    return "modified by an inplace operation" in str(error)


def is_out_of_memory_error(error: RuntimeError) -> bool:
    """Only an accelerator's allocator has a class of its own for that."""
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
