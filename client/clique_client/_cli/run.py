"""`clique run`: the command line of the launcher."""

import os
import shutil
import sys
from typing import Annotated

import typer

from clique_client._cli.gpus import find_driver
from clique_client._cli.launcher import DEFAULT_GRACE, launch
from clique_client._cli.messages import USAGE_STATUS, CommandError
from clique_client._cli.options import Mps, Ranks
from clique_client._cli.sessions import NOT_FOUND


def run(
    ranks: Ranks,
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="CMD", help="What every rank runs: a Python file, or any command."),
    ] = None,
    mps: Mps = False,
    replace: Annotated[
        bool,
        typer.Option(
            "--replace",
            help="Make torch's nccl and gloo groups Clique's, by setting CLIQUE_REPLACE.",
        ),
    ] = False,
    share_gpus: Annotated[
        bool,
        typer.Option(
            "--share-gpus",
            help="Assign the ranks to the GPUs round-robin: LOCAL_RANK is the number of a rank's "
            "GPU. Implies --replace.",
        ),
    ] = False,
    grace: Annotated[
        float,
        typer.Option(
            envvar="CLIQUE_GRACE",
            metavar="SECONDS",
            help="How long ranks may go on after one fails, or after a signal to stop. "
            "With 'inf', survivors that regroup run to their end.",
        ),
    ] = DEFAULT_GRACE,
    respawn: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="N",
            help="Start each rank that fails again, up to N times. Its init() then rejoins.",
        ),
    ] = 0,
) -> None:
    """Start N ranks of a command, with torchrun's variables."""
    if not command:
        raise CommandError(
            "no command to run; put one last, as in: clique run -n 2 train.py",
            USAGE_STATUS,
        )
    if not grace >= 0:  # Also refuses NaN.
        raise CommandError(f"--grace must be 0 or more seconds, or inf, not {grace}", USAGE_STATUS)
    if command[0].endswith(".py") and not _runs_by_itself(command[0]):
        if not os.path.isfile(command[0]):
            raise CommandError(f"cannot run {command[0]!r}: not found", NOT_FOUND)
        command = [sys.executable, "-u", "--", *command]  # unbuffered, as under torchrun
    if replace or share_gpus:
        os.environ["CLIQUE_REPLACE"] = os.environ.get("CLIQUE_REPLACE") or "nccl,gloo"
    driver = find_driver() if share_gpus else None
    gpus = driver.gpus if driver else 0
    raise typer.Exit(launch(command, ranks, mps=mps, grace=grace, gpus=gpus, respawn=respawn))


def _runs_by_itself(script: str) -> bool:
    """Whether it is a command on PATH, and no file here."""
    return not os.path.exists(script) and shutil.which(script) is not None
