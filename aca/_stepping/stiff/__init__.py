"""What the stiff methods need to know of a problem.

fit          giving a stepper its Jacobian and mass, and refusing the problems it cannot solve
jacobian     the field's Jacobian, for `rodas5p` and the implicit methods
constraints  solving for the variables that a singular mass leaves without a derivative
steady       telling when a solve to infinity has settled
spectrum     the spectral radius, for `rkc`
"""
