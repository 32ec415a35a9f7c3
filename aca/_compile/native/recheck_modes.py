"""Recording a field as plain autograd runs it, whatever modes the caller has entered.

One plan then serves training and inference alike. Otherwise:

- saved-tensor hooks would be given the tensors of evaluations that only look at the field. An outer
  `checkpoint` counts those, and a first solve makes more of them than its recomputation;
- inference mode would leave composite operations such as `linear` whole, and would not show what
  the field detaches, which a Jacobian depends on.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from aca._compile.cache import NotCompilable
from aca._field.inference import CopyingInferenceTensors
from aca._torch.autograd import saved_tensor_hooks_suspended


@contextmanager
def plain_autograd() -> Iterator[None]:
    with saved_tensor_hooks_suspended():
        if not torch.is_inference_mode_enabled():
            yield
            return
        try:
            with torch.inference_mode(False), torch.no_grad(), CopyingInferenceTensors():
                yield
        except RuntimeError as error:
            raise NotCompilable(f"it runs only in inference mode ({error})") from error
