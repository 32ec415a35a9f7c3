"""What the stiff methods need to know of a problem.

fit       giving a stepper those things, and refusing the problems that it cannot solve
jacobian  the field's Jacobian, for `rodas5p`
mass      its mass matrix
spectrum  the spectral radius, for `rkc`
"""
