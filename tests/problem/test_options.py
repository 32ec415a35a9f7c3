"""Bad calls, the forms that options take, and the public names."""

import dataclasses
import math
import warnings

import pytest
import torch

import aca
from aca._options import Overrides, budget_bytes


def never(t, z):
    pytest.fail("a bad call must be refused before the field runs")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rtoll": 1}, "Unknown option 'rtoll'. Did you mean 'rtol'"),
        ({"method": "dopri"}, "method must be .* Did you mean 'dopri"),
        ({"method": ["rk4"]}, "method must be"),
        ({"gradient": "backprob"}, "Did you mean 'backprop'"),
        ({"method": "rk4"}, "needs h or grid"),
        ({"h": 0}, "h must be .* but is 0"),
        ({"method": "euler", "h": 1e-3, "t0": 1e16, "t1": 2e16}, "h must be large enough"),
        ({"h": math.nan}, "h must be"),
        ({"rtol": -1}, "rtol must be .* but is -1"),
        ({"rtol": "1e-3"}, "rtol must be"),
        ({"method": "rk4", "h": 1, "rtol": -1}, "rtol must be"),
        ({"atol": torch.ones(3)}, "atol must broadcast"),
        ({"atol": (1e-3, 1e-3)}, "atol must be"),
        ({"rtol": 0, "atol": 0}, "both 0"),
        ({"t0": math.nan}, "t0 must be finite"),
        ({"t1": math.inf}, "t1 must be finite"),
        ({"t1": torch.ones(2)}, "t1 must be a number"),
        ({"t1": "1"}, "t1 must be real"),
        ({"t_eval": [0.5, 0.2, 1]}, "t_eval must be increasing"),
        ({"t_eval": [-1, 1]}, "t_eval must be increasing times from t0=0"),
        ({"t_eval": [-1], "t1": 1}, "t_eval must be increasing"),
        ({"t_eval": [0, math.nan]}, "t_eval must be finite"),
        ({"t_eval": []}, "at least one"),
        ({"t_eval": torch.ones(2, 2)}, "one dimension"),
        ({"grid": [0, 1, 1]}, "strictly"),
        ({"grid": [0, 1], "t1": 2}, "t1 must be left out, or equal to that end of grid"),
        ({"grid": [0, 1], "t_eval": [2]}, "within grid"),
        ({"grid": [0, 1], "h": 0.1}, "h and grid"),
        ({"safety": 0}, "safety must be"),
        ({"min_step": 1, "max_step": 0.5}, "min_step=1 is above max_step"),
        ({"neval_max": 0}, "neval_max must be"),
        ({"checkpoints": 0}, "checkpoints must be"),
        ({"checkpoints": 2.5}, "checkpoints must be"),
        ({"checkpoints": True}, "checkpoints must be"),
        ({"checkpoints": 2, "gradient": "backprop"}, "backprop' and checkpoints"),
        ({"gradient": "reversible"}, "'alf' or 'alf_fixed' with gradient='reversible'"),
        ({"memory_budget": "lots"}, "memory_budget must be"),
        ({"memory_budget": "1GB", "checkpoints": 2}, "memory_budget and checkpoints"),
        ({"memory_budget": "1GB", "gradient": "aca"}, "memory_budget and gradient"),
        ({"compile": True, "gradient": "stagewise"}, "stagewise' and compile"),
        ({"args": torch.ones(2)}, "args must be a tuple"),
        ({"callback": 3}, "callback must be callable"),
        ({"progress": "yes"}, "True or False"),
        ({"process_group": 0}, "ProcessGroup"),
        ({"return_solver": True}, r"aca\.solve\("),
    ],
)
def test_bad_option(options, message):
    with pytest.raises(aca.OptionError, match=message):
        aca.odesolve_adjoint(never, torch.ones(2), options)


@pytest.mark.parametrize("z0", [torch.ones(2, dtype=torch.long), 1.0, (), {"a": None}])
def test_bad_state(z0):
    with pytest.raises(aca.OptionError, match="z0 must be"):
        aca.solve(never, z0)


@pytest.mark.parametrize("options", [{"method": "euler", "h": 0.5}, {"grid": [0, 1]}])
def test_step_control_on_fixed_steps_warns_at_the_call(options):
    with pytest.warns(UserWarning, match="no effect: rtol, max_step") as caught:
        aca.solve(lambda t, z: z, torch.ones(2), options, rtol=1e-5, max_step=1)
    assert caught[0].filename == __file__


def test_keys_of_the_papers_packages_and_none_change_nothing():
    options = {
        "method": "Dopri5", "h": None, "t_eval": None, "rtol": None, "print_neval": False,
        "print_direction": False, "print_time": False, "step_dif_ratio": 1e-3,
        "regenerate_graph": True, "delete_graph": True, "interpolation_method": "cubic",
        "return_solver": False,
    }  # fmt: skip
    before = dict(options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        z = aca.odesolve_adjoint(lambda t, z: z, torch.ones(2), options, t1=2)
    assert torch.equal(z, aca.solve(lambda t, z: z, torch.ones(2), t1=2).z)
    assert options == before


def test_options_object_is_frozen_and_can_be_overridden():
    options = aca.Options(method="euler", h=0.5)
    assert aca.solve(lambda t, z: z, torch.ones(()), options).z == 2.25
    assert aca.solve(lambda t, z: z, torch.ones(()), options, h=1).z == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.h = 1


def test_editors_are_told_of_every_option():
    assert list(Overrides.__annotations__) == [f.name for f in dataclasses.fields(aca.Options)]


@pytest.mark.parametrize(
    ("text", "size"),
    [("500MB", 500e6), ("1.5 gb", 1.5e9), ("2kB", 2000), ("12MiB", 12 * 2**20), ("1 KIB", 1024),
     ("1gib", 2**30), (4096, 4096), ("0MB", None), ("MB", None), (-1, None), ("1 TB", None)],
)  # fmt: skip
def test_budget_units(text, size):
    assert budget_bytes(text) == size


def test_only_the_documented_names_are_public():
    assert {name for name in dir(aca) if not name.startswith("_")} == {*aca.__all__, "solvers"}
