"""Error control for the gradient.

The forward pass controls the error of the state. It cannot see a mode that the state does not
excite, or a forcing whose weight is zero, and the gradient suffers from both. So the backward pass
estimates the error of each step's pullback, and redoes a step that fails as shorter substeps.

gauges    the estimate, which is measured while a step is pulled back
control   how much error is allowed, and every constant of this package
refiner   the backward pass that checks each step, and refines those that fail
substeps  taking parts of a recorded step. `_turns.substeps` does that for the other loop
forward   under `torch.func`, where no backward pass of ours runs, limiting the steps instead
"""
