"""The table of commands, and how their errors reach the user."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from clique_client._cli.bench.command import bench
from clique_client._cli.doctor.command import doctor
from clique_client._cli.messages import CommandError, say
from clique_client._cli.node import events, health, status
from clique_client._cli.run import run
from clique_client._core.errors import DaemonError, ResourceError

_app = typer.Typer(
    help="Collectives for the processes of a job, on the GPU or the host.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Options end at the first word of CMD, so its own flags reach it with or without `--`.
_app.command(context_settings={"allow_interspersed_args": False})(run)
for _command in (bench, status, events, health, doctor):
    _app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"clique {importlib.metadata.version('clique-daemon')}")
        raise typer.Exit


@_app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """What comes before the command."""


def run_app() -> None:
    """Dispatch `sys.argv`; a `CommandError` becomes one line and its exit status."""
    try:
        _app(prog_name="clique")
    except CommandError as error:
        say(str(error))
        sys.exit(error.status)
    except (DaemonError, ResourceError) as error:
        say(str(error))
        sys.exit(1)
