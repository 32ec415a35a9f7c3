"""Neural ODEs for PyTorch: backprop's gradient, in the adjoint's memory."""

from aca._api import odesolve, odesolve_adjoint, solve
from aca._block import ODEBlock
from aca._compat.torch_aca import odesolve_adjoint_sym12, odesolve_endtime
from aca._compat.torchdiffeq import odeint, odeint_adjoint, odeint_dense, odeint_event
from aca._errors import (
    NonFiniteError,
    OptionError,
    ReplayError,
    SolveError,
    StepLimitError,
    StepSizeError,
)
from aca._problem.options import Options
from aca._solution import Solution
from aca.solvers.tableau import ButcherTableau

__version__ = "0.1.0"

__all__ = [
    "ButcherTableau",
    "NonFiniteError",
    "ODEBlock",
    "OptionError",
    "Options",
    "ReplayError",
    "Solution",
    "SolveError",
    "StepLimitError",
    "StepSizeError",
    "odeint",
    "odeint_adjoint",
    "odeint_dense",
    "odeint_event",
    "odesolve",
    "odesolve_adjoint",
    "odesolve_adjoint_sym12",
    "odesolve_endtime",
    "solve",
]

# Pickles and tracebacks then use the public names, which leaves the private modules free to move.
for _name in __all__:
    globals()[_name].__module__ = __name__
