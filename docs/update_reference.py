"""Fill the generated parts of reference.md from the docstrings: `python -m docs.update_reference`.

A part lies between `<!-- generated: KIND NAME... -->` and `<!-- end -->`. KIND is a key of
`_WRITERS`, and the names are its arguments. The rest of the page is left as it is.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import aca
from aca._stats import Stats

PAGE = Path(__file__).with_name("reference.md")

_PART = re.compile(r"(<!-- generated: ([^>]*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def updated(page: str) -> str:
    """The text of the page, with every generated part written afresh."""

    def fill(part: re.Match[str]) -> str:
        kind, *names = part[2].split()
        return f"{part[1]}\n{_WRITERS[kind](*names)}\n\n{part[3]}"

    return _PART.sub(fill, page)


def _find(name: str) -> Any:
    return Stats if name == "Stats" else attrgetter(name)(aca)


def _section(name: str, title: str) -> str:
    """The indented lines under a heading of the docstring, such as "Args"."""
    found = re.search(rf"^{title}:\n((?: .*\n?)+)", _docstring(name), re.MULTILINE)
    if found is None:
        raise ValueError(f"The docstring of {name} has no section {title!r}.")
    return found[1]


def _docstring(name: str) -> str:
    """As Markdown, in which a star outside backticks, as in (T, *S), would start italics."""
    text = inspect.getdoc(_find(name)) or ""
    return re.sub(r"(`[^`]*`)|(?<=, )\*", lambda found: found[1] or r"\*", text)


def _entries(name: str, title: str) -> dict[str, str]:
    """The "name: text" entries of a section."""
    return dict(re.findall(r"^ {4}(\S+): (.*(?:\n {8}.*)*)", _section(name, title), re.MULTILINE))


def _summary(name: str) -> str:
    """The paragraphs before the docstring's first section."""
    return re.split(r"\n\n\w+:\n", _docstring(name))[0]


def _literal(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)


def _signature(name: str) -> str:
    parameters = inspect.signature(_find(name)).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    text = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))
    return f"`{name}{text}`"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(x.split()).replace("|", r"\|") for x in cells) + " |"

    return "\n".join([line(head), "|---" * len(head) + "|", *map(line, rows)])


def _described(head: str, name: str, title: str) -> str:
    return _table([head, "meaning"], ((f"`{k}`", v) for k, v in _entries(name, title).items()))


def _functions(*names: str) -> str:
    def entry(name: str) -> str:
        text = f"{_summary(name)} **Returns:** {_section(name, 'Returns')}"
        return f"- {_signature(name)}\n\n  {' '.join(text.split())}"

    return "\n\n".join(map(entry, names))


def _options(*names: str) -> str:
    meanings, parameters = _entries("Options", "Args"), inspect.signature(aca.Options).parameters

    def row(name: str) -> list[str]:
        default = parameters[name].default
        return [f"`{name}`", "" if default is None else f"`{_literal(default)}`", meanings[name]]

    return _table(["option", "default", "meaning"], map(row, names))


def _errors(*names: str) -> str:
    rows = ((f"`{x}`", f"`{_find(x).__base__.__name__}`", _summary(x)) for x in names)
    return _table(["error", "is a", "meaning"], rows)


_WRITERS: dict[str, Callable[..., str]] = {
    "summary": _summary,
    "class": lambda name: f"{_signature(name)}\n\n{_summary(name)}",
    "arguments": lambda name: _described("argument", name, "Args"),
    "attributes": lambda name: _described("attribute", name, "Attributes"),
    "functions": _functions,
    "options": _options,
    "errors": _errors,
}

if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
