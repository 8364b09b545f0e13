"""Writes docs/api.md from the docstrings of the public interface. Run it with `make docs`."""

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import latentcache

PAGE = Path(__file__).parents[1] / "docs/api.md"
SECTIONS = {
    "Making a cache": "inspect Inspection encode import_latents BuildResult report Report",
    "Reading a cache": "open Cache ClipInfo LiveEncoder export ExportResult",
    "Sampling": "Window Goal Clip Text Task Label Samples mix Mixture Batches SampleDataset Stats",
    "Keeping a cache": "status Status verify Verification drop gc GcResult",
    "Sharing a cache": "push pull TransferResult",
    "Bundles": "save_bundle load_bundle Runner Finding check_bundle build_bundle BundleReport",
    "Errors": "LatentCacheError UsageError NotFoundError SourceError EncoderError CacheError "
    "MismatchError BundleError LatentCacheWarning",
    "Plugins": "sources.Source sources.Episode sources.Location sources.EpisodeData "
    "sources.FramesInfo sources.open_source encoders.Family encoders.Checkpoint "
    "encoders.Geometry layouts.Imported",
}
MADE_BY_USERS = {"Window", "Goal", "Clip", "Text", "Task", "Label", "Stats"}
"""The classes whose constructors are public. Users get all others from a function."""
INTRODUCTION = """\
# API reference

<!-- `make docs` writes this page from the docstrings. Edit those, not this file. -->

Use this page to look up a function's parameters or a result's attributes. If you are new here,
read the [quick start](quickstart.md) first. The [glossary](glossary.md) defines the terms.

The examples assume `import latentcache as lc`, `import numpy as np` and `import torch`. They use
the quick start's dataset `data`, its cache `cache` and a bundle `ship`. Some use a cache of video
clips `video-cache`, a cache of labelled samples `beliefs`, or another script's files in `latents`.

Wherever a parameter takes a dict or a list, any `Mapping` or `Sequence` will do, such as Hydra's
configs. The type `Json` is a dict of JSON values, and `Array` is a NumPy array. In a shape, `B` is
the batch size and `D` is the number of features that the encoder gives.
"""


def find(name: str) -> Any:
    """Return the public object with a name such as `encode` or `sources.Source`."""
    package, _, last = name.rpartition(".")
    return getattr(import_module(f"latentcache.{package}") if package else latentcache, last)


def split_docstring(docstring: str | None) -> dict[str, str]:
    """Return a docstring's sections by their titles. The opening text has the title ""."""
    opening, *rest = re.split(
        r"^(Args|Returns|Yields|Raises|Example):\n", docstring or "", flags=re.M
    )
    bodies = (textwrap.dedent(body).strip("\n") for body in rest[1::2])
    return {"": opening.strip()} | dict(zip(rest[::2], bodies, strict=True))


def entries(section: str) -> dict[str, str]:
    """Return the text for each name in an `Args:` or `Raises:` section."""
    pairs = re.findall(r"^\**([\w.]+): (.*(?:\n +.*)*)", section, re.M)
    return {name: " ".join(words.split()) for name, words in pairs}


def methods(cls: type) -> dict[str, Any]:
    """Return a class's public methods and properties, in the order of its source."""
    ours = [base for base in cls.__mro__[::-1] if base.__module__.startswith("latentcache")]
    names = (
        node.name
        for base in ours
        for node in _definition(base).body
        if isinstance(node, ast.FunctionDef)
    )
    return {name: getattr(cls, name) for name in names if name == "__call__" or name[0] != "_"}


def attributes(cls: type) -> Iterator[tuple[str, str, str]]:
    """Yield the name, type and docstring of each public attribute that a class declares."""
    for node, after in itertools.pairwise([*_definition(cls).body, None]):
        if isinstance(node, ast.AnnAssign) and (name := ast.unparse(node.target))[0] != "_":
            docstring = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""
            yield name, ast.unparse(node.annotation).replace("'", ""), inspect.cleandoc(docstring)


def parameters(function: Any) -> list[inspect.Parameter]:
    """Return a function's parameters, without `self` and without annotations."""
    found = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def _definition(cls: type) -> Any:
    return ast.parse(inspect.getsource(cls)).body[0]


def _wrap(words: str, indent: str = "") -> str:
    """Wrap text at 100 columns, but not within a piece of `code`."""
    joined = re.sub(r"`[^`]+`", lambda code: code[0].replace(" ", "\0"), words)
    return textwrap.fill(
        joined, 100, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    ).replace("\0", " ")


def _attribute(label: str, docstring: str) -> str:
    """Return an attribute's list item, which keeps its docstring's paragraphs and lists."""
    paragraphs = []
    for paragraph in f"- {label}: {docstring}".split("\n\n"):
        indent = "  " if paragraphs else ""
        items = (" ".join(item.split()) for item in re.split(r"\n(?=- )", paragraph))
        lines = (_wrap(indent + item, indent + "  " * item.startswith("- ")) for item in items)
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)


def _signature(name: str, function: Any) -> str:
    call = f"{name}{inspect.Signature(parameters(function))}".replace("'", '"')
    return f"```text\n{_wrap(call, '    ')}\n```"


def _paragraphs(docstring: str | None) -> Iterator[str]:
    for title, body in split_docstring(docstring).items():
        if title in ("Args", "Raises"):
            lines = (_wrap(f"- `{name}`: {words}", "  ") for name, words in entries(body).items())
            yield "**Parameters**" if title == "Args" else "**Raises**"
            yield "\n".join(lines)
        elif title == "Example":
            yield f"```python\n{body}\n```"
        else:
            yield _wrap(f"**{title}:** {' '.join(body.split())}") if title else body


def _heading(name: str) -> str:
    """Anchors ignore case, so a result such as `Status` needs more than its function's name."""
    is_result = name[0].isupper() and name.lower() in latentcache.__all__
    return f"The result `{name}`" if is_result else f"`{name}`"


def _anchor(name: str) -> str:
    return re.sub(r"[`.]", "", _heading(name)).lower().replace(" ", "-")


def _describe(name: str) -> Iterator[str]:
    found = find(name)
    full_name = f"latentcache.{name}" if "." in name else f"lc.{name}"
    yield f"### {_heading(name)}"
    if inspect.isfunction(found) or name in MADE_BY_USERS:
        yield _signature(full_name, found)
    yield from _paragraphs(inspect.getdoc(found))
    if not inspect.isclass(found):
        return
    members = methods(found)
    described = [] if name in MADE_BY_USERS else list(attributes(found))
    lines = [_attribute(f"`{each}` (`{kind}`)", words) for each, kind, words in described]
    for member, value in members.items():
        if not callable(value):
            lines.append(_attribute(f"`{member}`", str(inspect.getdoc(value))))
    if lines:
        yield "**Attributes**"
        yield "\n".join(lines)
    for member, value in members.items():
        if callable(value):
            yield f"#### `{found.__name__}.{member}`"
            yield _signature(f"{found.__name__}.{member}", value)
            yield from _paragraphs(inspect.getdoc(value))


def render() -> str:
    """Return the text of docs/api.md."""
    contents, paragraphs = [], []
    for title, names in SECTIONS.items():
        links = (f"[`{name}`](#{_anchor(name)})" for name in names.split())
        contents.append(f"| {title} | {', '.join(links)} |")
        paragraphs += [f"## {title}", *itertools.chain(*map(_describe, names.split()))]
    table = "\n".join(["| Topic | Names |", "|---|---|", *contents])
    return "\n\n".join([INTRODUCTION.rstrip(), table, *paragraphs]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
