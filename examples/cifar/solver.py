"""The layer that integrates a field over [0, 1], with any of the three gradients."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import aca
from examples.cifar.errors import RunError

GRADIENTS = ("aca", "backprop", "adjoint")

# Each method, with the name of the same tableau in torchdiffeq if it has one.
FIXED_STEP_METHODS = {
    "euler": "euler",
    "midpoint": "midpoint",
    "rk2": "midpoint",
    "heun2": "heun2",
    "heun3": "heun3",
    "rk38": "rk4",
    "rk4": None,
}
ADAPTIVE_METHODS = {
    "heun_euler": "adaptive_heun",
    "rk12": "adaptive_heun",
    "fehlberg2": "fehlberg2",
    "bosh3": "bosh3",
    "rk23": "bosh3",
    "dopri5": "dopri5",
    "rk45": "dopri5",
    "tsit5": None,
    "dopri8": None,
}
METHODS = FIXED_STEP_METHODS | ADAPTIVE_METHODS


@dataclass(frozen=True)
class Solver:
    """How every ODE block of a model is solved and differentiated."""

    method: str
    rtol: float
    atol: float
    h: float | None = None
    gradient: str = "aca"

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise RunError(f"unknown --method {self.method}; choose from {', '.join(METHODS)}")
        if not self.adaptive and self.h is None:
            raise RunError(f"--method {self.method} takes fixed steps; give their size with --h")
        if self.gradient == "adjoint" and METHODS[self.method] is None:
            shared = ", ".join(name for name, theirs in METHODS.items() if theirs)
            raise RunError(
                f"--gradient adjoint uses torchdiffeq, which lacks the tableau of {self.method}; "
                f"choose --method from {shared}"
            )

    @property
    def adaptive(self) -> bool:
        return self.method in ADAPTIVE_METHODS

    def layer(self, field: nn.Module) -> nn.Module:
        """A module that maps z(0) to z(1). Its `state_dict` is the same for every solver."""
        if self.gradient == "adjoint":
            return ContinuousAdjointBlock(field, self)
        options: dict[str, Any] = {"method": self.method, "h": self.h}
        if self.gradient != "aca":
            options["gradient"] = self.gradient
        if self.adaptive:
            options |= {"rtol": self.rtol, "atol": self.atol}
        return aca.ODEBlock(field, options)


class ContinuousAdjointBlock(nn.Module):
    """torchdiffeq's `odeint_adjoint` behind the interface of `aca.ODEBlock`."""

    def __init__(self, func: nn.Module, solver: Solver) -> None:
        super().__init__()
        try:
            from torchdiffeq import odeint_adjoint
        except ImportError as error:
            raise RunError("--gradient adjoint needs `pip install torchdiffeq`") from error
        self.func = func
        self.solver = solver
        self.odeint_adjoint = odeint_adjoint

    def forward(self, z0: Tensor) -> Tensor:
        return self.odeint_adjoint(
            self.func,
            z0,
            torch.tensor([0.0, 1.0], device=z0.device),
            method=METHODS[self.solver.method],
            rtol=self.solver.rtol,
            atol=self.solver.atol,
            options=self._options(end=1.0),
            # The seminorm spares the adjoint steps that only its parameter gradients ask for.
            adjoint_options=self._options(end=0.0) | {"norm": "seminorm"},
        )[-1]

    def _options(self, end: float) -> dict[str, Any]:
        if not self.solver.adaptive:
            return {"step_size": self.solver.h}
        # Land on the end as ODEBlock does, rather than step past it and interpolate.
        # Times are float32 because MPS has no float64.
        return {"first_step": self.solver.h, "step_t": torch.tensor([end]), "dtype": torch.float32}
