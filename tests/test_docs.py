"""The code in the README and docs runs, their links lead somewhere, and the reference is whole."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch

import aca
from aca._compile import cache, program
from aca.solvers.methods import NAMES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


@pytest.mark.parametrize("page", list(filter(code_blocks, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, monkeypatch):
    """Inductor is slow to start, so `compile=True` runs the traced graphs as they are."""
    monkeypatch.setattr(
        program, "compile_graph", lambda graph, *_: torch.no_grad()(lambda x: graph(*x))
    )
    run(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(compiles, PAGES)), ids=lambda page: page.name)
def test_code_runs_with_inductor(page):
    run(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_reference_has_every_name_option_and_method():
    text = (ROOT / "docs" / "reference.md").read_text().lower()
    names = [*aca.__all__, *(field.name for field in dataclasses.fields(aca.Options)), *NAMES]
    assert [name for name in names if not re.search(rf"`{name.lower()}[`(]", text)] == []
