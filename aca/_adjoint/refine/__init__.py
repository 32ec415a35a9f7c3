"""Error control for the gradient.

The forward pass controls the error of the state. It cannot see a mode that the state does not
excite, or a forcing whose weight is zero, and the gradient suffers from both. So the backward pass
estimates the error of each step's pullback, and redoes a step that fails as shorter substeps.

    refiner     the backward pass that checks each step, and refines those that fail
    strategies  keeping a failed step's gradients out of the totals, where those are large
    estimators  the error of a pullback, for each kind of method
    control     how much error is allowed, and the constants that were set by measurement
    substeps    taking parts of a recorded step, for the scalar and the batched loop
    forward     limiting the forward steps instead, where no backward pass can refine them
"""
