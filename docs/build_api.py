"""Writes api.md from the docstrings: python docs/build_api.py"""

import importlib
import inspect
import pkgutil
import re
from functools import cached_property
from pathlib import Path

import stanchion

PAGE = Path(__file__).with_name("api.md")
GROUPS = ("audit", "control", "repair", "serve", "train")
# These import a framework, and so are not part of their method's own exports.
PLUG_INS = ("audit.hallucination.langchain", "audit.harm.inspect", "serve.scheduling.transformers")


def public_modules():
    methods = [
        f"{group}.{each.name}"
        for group in GROUPS
        for each in pkgutil.iter_modules([str(Path(stanchion.__file__).with_name(group))])
        if not each.name.startswith("_")
    ]
    names = ["ops", *sorted(["control", *methods, *PLUG_INS])]
    return [stanchion, *(importlib.import_module(f"stanchion.{name}") for name in names)]


def members(kind):
    """Its own public methods and properties, and those of bases that are ours."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("stanchion"):
            found |= vars(base)
    kinds = (property, cached_property, classmethod, staticmethod)
    return {
        name: getattr(kind, name)
        for name, value in found.items()
        if (name == "__call__" or not name.startswith("_"))
        and (inspect.isfunction(value) or isinstance(value, kinds))
    }


def signature(value):
    """Without annotations, whose text differs between versions of Python."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return ""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return without_addresses(str(inspect.Signature(parameters)))


def without_addresses(text):
    return re.sub(r"<(?:function|class|built-in method) '?([\w.]+).*?>", r"\1", text)


def entries():
    """The module, the name and the value of all that is public."""
    for module in public_modules():
        for name in module.__all__:
            yield module, name, (value := getattr(module, name))
            for member, inner in members(value).items() if inspect.isclass(value) else ():
                yield module, f"{name}.{member}", inner


def _docstring(name, value):
    is_ours = callable(value) or isinstance(value, property | cached_property)
    text = inspect.cleandoc(value.__doc__ or "") if is_ours else ""
    return "" if text.startswith(f"{name}(") else text  # a dataclass writes one for itself


def page():
    lines, current = (
        ["# API reference\n\nBuilt from the docstrings by `python docs/build_api.py`."],
        None,
    )
    for module, name, value in entries():
        if module is not current:
            lines.append(f"## {module.__name__}\n\n{inspect.getdoc(current := module)}")
        summary, _, details = _docstring(name, value).partition("\n\n")
        lines.append(f"**`{name}{signature(value)}`** {' '.join(summary.split())}".rstrip())
        lines += [f"```text\n{details}\n```"] * bool(details)
    return "\n\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
