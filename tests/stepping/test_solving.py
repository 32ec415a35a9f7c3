"""The forward pass: steps, outputs, states and failures."""

import collections
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aca
from tests.helpers import ADAPTIVE, FIXED, INV_E, ORDERS, TIGHT, Decay, Net, assert_same, steps_for

pytestmark = pytest.mark.usefixtures("float64")


def one():
    return torch.tensor(1.0)


def decay(t, z):
    return -z


def test_last_fixed_step_is_shortened():
    solution = aca.solve(lambda t, z: torch.ones_like(z), torch.tensor(0.0), method="euler", h=0.3)
    assert solution.z == pytest.approx(1.0, abs=1e-15)
    assert solution.stats.step_times == pytest.approx([0, 0.3, 0.6, 0.9, 1])


@given(
    st.integers(1, 200),
    st.sampled_from([0.01, 0.1, 0.3, 0.007]),
    st.sampled_from([0, 0.1, -3.7, 100]),
    st.sampled_from([1, -1]),
    st.booleans(),
)
def test_no_sliver(steps, h, t0, sign, single):
    t1 = round(t0 + sign * steps * h, 10)
    t1 = torch.tensor(t1, dtype=torch.float32) if single else t1
    stats = aca.solve(decay, one(), method="euler", h=h, t0=t0, t1=t1).stats
    assert stats.accepted == steps
    assert stats.step_times[-1] == float(t1)


def test_last_step_is_error_controlled():
    z = aca.odesolve(decay, one(), h=5, t1=5, rtol=1e-9, atol=1e-9)
    assert z == pytest.approx(0.00673795, abs=1e-8)


@pytest.mark.parametrize("method", ORDERS)
@pytest.mark.parametrize(("t0", "t1"), [(0, 1), (0.3, -0.4), (0, 1e-9)])
def test_field_is_never_evaluated_outside_the_span(method, t0, t1):
    seen = []

    def field(t, z):
        seen.append(float(t))
        return -0.01 * z

    aca.solve(field, one(), steps_for(method), t0=t0, t1=t1, t_eval=[(t0 + t1) / 2])
    assert min(t0, t1) <= min(seen) <= max(seen) <= max(t0, t1)


def test_nan_trial_step_is_rejected_and_shrunk():
    z0 = one().requires_grad_()
    solution = aca.solve(lambda t, z: -z.sqrt(), z0, TIGHT, h=1.9, t1=1.9)
    solution.z.backward()
    assert solution.stats.rejected
    assert (solution.z.item(), z0.grad.item()) == pytest.approx((0.0025, 0.05), abs=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_blow_up(dtype):
    with pytest.raises(aca.StepSizeError, match="blow up") as caught:
        aca.solve(lambda t, z: z * z, one().to(dtype), t1=2, rtol=1e-6)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.t == pytest.approx(1, abs=1e-3)
    assert error.h < 1e-12
    assert error.stats.nfe_forward > error.stats.accepted > 0


@pytest.mark.parametrize("options", [{}, {"h": 0.1}, {"t0": 5, "t1": 6}, {"method": "dopri8"}])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_field_that_is_never_finite(options, bad):
    with pytest.raises(aca.NonFiniteError):
        aca.solve(lambda t, z: (z[0], z[1] * bad), (one(), one()), options)


def test_fixed_steps_let_nan_through():
    func = Decay(math.nan)
    z = aca.odesolve_adjoint(func, one(), method="rk4", h=0.5)
    z.backward()
    assert z.isnan() and func.a.grad.isnan()  # noqa: PT018


def test_evaluation_limit():
    with pytest.raises(aca.StepLimitError, match=r"stopped at t=.*neval_max=1000.*stiff") as caught:
        aca.solve(lambda t, z: -1e9 * z, one(), neval_max=1000)
    assert caught.value.stats.nfe_forward == 1000


def test_missing_the_tolerance_at_min_step():
    with pytest.raises(aca.StepSizeError, match="min_step"):
        aca.solve(lambda t, z: -1000 * z, one(), t1=0.1, min_step=0.01)


def test_step_limits_and_safety():
    def steps(**options):
        return np.diff(aca.solve(decay, one(), t1=3, rtol=1e-3, **options).stats.step_times)

    assert steps(max_step=0.07).max() <= 0.07 + 1e-12
    assert steps(min_step=0.4)[:-1].min() >= 0.4 - 1e-12
    assert len(steps(safety=0.3)) > len(steps())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_carried_in_single(dtype):
    func, z0 = Decay().to(dtype), one().to(dtype).requires_grad_()
    func.register_forward_pre_hook(lambda _, args: seen.add((args[0].dtype, args[1].dtype)))
    seen = set()
    z = aca.odesolve_adjoint(func, z0, method="euler", h=0.001)
    z.backward()
    assert seen == {(torch.float32, dtype)}
    for value in (z, z0.grad, func.a.grad):
        assert value.dtype == dtype
        assert value.item() == pytest.approx(0.3677, rel=0.01)


def test_repeated_output_times():
    func = Decay()
    z = aca.odesolve_adjoint(func, one(), TIGHT, t_eval=[0, 0.5, 0.5, 1])
    z.sum().backward()
    assert_same(z, torch.exp(-torch.tensor([0, 0.5, 0.5, 1])), 1e-9)
    assert func.a.grad == pytest.approx(math.exp(-0.5) + INV_E)


@pytest.mark.parametrize("method", ORDERS)
def test_output_times_do_not_change_the_steps(method):
    func, z0 = Net(), torch.randn(2, 3)
    plain = aca.solve(func, z0, steps_for(method))
    read = aca.solve(func, z0, steps_for(method), t_eval=np.linspace(0, 1, 23))
    assert read.stats.step_times == plain.stats.step_times
    assert torch.equal(read.z[0], z0)
    assert torch.equal(read.z[-1], plain.z)


@pytest.mark.parametrize(
    ("options", "end"),
    [({"t_eval": [0.2, 0.5]}, 0.5), ({"t_eval": [0.5], "t1": 2}, 2), ({"t_eval": [3], "t1": 2}, 3),
     ({"t_eval": [-1, -2]}, -2), ({"t0": 0.5}, 1), ({"grid": [1, 2, 4]}, 4)],
)  # fmt: skip
def test_where_the_solve_ends(options, end):
    assert aca.solve(decay, one(), options).stats.step_times[-1] == end


def test_float32_output_times_may_round_to_just_outside_the_span():
    times = torch.tensor([0.7, 1.1], dtype=torch.float32)
    solution = aca.solve(decay, one(), t0=0.7, t1=1.1, t_eval=times, method="euler", h=0.1)
    assert solution.stats.accepted == 4
    assert solution.z[0] == 1


def test_only_odesolve_drops_the_axis_of_a_single_time():
    z0 = (torch.ones(2), torch.ones(3))
    options = {"t_eval": [0.5]}
    func = lambda t, z: z  # noqa: E731
    for function in (
        aca.odesolve,
        aca.odesolve_endtime,
        aca.odesolve_adjoint,
        aca.odesolve_adjoint_sym12,
    ):
        assert function(func, z0, options)[1].shape == (3,)
    assert aca.solve(func, z0, options).z[1].shape == (1, 3)
    assert aca.ODEBlock(func, options)(z0)[1].shape == (1, 3)


def test_empty_span():
    z0 = one().requires_grad_()
    z = aca.odesolve_adjoint(Decay(), z0, t0=0.5, t1=0.5)
    z.mul_(1).backward()
    assert (z, z0.grad) == (1, 1)


def test_nested_state_of_mixed_dtypes():
    Pair = collections.namedtuple("Pair", "x v")
    z0 = {
        "pair": Pair(torch.ones(2), torch.zeros(2).float()),
        "rest": [torch.ones(()) + 0j, torch.ones(0)],
    }

    def field(t, z):
        return {"rest": (1j * z["rest"][0], z["rest"][1]), "pair": [z["pair"].v, -z["pair"].x]}

    z = aca.odesolve_adjoint(field, z0, rtol=1e-7, atol=1e-7)
    rest = [torch.tensor(complex(math.cos(1), math.sin(1))), torch.ones(0)]
    pair = Pair(torch.full((2,), math.cos(1)), torch.full((2,), -math.sin(1)).float())
    assert_same(z, {"pair": pair, "rest": rest}, 1e-5)
    assert type(z["pair"]) is Pair and type(z["rest"]) is list  # noqa: PT018


def test_tolerances_per_member_and_per_element():
    def evaluations(**options):
        z0 = (torch.ones(2), torch.ones(2))
        return aca.solve(lambda t, z: (-z[0], -9 * z[1]), z0, options).stats.nfe_forward

    assert evaluations(rtol=(1e-9, 1e-3), atol=0) < evaluations(rtol=(1e-3, 1e-9), atol=0)
    assert evaluations(rtol=torch.tensor([1e-3, 1e-9]), atol=0) > evaluations(atol=0)
    assert evaluations(norm=lambda error: error[0].abs().max()) < evaluations()


def test_zero_elements_with_no_absolute_tolerance():
    z = aca.odesolve(decay, torch.tensor([1.0, 0.0]), rtol=1e-8, atol=0)
    assert_same(z, torch.tensor([INV_E, 0]), 1e-7)


@pytest.mark.parametrize(
    ("result", "came"),
    [
        (None, "None"),
        (torch.ones(3), r"Tensor\[3\]"),
        ((torch.ones(2),), r"\(Tensor\[2\]\)"),
        (1.0, "float"),
    ],
)
def test_wrong_result_is_named(result, came):
    with pytest.raises(aca.OptionError, match=rf"expected Tensor\[2\], but got {came}"):
        aca.solve(lambda t, z: result, torch.ones(2))


def test_complex_result_for_a_real_state():
    with pytest.raises(aca.OptionError, match="Make z0 complex"):
        aca.solve(lambda t, z: 1j * z, one())


@pytest.mark.parametrize("gradient", ["aca", "backprop", "stagewise"])
class TestResultsThatAreNotOurs:
    def test_input_and_constant(self, gradient):
        z0, constant = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
        z = aca.odesolve(lambda t, z: (z[0], constant), (z0, z0), TIGHT, gradient=gradient)
        (z[0] + z[1]).sum().backward()
        assert_same([z0.grad, constant.grad], [torch.full((2,), math.e + 1), torch.ones(2)], 1e-8)
        assert z0.tolist() == constant.tolist() == [1, 1]

    def test_reused_buffer(self, gradient):
        func, buffer = Decay(), torch.zeros(())
        z = aca.odesolve(lambda t, z: buffer.copy_(func(t, z)), one(), TIGHT, gradient=gradient)
        z.backward()
        assert (z.item(), func.a.grad.item()) == pytest.approx((INV_E, INV_E))

    def test_input_written_in_place(self, gradient):
        z0 = one().requires_grad_()
        z = aca.odesolve(lambda t, z: z.neg_(), z0, TIGHT, gradient=gradient)
        z.backward()
        assert (z.item(), z0.item(), z0.grad.item()) == pytest.approx((INV_E, 1, INV_E))

    @pytest.mark.parametrize("late", [lambda z, out: out.copy_(-z), lambda z, out: z.neg_()])
    def test_starting_late_is_loud(self, gradient, late):
        out = torch.zeros(())
        with pytest.raises(aca.SolveError, match="clone"):
            aca.odesolve(
                lambda t, z: late(z, out) if t > 0.5 else -z,
                one(),
                gradient=gradient,
                switches=False,
            )


@pytest.mark.parametrize("method", [*ADAPTIVE, *FIXED])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("compare", [torch.lt, torch.le])
@pytest.mark.parametrize(("t0", "t1"), [(0, 2), (2, 0)])
def test_jump(method, dtype, compare, t0, t1):
    def field(t, z):
        assert 0 < t < 2
        return torch.where(compare(t, 1), 1.0, 2.0).to(z)

    z0 = torch.zeros((), dtype=dtype)
    solution = aca.solve(field, z0, steps_for(method), t0=t0, t1=t1, jump_t=[2, 1, 0, 7])
    assert solution.z == pytest.approx(1.5 * (t1 - t0), abs=1e-5)
    assert solution.stats.rejected == 0


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "h": 0.25}, {"grid": [0, 0.5, 1]}])
def test_steps_land_on_step_t(options):
    times = aca.solve(decay, one(), options, step_t=[0.77, 0.1, 0.5, 3]).stats.step_times
    assert {0.1, 0.5, 0.77} < set(times)
    assert times == sorted(set(times))


def test_callback_sees_every_attempt():
    calls = []
    stats = aca.solve(Decay(-30.0), one(), h=1, callback=lambda *call: calls.append(call)).stats
    accepted = [(t, t + h) for t, h, _, is_accepted in calls if is_accepted]
    assert len(calls) - len(accepted) == stats.rejected > 0
    assert np.allclose(accepted, np.transpose([stats.step_times[:-1], stats.step_times[1:]]))
    assert calls[0][2] == 1


def test_progress_and_print_neval(capsys):
    solution = aca.solve(Decay(), one(), progress=True, print_neval=True)
    solution.z.backward()
    out, err = capsys.readouterr()
    assert str(solution.stats.nfe_forward) in out
    assert "forward: 100%" in err
    assert "backward: 100%" in err


@pytest.mark.parametrize("method", FIXED)
@pytest.mark.parametrize("gradient", ["aca", "backprop"])
def test_fixed_steps_neither_synchronise_nor_leave_the_device(method, gradient):
    func = Net(torch.nn.BatchNorm1d(8)).to("meta")
    z0 = torch.empty(4, 3, device="meta")
    solution = aca.solve(func, z0, method=method, h=0.3, t_eval=[0, 0.5, 1], gradient=gradient)
    assert solution.z.is_meta
    assert solution.z.shape == (3, 4, 3)
    assert solution.z.requires_grad
