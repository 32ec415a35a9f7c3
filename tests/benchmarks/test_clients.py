"""Short solves as real code has them: the gradient is right, and the checks add few calls."""

import pytest
import torch
import torchdiffeq

import aca
from benchmarks import clients
from benchmarks.__main__ import main
from benchmarks.contest import counting_calls

CPU = torch.device("cpu")


def counted(name, library, function):
    """The gradient, and the calls in both passes."""
    client = clients.build(name, CPU)
    calls = torch.zeros(()).numpy()  # which no trial can undo
    client.module.register_forward_pre_hook(lambda *_: calls.fill(calls + 1))
    return clients.gradient(client, library, function), int(calls)


@pytest.mark.parametrize("function", clients.LIMITS)
@pytest.mark.parametrize("name", clients.CLIENTS)
@pytest.mark.mostly_slow(5)
def test_gradient_is_torchdiffeqs_for_few_more_calls(name, function, monkeypatch):
    _, calls = counted(name, aca, function)
    _, their_calls = counted(name, torchdiffeq, function)
    assert calls <= their_calls + 60
    for tolerances in ("TOLERANCES", "_FLOW_TOLERANCES"):
        monkeypatch.setattr(clients, tolerances, {"rtol": 1e-6, "atol": 1e-6})
    ours, _ = counted(name, aca, function)
    reference, _ = counted(name, torchdiffeq, "odeint_adjoint")
    assert (ours - reference).norm() < 0.01 * reference.norm()


@pytest.mark.parametrize("name", ["a network that reads t", "a flow with a learned end"])
def test_odeint_makes_no_call_in_the_backward_pass(name):
    client = clients.build(name, CPU)
    loss = client.loss(aca, "odeint")
    with counting_calls(client.module) as counter:
        loss.backward()
    assert counter.calls == 0


def test_the_study_has_a_verdict_for_each_function(tmp_path, monkeypatch):
    monkeypatch.setattr(clients, "CLIENTS", {"a network": clients.network})
    main(["--studies", "clients", "--repeats", "1", "--out", str(tmp_path)])
    rows = [x for x in (tmp_path / "clients.md").read_text().splitlines() if "a network" in x]
    assert len(rows) == 2
    assert all("met" in row or "MISSED" in row for row in rows)
