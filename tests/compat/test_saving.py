"""Saved objects name no private module, and the files of earlier releases still open."""

import copy
import copyreg
import dataclasses
import io
import pickle
from pathlib import Path

import pytest
import torch

import aca
from aca._stats import Stats
from tests.helpers import Decay, TimesTime

SAVED = Path(__file__).parents[1] / "saved"
RALSTON = aca.ButcherTableau([[], [2 / 3]], [1 / 4, 3 / 4], b_error=[-3 / 4, 3 / 4])
PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


class OwnBlock(aca.ODEBlock):
    pass


class OwnTableau(aca.ButcherTableau):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class OwnOptions(aca.Options):
    label: str = ""


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


DUPLICATES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch": lambda value: torch.load(saved(value), weights_only=False),
}
every_duplicate = pytest.mark.parametrize("duplicate", DUPLICATES.values(), ids=list(DUPLICATES))


def modules_named(value, protocol):
    """The modules of this package that unpickling the value looks in."""
    modules = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    assert type(Reader(io.BytesIO(pickle.dumps(value, protocol))).load()) is type(value)
    return {module for module in modules if module.partition(".")[0] == "aca"}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_pickles_name_only_the_package(protocol):
    options = aca.Options(method=RALSTON)
    block = aca.ODEBlock(Decay(), options)
    block(torch.ones(1))
    for value in (RALSTON, options, block, aca.OptionError("bad"), aca.solve):
        assert modules_named(value, protocol) == {"aca"}
    assert modules_named(aca.solve(Decay(), torch.ones(1), dense_output=True), protocol) == {"aca"}
    assert modules_named(aca.StepSizeError("", 0, 1, Stats()), protocol) == {"aca", "aca._stats"}


@every_duplicate
@pytest.mark.parametrize(
    ("block_class", "options_class", "tableau_class"),
    [(aca.ODEBlock, aca.Options, aca.ButcherTableau), (OwnBlock, OwnOptions, OwnTableau)],
)
def test_duplicates_keep_class_and_state(duplicate, block_class, options_class, tableau_class):
    tableau = tableau_class([[]], [1])
    options = options_class(method=tableau, h=0.5)
    block = block_class(Decay(), options)
    assert duplicate(tableau) == tableau
    assert type(duplicate(options)) is options_class
    assert vars(duplicate(options)) == vars(options)
    assert type(duplicate(block)) is block_class
    assert duplicate(block)(torch.ones(())) == 0.25


@every_duplicate
def test_subclass_keeps_its_own_option(duplicate):
    assert duplicate(OwnOptions(label="mine")).label == "mine"


@every_duplicate
def test_error_keeps_its_message_and_attributes(duplicate):
    error = duplicate(aca.StepLimitError("too many", 0.5, 0.1, Stats(accepted=3)))
    assert type(error) is aca.StepLimitError
    assert (str(error), error.t, error.h, error.stats.accepted) == ("too many", 0.5, 0.1, 3)


@pytest.mark.parametrize("duplicate", ["deepcopy", "pickle"])
def test_field_may_refer_back_to_its_block(duplicate):
    block = aca.ODEBlock(Decay())
    block.func.owners = [block]
    other = DUPLICATES[duplicate](block)
    assert other.func.owners[0] is other is not block


def test_options_saved_in_format_1_still_open():
    options = torch.load(SAVED / "options-format-1.pt", weights_only=False)
    expected = aca.Options(
        method=RALSTON,
        t_eval=[0.5, 2],
        rtol=1e-4,
        atol=1e-6,
        max_step=0.25,
        args=(-1.0,),
        checkpoints=3,
    )
    assert vars(options) | {"t_eval": options.t_eval.tolist()} == vars(expected)
    states = (aca.solve(lambda t, z, a: a * z, torch.ones(1), x).z for x in (options, expected))
    assert torch.equal(*states)


@pytest.mark.parametrize("name", ["options-format-2", "block-format-2", "prepared-format-1"])
def test_solve_that_the_third_release_saved_still_runs(name):
    found = torch.load(SAVED / f"{name}.pt", weights_only=False)
    z0 = torch.ones(2)
    solve = {
        aca.Options: lambda: aca.solve(Decay(), z0, found).z,
        aca.ODEBlock: lambda: found(z0),
        aca.Prepared: lambda: found(z0).z,
    }[type(found)]
    assert torch.equal(solve(), aca.solve(Decay(), z0, method=RALSTON, t1=2.0, rtol=1e-5).z)


def test_solution_saved_in_format_1_still_opens():
    solution = torch.load(SAVED / "solution-format-1.pt", weights_only=False)
    assert solution.z.tolist() == [2.25, 2.25]
    assert solution.stats.step_times == [0, 0.5, 1]


@pytest.mark.parametrize("name", ["block", "options", "solution"])
def test_old_and_new_files_open_with_weights_only(name):
    allowed = [aca.ODEBlock, aca.ButcherTableau, aca.Options, aca.Solution, Stats, TimesTime]
    path = SAVED / f"{name}-format-1.pt"
    with torch.serialization.safe_globals(allowed):
        old = torch.load(path, weights_only=True)
        new = torch.load(saved(old), weights_only=True)
    expected = torch.load(path, weights_only=False)
    assert repr(vars(old)) == repr(vars(new)) == repr(vars(expected))


def test_weights_only_still_needs_permission_for_the_field():
    with pytest.raises(pickle.UnpicklingError, match="Decay"):
        torch.load(saved(aca.ODEBlock(Decay())), weights_only=True)


@pytest.mark.parametrize(
    ("kind", "state"), [(aca.Options, {"rtol": 0.1}), (Stats, {"accepted": 2})]
)
def test_what_an_older_file_lacks_takes_its_default(kind, state):
    loaded = kind.__new__(kind)
    loaded.__setstate__(state)
    assert vars(loaded) == vars(kind(**state))


def test_options_of_a_later_format_are_refused():
    state = aca.Options().__getstate__()
    assert state["format"] == 2
    with pytest.raises(ValueError, match="newer aca"):
        aca.Options.__new__(aca.Options).__setstate__(state | {"format": 3})


def test_class_of_a_later_release_is_refused():
    with pytest.raises(ValueError, match="newer aca"):
        pickle.loads(pickle.dumps(aca.Options()).replace(b"Options", b"Unknown"))


def test_dense_solution_of_the_first_release():
    path = Path(__file__).parents[1] / "saved" / "dense-solution-format-1.pt"
    solution = pickle.loads(pickle.dumps(torch.load(path, weights_only=False)))
    assert solution.evaluate(0.5).tolist() == pytest.approx([0.606531] * 2, abs=1e-5)


def decay_of_a_nest(t, z):
    return {"x": (-z["x"][0],)}


def solution_of(kind):
    z0 = {"x": (torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True),)}
    event = {"event": lambda t, z: z["x"][0] - 0.5}
    options = {
        "plain": {},
        "dense": {"dense_output": True},
        "event": event,
        "per_sample": event | {"dense_output": True, "per_sample": True},
    }
    return aca.solve(decay_of_a_nest, z0, options[kind], rtol=1e-8, atol=1e-10, t1=2)


@pytest.mark.parametrize("kind", ["plain", "dense", "event", "per_sample"])
@pytest.mark.parametrize("old_format", [None, 2, 3, 4])
def test_solution_opens_whole_with_the_defaults_of_torch_load(kind, old_format):
    expected = solution = solution_of(kind)
    if old_format:
        solution = torch.load(SAVED / f"solutions-format-{old_format}.pt", weights_only=False)[kind]
    for found in (solution, torch.load(saved(solution))):
        for name in ("t", "z", "z1", "event_t", "event_times", "reached", "failed"):
            torch.testing.assert_close(getattr(found, name), getattr(expected, name))
        assert found.stats.step_times == pytest.approx(expected.stats.step_times)
        if found.event_t is not None:
            for t in (found.event_t, found.event_t.clone()):
                torch.testing.assert_close(found.evaluate(t), expected.z)
        if kind in ("dense", "per_sample"):
            torch.testing.assert_close(found.evaluate([0.1, 0.6]), expected.evaluate([0.1, 0.6]))


def test_last_state_is_saved_and_is_unknown_in_an_older_file_with_outputs():
    solution = aca.solve(Decay(), torch.ones(2), t_eval=[0.5], t1=1, readout=lambda t, z: {"t": t})
    found = torch.load(saved(solution))
    torch.testing.assert_close([found.z, found.z1], [solution.z, solution.z1])
    rebuild, (data,) = copyreg.dispatch_table[aca.Solution](solution)
    del data["z1"]
    assert rebuild(data | {"format": 4}).z1 is None


def test_solution_of_a_later_format_is_refused():
    rebuild, (data,) = copyreg.dispatch_table[aca.Solution](solution_of("plain"))
    with pytest.raises(ValueError, match="newer aca"):
        rebuild(data | {"format": data["format"] + 1})
