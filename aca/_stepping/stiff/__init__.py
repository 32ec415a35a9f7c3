"""What the stiff methods need to know of a problem.

fit          giving a stepper those things, and refusing the problems that it cannot solve
jacobian     the field's Jacobian, for `rodas5p` and the implicit methods
mass         the mass matrix of `rodas5p`
constraints  solving for the variables that a singular mass leaves without a derivative
steady       telling when a solve to infinity has settled
spectrum     the spectral radius, for `rkc`
"""
