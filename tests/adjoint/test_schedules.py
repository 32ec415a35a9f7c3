"""Checkpoint schedules against the closed-form optimum and a brute-force search."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aca
from aca._adjoint import schedules
from tests.helpers import Decay


def optimum(n, s):
    """Forward steps, counting the whole first sweep and the replays that build graphs."""
    r = n - 1 if s == 1 else next(r for r in range(n) if math.comb(s + r, s) >= n)
    return (r + 1) * n - math.comb(s + r, s + 1) + 1


def forward_pass(placement, n, s):
    stored = set()
    for position in range(n - 1):  # the last step's input stays in hand
        stored.add(position)
        stored.discard(placement.admit(position))
        assert len(stored) <= s
    return stored


def backward_pass(stored, n, s):
    """Play the moves, hold them to the rules, and count the steps of both passes."""
    steps, reversed_steps = 2 * n, []
    for start, stops in schedules.reversal(sorted(stored), n - 1, s):
        assert start in stored
        last = stops[-1] if stops else start
        stored = stored | set(stops[:-1])
        assert len(stored) <= s
        stored -= {last}
        steps += last - start
        reversed_steps.append(last)
    assert reversed_steps == list(reversed(range(n - 1)))
    return steps


def test_formula_is_the_true_optimum():
    @functools.cache
    def search(n, s):
        if n == 1 or s == 1:
            return n * (n - 1) // 2
        return min(m + search(m, s) + search(n - m, s - 1) for m in range(1, n))

    assert all(search(n, s) + n + 1 == optimum(n, s) for n in range(1, 50) for s in range(1, 7))


@given(st.integers(1, 2000), st.integers(1, 70))
def test_offline_is_optimal(n, s):
    assert backward_pass(forward_pass(schedules.Offline(n, s), n, s), n, s) == optimum(n, s)


@given(st.integers(1, 2000), st.integers(1, 70))
def test_online_is_valid_and_its_cost_is_predicted(n, s):
    stored = forward_pass(schedules.Online(s), n, s)
    steps = backward_pass(stored, n, s)
    assert steps == 2 * n + schedules.reversal_advances(stored, n - 1, s)
    assert steps == 2 * n or n > s + 1


@pytest.mark.parametrize("s", [8, 9, 11, 16, 23, 32, 47, 64])
def test_online_is_within_six_percent_up_to_100_000_steps(s):
    placement, stored, next_check = schedules.Online(s), set(), 2
    for n in range(2, 100_001):
        stored.add(n - 2)
        stored.discard(placement.admit(n - 2))
        if n >= next_check:
            assert 2 * n + schedules.reversal_advances(stored, n - 1, s) <= 1.06 * optimum(n, s)
            next_check = 1.01 * n


@pytest.mark.parametrize("s", [1, 2, 8])
def test_long_plans_need_no_recursion(s):
    n = 100_000
    assert backward_pass(forward_pass(schedules.Offline(n, s), n, s), n, s) == optimum(n, s)


@given(st.integers(2, 500), st.integers(1, 20), st.integers(0, 20))
def test_thinning_keeps_a_valid_start(n, s, extra):
    stored = forward_pass(schedules.Online(s + extra), n, s + extra)
    kept = set(schedules.thinned(sorted(stored), n, s))
    assert kept <= stored
    assert backward_pass(kept, n, s) >= optimum(n, s)


@pytest.mark.parametrize(
    ("n", "s"), [(1, 1), (2, 1), (10, 1), (10, 3), (100, 8), (8, 8), (5, 10**9)]
)
def test_a_solve_takes_the_optimal_number_of_steps(n, s):
    z0 = torch.ones(5)
    solution = aca.solve(Decay(), z0, method="euler", h=1 / n, checkpoints=s)
    solution.z.sum().backward()
    stats = solution.stats
    assert stats.nfe_forward + stats.nfe_backward == optimum(n, min(s, n))
    assert stats.checkpoint_bytes == min(n, s) * z0.nbytes
