"""Error control for the gradient.

The forward pass controls the error of the state. It cannot see a mode that the state does not
excite, or a forcing whose weight is zero, and the gradient suffers from both. So the backward pass
estimates the error of each step's pullback, and redoes a step that fails as shorter substeps.

refiner           the backward pass that checks each step, and refines those that fail
refinement        what a solve keeps for it
estimator         the error estimate, which is measured while a step is pulled back
estimators        that, for each kind of method
null_rules        the one for Runge-Kutta methods
own_graph         measuring on the graph of a forward pass that has kept it
control           how much error is allowed, and the constants that were set by measurement
substeps          taking parts of a recorded step
scalar_substeps   that, for the scalar loop
batched_substeps  that, for the batched loop
failures          why a step cannot be refined
random_cotangent  a stand-in, for a pass whose own cotangents cannot be looked at
forward           limiting the steps instead, where no backward pass can refine them
"""
