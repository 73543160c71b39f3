"""Write api.md from the docstrings of the public names: `python docs/build_api.py`."""

import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, get_origin

PAGE = Path(__file__).with_name("api.md")
PACKAGES = ("dmeta", "dmeta_logic", "dmeta_circuit", "dmeta_automaton", "dmeta_functions")
# Methods that only the runtime calls.
INTERNAL = {
    "build_process_evaluator",
    "describe",
    "evaluate_outputs",
    "evaluator",
    "fingerprint",
    "needs_python",
}


def get_public_names(module: ModuleType) -> list[str]:
    if hasattr(module, "__all__"):
        return sorted(module.__all__, key=str.lower)
    defined = (
        name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
    )
    return [name for name in defined if not name.startswith("_")]


def format_signature(value: Any) -> str:
    """Return the parameters and their defaults, without annotations."""
    try:
        parameters = inspect.signature(getattr(value, "py_func", value)).parameters.values()
    except TypeError, ValueError:
        return ""
    unannotated = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r"<function (\S+) at \w+>", r"\1", str(inspect.Signature(unannotated)))


def format_docstring(value: Any) -> str:
    """Turn a docstring into Markdown: examples are fenced, and arguments become a list."""
    paragraphs = inspect.cleandoc(value.__doc__ or "").split("\n\n")
    for i, paragraph in enumerate(paragraphs):
        if paragraph.startswith(">>>"):
            paragraphs[i] = f"```pycon\n{paragraph}\n```"
        elif paragraph.startswith("Args:\n"):
            paragraphs[i] = re.sub(r"(?m)^    ([*\w]+):", r"- `\1`:", paragraph.removeprefix("Args:\n"))
    return "\n\n".join(paragraphs)


def format_members(cls: type) -> Iterator[str]:
    """List the documented methods and properties that a class adds to its public bases."""
    public_bases = [
        base
        for base in cls.__mro__[1:]
        if base.__name__ in get_public_names(importlib.import_module("dmeta"))
    ]
    for name, member in vars(cls).items():
        if name.startswith("_") or name in INTERNAL or any(hasattr(base, name) for base in public_bases):
            continue
        is_property = isinstance(member, property | functools.cached_property)
        if (is_property or inspect.isfunction(getattr(member, "__func__", member))) and member.__doc__:
            call = "" if is_property else format_signature(getattr(cls, name))
            yield f"- `{name}{call}`: {' '.join(format_docstring(member).split('```')[0].split())}"


def format_module(path: str, module: ModuleType) -> Iterator[str]:
    yield f"## {path}\n\n{format_docstring(module)}"
    values = {name: getattr(module, name) for name in get_public_names(module)}
    if constants := [name for name, t in values.items() if isinstance(t, int | tuple) or get_origin(t)]:
        yield f"Constants and types: {', '.join(f'`{name}`' for name in constants)}."
    for name, value in values.items():
        if callable(value) and name not in constants:
            yield f"### {path}.{name}\n\n`{name}{format_signature(value)}`"
            if not (value.__doc__ or "").startswith(f"{name}("):  # the docstring that dataclasses generate
                yield format_docstring(value)
        if inspect.isclass(value):
            yield "\n".join(format_members(value))
    for name, value in values.items():
        if inspect.ismodule(value):
            yield from format_module(f"{path}.{name}", value)


def build_page() -> str:
    links = " · ".join(f"[{name}](#{name})" for name in PACKAGES)
    parts = [
        "# API reference",
        f"{links}\n\n`python docs/build_api.py` writes this page from the docstrings.",
    ]
    for name in PACKAGES:
        parts += format_module(name, importlib.import_module(name))
    parts += format_module("dmeta.cli", importlib.import_module("dmeta.cli"))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
