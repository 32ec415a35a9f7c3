"""What `help`, `inspect` and `typing` tell a user about each public name."""

import dataclasses
import doctest
import inspect
import pydoc
import re
import typing

import pytest

import aca
from aca._stats import Stats

PUBLIC = {
    **{name: getattr(aca, name) for name in aca.__all__},
    "Solution.evaluate": aca.Solution.evaluate,
    "ODEBlock.forward": aca.ODEBlock.forward,
    "Stats": Stats,
}
every_name = pytest.mark.parametrize("name", PUBLIC)


def described(text):
    """The names that begin an entry, as in "    rtol: The relative tolerance."."""
    return set(re.findall(r"^[ |]+\*{0,2}(\w+): \w", text, re.MULTILINE))


def section(public, title):
    found = re.search(rf"^{title}:\n((?: .*\n?)+)", inspect.getdoc(public), re.MULTILINE)
    return found[1] if found else ""


def parameters(public):
    if inspect.isclass(public):
        if "__init__" not in vars(public):
            return set()
        public = public.__init__
    names = inspect.signature(public).parameters
    return {name for name in names if name != "self" and not name.startswith("_")}


@every_name
def test_example_runs(name):
    example = doctest.DocTestParser().get_doctest(
        section(PUBLIC[name], "Example"), {"__name__": "example"}, name, None, None
    )
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert attempted, "there is no example"
    assert not failed, "".join(report)


@every_name
def test_parameters_and_result_are_described(name):
    public = PUBLIC[name]
    assert described(section(public, "Args") or section(public, "Attributes")) == parameters(public)
    if not inspect.isclass(public):
        assert section(public, "Returns")
        assert section(public, "Raises")


@pytest.mark.parametrize("kind", [aca.Options, aca.Solution, Stats])
def test_help_describes_every_field(kind):
    text = pydoc.render_doc(kind, renderer=pydoc.plaintext)
    names = {field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")}
    assert names - described(text) == set()


@every_name
def test_source_is_found(name):
    public = PUBLIC[name]
    assert re.search(rf"(class|def) {public.__name__}\b", inspect.getsource(public))


@every_name
def test_type_hints_resolve(name):
    public = PUBLIC[name]
    hints = typing.get_type_hints(public)
    if dataclasses.is_dataclass(public):
        assert list(hints) == [field.name for field in dataclasses.fields(public)]
    else:
        call = public.__init__ if inspect.isclass(public) else public
        assert parameters(public) <= typing.get_type_hints(call).keys()
