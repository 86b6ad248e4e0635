"""Options that more than one command takes."""

from typing import Annotated

import typer

_MAX_RANKS = 64

Ranks = Annotated[
    int,
    typer.Option("-n", "--ranks", min=1, max=_MAX_RANKS, metavar="N", help="Number of ranks."),
]
Mps = Annotated[
    bool,
    typer.Option(
        "--mps", help="Give the ranks a private MPS server, so that they share a GPU at full speed."
    ),
]
