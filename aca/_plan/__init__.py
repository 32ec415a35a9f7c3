"""Putting one solve together from its parts, and running its forward pass.

forward_pass  chooses the field, the store and the pullback, and attaches the backward pass
backends      the choice between native code and Inductor
driver        what it needs of a loop
scalar        the driver of the scalar loop
batched       the driver of the batched loop
export        what `torch.export` makes of signals and switches
"""
