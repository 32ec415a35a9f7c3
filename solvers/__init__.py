"""Tableaux, steppers, interpolants and step control. Nothing here knows of tapes.

These modules are internal; `aca.ButcherTableau` is the one public name among them.

stepper         what a method must offer. Start here
methods         the methods by name
runge_kutta     explicit Runge-Kutta methods, which include the default
control         choosing the size of each step
tolerance       measuring a step's error
interpolation   values inside a step

The other methods:

leapfrog        the reversible method of MALI
rosenbrock      Rodas5P, for stiff systems; `rodas5p` has its coefficients
chebyshev       RKC, for large diffusive systems
adams           multistep methods with fixed steps
implicit        implicit Runge-Kutta methods with fixed steps; `newton` solves their equations

Tableaux:

tableau         `ButcherTableau`, and the interpolants that one can be given
order           the order conditions
dop853          the coefficients of DOP853
null_rules      the error of a step's pullback

Arithmetic:

algebra         on numbers, on flat states, and sample by sample
transfer        sending small host data to a device
"""
