"""The docs' code runs, their links lead somewhere, and the reference is current."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch

import aca
from aca._compile import cache
from aca._compile.inductor import program
from aca.solvers.methods import NAMES, named_stepper
from docs import update_reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = update_reference.PAGE.read_text(encoding="utf-8")


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(page):
    names = {"__name__": "docs"}
    for block in code_blocks(page):
        exec(compile(block, str(page), "exec"), names)


def compiles(page):
    return any("compile=True" in block for block in code_blocks(page))


def anchors(page):
    """The names that GitHub gives to the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(program, "CACHE", cache.GraphCache())


def as_case(page):
    marks = [pytest.mark.slow] if page.name == "stiff.md" else []
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if code_blocks(page)])
def test_code_runs(page, monkeypatch):
    """Inductor is slow to start, so `compile=True` runs the traced graphs as they are."""
    monkeypatch.setattr(
        program, "compile_graph", lambda graph, *_: torch.no_grad()(lambda x: graph(*x))
    )
    run(page)


@pytest.mark.compiles
@pytest.mark.parametrize("page", list(filter(compiles, PAGES)), ids=lambda page: page.name)
def test_code_runs_with_inductor(page):
    run(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_reference_agrees_with_the_docstrings():
    assert update_reference.updated(REFERENCE) == REFERENCE, "run python -m docs.update_reference"


def test_reference_has_every_name():
    assert [name for name in aca.__all__ if not re.search(rf"[`.]{name}[`(]", REFERENCE)] == []


def test_reference_has_every_option_once():
    listed = " ".join(re.findall(r"generated: options (.*) -->", REFERENCE)).split()
    assert sorted(listed) == sorted(field.name for field in dataclasses.fields(aca.Options))


def test_reference_has_every_method_with_its_aliases():
    rows = re.findall(r"^\| (`.*)\| (fixed|adaptive) \|", REFERENCE, re.MULTILINE)
    listed = []
    for cells, steps in rows:
        names = re.findall(r"`(\w+)`", cells.lower())
        (stepper,) = {id(x): x for x in map(named_stepper, names)}.values()
        assert (stepper.error_order is None) == (steps == "fixed")
        listed += names
    assert sorted(listed) == sorted(NAMES)
