"""The code in the README and docs runs, their links lead somewhere, and the reference is whole."""

import dataclasses
import re
from pathlib import Path

import pytest

import aca
from aca.solvers.methods import NAMES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(code_blocks, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "docs"}
    for block in code_blocks(page):
        exec(compile(block, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_reference_has_every_name_option_and_method():
    text = (ROOT / "docs" / "reference.md").read_text().lower()
    names = [*aca.__all__, *(field.name for field in dataclasses.fields(aca.Options)), *NAMES]
    assert [name for name in names if not re.search(rf"`{name.lower()}[`(]", text)] == []
