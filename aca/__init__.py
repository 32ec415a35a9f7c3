"""Neural ODEs for PyTorch: backprop's gradient, in the adjoint's memory."""

from aca import _clone  # noqa: F401 (_clone finds aca.solvers, so it comes first)
from aca._api import odesolve, odesolve_adjoint, solve
from aca._block import ODEBlock
from aca._compat import stored as _stored
from aca._compat.patch import patch_torchdiffeq
from aca._compat.stored import _blank, _open_solution  # noqa: F401 (saved files name them)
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
from aca._options import Options
from aca._prepared import Prepared, prepare
from aca._scan.api import scan
from aca._signal import Signal
from aca._solution import Solution
from aca.solvers.tableau import ButcherTableau

__version__ = "0.2.0"

__all__ = [
    "ButcherTableau",
    "NonFiniteError",
    "ODEBlock",
    "OptionError",
    "Options",
    "Prepared",
    "ReplayError",
    "Signal",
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
    "patch_torchdiffeq",
    "prepare",
    "scan",
    "solve",
]

# Pickles use the public names, which leaves the private modules free to move. A class must keep its
# true `__module__`, since `inspect` and `typing` find its source and annotations there.
for _public in map(globals().get, __all__):
    if isinstance(_public, type):
        _stored.register(_public)
    else:
        _public.__module__ = __name__
_stored.register_reduction(Solution, _stored.reduce_solution, _open_solution)
