"""The user's function: calling it, watching what it does, and calling it again as it was.

state          nested states, flattened once
field          the function on flat states, and what its first call shows

recorder       the field of the forward pass, and the `Recording` that it leaves
replayer       the field of the backward pass, which sums the gradients
sharding       the same for a field that FSDP shards block by block
probe          evaluating with grad, to find the tensors that need gradients
trial          evaluating for a diagnosis, with the side effects undone

operations     the table of what is known about torch's operations
jumps          the operations whose results jump, and how each is held fixed
jump_signs     what shows that a field may jump in some other way
steepness      the same for a transition that is only steep
watchers       seeing the operations of one evaluation, as functions or as kernels
reach          the walk that finds all that a field can reach
time_watch     whether one call hides `t` from autograd, for the Jacobian of a stiff method

side_effects   random draws and rebound attributes: snapshots, and putting them back
buffers        the same for tensors and arrays that are written in place
sealed         making it an error to differentiate a value that the field has stashed
inference      differentiating a field whose tensors were made in inference mode

samples        checking and interpolating the samples of a `Signal`
row_gradients  sparse gradients for a few rows of a long table
"""
