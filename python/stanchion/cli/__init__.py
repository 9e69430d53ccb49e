"""The `stanchion` command."""

import io
import os
import sys
import warnings
from contextlib import ExitStack
from importlib.metadata import version
from typing import Annotated

import typer

from stanchion.cli import (
    _editing,
    _embeddings,
    _epidemic,
    _evidence,
    _guard,
    _hallucination,
    _harm,
    _mdp,
    _merging,
    _preferences,
    _reproduce,
    _risk_reward,
    _safety_recovery,
    _saliency,
    _scheduling,
    _shapley,
    _unlearning,
)
from stanchion.cli._outputs import HELD
from stanchion.cli._terminal import print_error, printable
from stanchion.control import NotConvergedError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(_hallucination.detect)
app.command()(_guard.guard)
app.add_typer(_hallucination.group, name="hallucination")
app.add_typer(_harm.group, name="harm")
app.command()(_saliency.saliency)
app.command()(_shapley.shapley)
app.command()(_evidence.evidence)
app.add_typer(_risk_reward.group, name="risk-reward")
app.add_typer(_editing.group, name="edit")
app.command()(_unlearning.unlearn)
app.command()(_safety_recovery.recover)
app.command()(_merging.merge)
app.add_typer(_scheduling.group, name="schedule")
app.add_typer(_embeddings.group, name="embeddings")
app.add_typer(_epidemic.group, name="epidemic")
app.command()(_preferences.preferences)
app.command()(_mdp.mdp)
app.command()(_reproduce.reproduce)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stanchion {version('stanchion')}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Audit, repair, serve and train ML models."""
    HELD.set(context.with_resource(ExitStack()))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal may lack some characters
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(message)}\n"
    try:
        app(prog_name="stanchion")
        return
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError as error:
        message = f"out of memory. {error}"
    except (ValueError, FloatingPointError, ModuleNotFoundError, NotConvergedError) as error:
        message = str(error)
    print_error(message)  # only now, when progress bars have ended their lines
    sys.exit(1)
