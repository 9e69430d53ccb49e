"""What a release promises. After an addition: python -m tests.test_public_surface"""

import inspect
from pathlib import Path

import typer

from docs import build_api
from stanchion.cli import app

RECORD = Path(__file__).parent / "fixtures" / "public_surface.txt"


def python_lines():
    """A line for each name, parameter and field, so that an addition removes no line."""
    for module, name, value in build_api.entries():
        yield (path := f"{module.__name__}.{name}")
        if build_api.signature(value):
            parameters = inspect.signature(value).parameters.values()
            for place, each in enumerate(p for p in parameters if p.name != "self"):
                where = "keyword" if each.kind == each.KEYWORD_ONLY else place
                default = "" if each.default is each.empty else f" = {each.default!r}"
                yield from [f"{path}({each.name}: {where}{default})"] * (each.name[0] != "_")


def command_lines(command, path):
    yield path
    for place, each in enumerate(command.params):
        names = "/".join(each.opts + each.secondary_opts) if each.opts[0][0] == "-" else f"#{place}"
        yield f"{path} {names}{'' if each.required else f' = {each.default}'}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(inner, f"{path} {name}")


def surface():
    return [
        *map(build_api.without_addresses, python_lines()),
        *command_lines(typer.main.get_command(app), "stanchion"),
    ]


def test_nothing_public_is_removed_or_changed():
    assert not set(RECORD.read_text("utf-8").splitlines()) - set(surface())


def test_additions_are_recorded():
    assert not set(surface()) - set(RECORD.read_text("utf-8").splitlines())


def test_the_reference_is_current():
    assert build_api.PAGE.read_text("utf-8") == build_api.page(), "run python docs/build_api.py"


if __name__ == "__main__":
    # Old lines stay, so that recording an addition cannot hide a break.
    lines = {*RECORD.read_text("utf-8").splitlines(), *surface()}
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)), "utf-8")
