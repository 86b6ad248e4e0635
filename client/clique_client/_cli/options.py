"""Options that more than one command takes."""

from typing import Annotated

import typer

from clique_proto.layout import MAX_RANKS

Ranks = Annotated[
    int,
    typer.Option("-n", "--ranks", min=1, max=MAX_RANKS, metavar="N", help="Number of ranks."),
]
Mps = Annotated[
    bool,
    typer.Option(
        "--mps", help="Give the ranks a private MPS server, so that they share a GPU at full speed."
    ),
]
Directory = Annotated[
    str | None,
    typer.Option("--dir", envvar="CLIQUE_DIR", metavar="DIR", help="The daemon's directory."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
