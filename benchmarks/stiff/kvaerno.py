"""Jitted diffrax in float64 on the CPU. Only the worker process calls these, and imports JAX."""

from __future__ import annotations

import time
from functools import cache
from typing import Any

import numpy as np

from benchmarks.stiff.problems import Outcome, Problem

METHODS = ("Kvaerno3", "Kvaerno5")

_evaluations: list[None] = []


@cache
def _jitted(method: str, problem: Problem, counting: bool) -> Any:
    """The solve as a function of rtol. Counting is slow, so the timed program does without it."""
    import diffrax
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)

    def field(t: Any, z: Any, args: None) -> Any:
        if counting:
            jax.debug.callback(lambda: _evaluations.append(None))
        return jax.numpy.stack(problem.field(z))

    def solve(rtol: Any) -> Any:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            getattr(diffrax, method)(),
            0.0,
            problem.t1,
            None,
            jax.numpy.array(problem.z0),
            stepsize_controller=diffrax.PIDController(rtol, rtol * problem.atol_per_rtol),
            max_steps=100_000,
        )
        return solution.ys[-1], solution.stats["num_accepted_steps"]

    quick_to_compile = {"xla_backend_optimization_level": 0}
    return jax.jit(solve, compiler_options=quick_to_compile if counting else None)


def solve(method: str, problem: Problem, rtol: float) -> Outcome:
    """Counts the evaluations, and compiles the program that ``seconds`` times."""
    import jax

    _evaluations.clear()
    jax.block_until_ready(_jitted(method, problem, True)(rtol))
    jax.effects_barrier()
    z1, steps = _jitted(method, problem, False)(rtol)
    return Outcome(np.array(z1), int(steps), len(_evaluations))


def seconds(method: str, problem: Problem, rtol: float) -> float:
    program = _jitted(method, problem, False)
    start = time.perf_counter()
    program(rtol)[0].block_until_ready()
    return time.perf_counter() - start
