"""The workloads in JAX, differentiated by jitted diffrax. Only the worker process imports this."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import diffrax
import jax
import jax.numpy as jnp

from benchmarks import models
from benchmarks.contest import typical_times
from benchmarks.diffrax_race import Outcome, Problem, Tuning

Array = Any
Weights = list[Array]  # in the order of the PyTorch module's parameters()

_ROOMY_MAX_STEPS = 256
_MORE_MAX_STEPS = dict.fromkeys(["kinetics", "hires", "diffusion", "driven"], 4096)
_TUNING_ROUNDS = 4


def _mlp(weights: Weights, z: Array) -> Array:
    for index in range(0, len(weights), 2):
        z = (jnp.tanh(z) if index else z) @ weights[index].T + weights[index + 1]
    return z


def _autonomous(t: Array, state: list[Array], args: tuple[Weights, list[Array]]) -> list[Array]:
    return [_mlp(args[0], state[0])]


def _flow(t: Array, state: list[Array], args: tuple[Weights, list[Array]]) -> list[Array]:
    weights, (noise,) = args
    dz, pullback = jax.vjp(partial(_mlp, weights), state[0])
    (pulled,) = pullback(noise)
    return [dz, -(pulled * noise).sum(1)]


def _normalised_convolution(z: Array, kernel: Array, scale: Array, shift: Array) -> Array:
    z = jax.lax.conv(z, kernel, window_strides=(1, 1), padding="SAME")
    groups = jax.nn.standardize(z.reshape(len(z), 8, -1), epsilon=1e-5)
    return groups.reshape(z.shape) * scale[:, None, None] + shift[:, None, None]


def _conv(t: Array, state: list[Array], args: tuple[Weights, list[Array]]) -> list[Array]:
    hidden = jax.nn.silu(_normalised_convolution(state[0], *args[0][:3]))
    return [_normalised_convolution(hidden, *args[0][3:])]


def _allen_cahn(t: Array, state: list[Array], args: tuple[Weights, list[Array]]) -> list[Array]:
    (u,), (diffusion, reaction) = state, args[0]
    neighbours = sum(jnp.roll(u, shift, axis) for axis in (0, 1) for shift in (1, -1))
    return [diffusion * (neighbours - 4 * u) + reaction * u * (1 - u * u)]


def _robertson(t: Array, state: list[Array], args: tuple[Weights, list[Array]]) -> list[Array]:
    """For one sample."""
    (a, b, c), (k1, k2, k3) = state[0], jnp.exp(args[0][0])
    r1, r2, r3 = k1 * a, k2 * b * b, k3 * b * c
    return [jnp.stack([r3 - r1, r1 - r2 - r3, r2])]


def _drug(t: Array, state: list[Array], args: tuple[Weights, list[Array]]) -> list[Array]:
    """For one sample."""
    (gut, blood), (uptake, capacity, half) = state[0], jnp.exp(args[0][0])
    return [jnp.stack([-uptake * gut, uptake * gut - capacity * blood / (half + blood)])]


def _shaker(t: Array, state: list[Array], args: tuple[Weights, list[Array]]) -> list[Array]:
    (x, v), (stiffness, damping, hardening) = state[0], args[0][0]
    force = diffrax.LinearInterpolation(*args[1]).evaluate(t)
    return [jnp.stack([v, force - stiffness * x - damping * v - hardening * x**3])]


FIELDS: dict[str, Callable[..., list[Array]]] = {
    "dosing": _drug,
    "driven": _shaker,
    "tiny": _autonomous,
    "series": _autonomous,
    "flow": _flow,
    "conv": _conv,
    "pde": _allen_cahn,
    "irregular": _autonomous,
    "kinetics": _robertson,
    "diffusion": _allen_cahn,
    "predators": lambda t, z, args: [jnp.stack(models.predators_sample(z[0], args[0][0]))],
    "hires": lambda t, z, args: [jnp.stack(models.hires_sample(z[0], jnp.exp(args[0][0])))],
    "ensemble": lambda t, z, args: [jnp.stack(models.lorenz_sample(z[0], args[0][0]))],
}


def _largest_rms(state: list[Array]) -> Array:
    return reduce(jnp.maximum, [jnp.sqrt(jnp.mean(part * part)) for part in state])


def _solve(
    problem: Problem,
    tuning: Tuning,
    times: Array,
    z0: list[Array],
    weights: Weights,
    buffers: list[Array],
) -> tuple[list[Array], Array, Array, Array]:
    """The outputs, whether it succeeded, and the accepted and rejected steps."""
    controller: Any = diffrax.PIDController(problem.rtol, problem.atol, norm=_largest_rms)
    if problem.name == "driven":  # its steps land on the samples, as ours do
        controller = diffrax.ClipStepSizeController(controller, step_ts=buffers[0])
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(FIELDS[problem.name]),
        getattr(diffrax, problem.solver)(scan_kind=tuning.scan_kind),
        t0=times[0],
        t1=times[-1],
        dt0=None,
        y0=z0,
        args=(weights, buffers),
        saveat=diffrax.SaveAt(ts=times[1:]) if len(times) > 2 else diffrax.SaveAt(t1=True),
        stepsize_controller=controller,
        adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=tuning.max_steps),
        max_steps=tuning.max_steps,
        throw=False,  # raising from compiled code costs time; the status is read afterwards
    )
    succeeded = solution.result == diffrax.RESULTS.successful
    steps = solution.stats["num_accepted_steps"], solution.stats["num_rejected_steps"]
    return (solution.ys, succeeded, *steps)


def _solve_with_doses(
    problem: Problem,
    tuning: Tuning,
    times: Array,
    z0: list[Array],
    weights: Weights,
    schedule: list[Array],
) -> tuple[list[Array], Array, Array, Array]:
    """For one sample, by one solve from each dose to the next. The steps are the longest one's."""
    doses, dose_times = schedule
    edges = jnp.concatenate([times[:1], jnp.minimum(dose_times, times[-1]), times[-1:]])

    def until_next_dose(z: Array, given: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
        start, end, dose = given
        within = jnp.concatenate([start[None], jnp.clip(times[1:], start, end), end[None]])
        (path,), *facts = _solve(problem, tuning, within, [z], weights, [])
        is_read = (times[1:] > start) & (times[1:] <= end)
        return path[-1].at[0].add(dose), (jnp.where(is_read[:, None], path[:-1], 0), *facts)

    intervals = edges[:-1], edges[1:], jnp.append(doses, 0)
    _, (outputs, succeeded, accepted, rejected) = jax.lax.scan(until_next_dose, z0[0], intervals)
    longest = jnp.argmax(accepted + rejected)
    return [outputs.sum(0)], succeeded.all(), accepted[longest], rejected[longest]


def _loss(
    problem: Problem, tuning: Tuning, z0: list[Array], weights: Weights, buffers: list[Array]
) -> tuple[Array, tuple[Array, Array, Array]]:
    solve: Any = partial(_solve, problem, tuning)
    if problem.jump_times is not None:
        solve = jax.vmap(partial(_solve_with_doses, problem, tuning), (1, 0, 0, 1))
        buffers = [*buffers, jnp.array(problem.jump_times)]
    elif problem.per_sample:
        times_axis = 1 if problem.times.ndim == 2 else None
        weights_axis = 0 if problem.name in ("kinetics", "ensemble") else None  # own parameters
        solve = jax.vmap(solve, (times_axis, 0, weights_axis, None))
    outputs, succeeded, accepted, rejected = solve(jnp.array(problem.times), z0, weights, buffers)
    slowest = jnp.argmax(accepted + rejected)
    facts = succeeded.all(), accepted.ravel()[slowest], rejected.ravel()[slowest]
    return sum(jnp.mean(part * part) for part in outputs), facts


class JittedPass:
    """One forward and backward pass, compiled, with a checkpoint for every step."""

    def __init__(self, problem: Problem, tuning: Tuning) -> None:
        jax.config.update("jax_enable_x64", problem.z0[0].dtype == "float64")
        device = jax.devices(problem.platform)[problem.device_index]
        self._inputs = jax.device_put((problem.z0, problem.parameters, problem.buffers), device)
        loss = partial(_loss, problem, tuning)
        self._run = jax.jit(jax.value_and_grad(loss, argnums=(0, 1), has_aux=True))
        first_call = self.seconds()
        (value, (succeeded, accepted, rejected)), gradients = jax.device_get(
            self._run(*self._inputs)
        )
        if not succeeded:
            raise RuntimeError(f"diffrax did not finish in {tuning.max_steps} steps")
        z0, parameters = gradients
        self.outcome = Outcome(
            float(value), z0, parameters, int(accepted), int(rejected), tuning, first_call
        )

    def seconds(self) -> float:
        start = time.perf_counter()
        jax.block_until_ready(self._run(*self._inputs))
        return time.perf_counter() - start


def fastest_pass(problem: Problem, tune: bool) -> JittedPass:
    """Tuning tells diffrax its own step count, which sizes its buffers and which no user knows."""
    roomy = JittedPass(problem, Tuning(_MORE_MAX_STEPS.get(problem.name, _ROOMY_MAX_STEPS)))
    if not tune:
        return roomy
    snug = roomy.outcome.accepted + roomy.outcome.rejected + 1
    passes = [roomy, *(JittedPass(problem, Tuning(snug, kind)) for kind in (None, "bounded"))]
    named = {str(jitted.outcome.tuning): jitted for jitted in passes}
    seconds = typical_times(
        {name: jitted.seconds for name, jitted in named.items()}, _TUNING_ROUNDS
    )
    return named[min(seconds, key=seconds.__getitem__)]
