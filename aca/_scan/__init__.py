"""`aca.scan`: the checkpoint adjoint for a step of the user's own.

A step is one call of a field, and its index is the time. The recorder, the stores and the sweep
are those of a solve.

api     the public function, and the plain loop
step    the user's function and its `xs`, as a field
tape    recording the steps, and taking them again
"""
