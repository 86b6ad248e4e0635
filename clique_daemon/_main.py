"""The `cliqued` command."""

import fcntl
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from clique_daemon._servers.settings import Address, Settings
from clique_daemon._servers.systemd import set_up_logging
from clique_daemon._state.limits import Limits
from clique_proto.lease import EXIT_TRY_AGAIN, SYSTEM_DIR

# Plain text, because its errors go to logs, of which a rank reports the last line.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def cliqued(
    directory: Annotated[
        Path, typer.Option("--dir", envvar="CLIQUE_DIR", help="Where to put the sockets.")
    ] = Path(SYSTEM_DIR),
    idle_exit: Annotated[
        float,
        typer.Option(
            envvar="CLIQUE_IDLE_EXIT",
            min=0,
            help="Exit after this many seconds without a client; 0 is never.",
        ),
    ] = 0,
    detach: Annotated[
        bool,
        typer.Option(envvar="CLIQUE_DETACH", help="Go to the background once serving."),
    ] = False,
    health_address: Annotated[
        str,
        typer.Option(
            envvar="CLIQUE_HEALTH_ADDRESS",
            metavar="HOST:PORT",
            help="Also answer gRPC health probes here, and nothing else.",
        ),
    ] = "",
    metrics_address: Annotated[
        str,
        typer.Option(
            envvar="CLIQUE_METRICS_ADDRESS", metavar="HOST:PORT", help="Serve Prometheus metrics."
        ),
    ] = "",
    stall_seconds: Annotated[
        float,
        typer.Option(
            envvar="CLIQUE_STALL_SECONDS", min=0.1, help="Report a wait this long as a stall."
        ),
    ] = 30,
    max_cliques: Annotated[
        int, typer.Option(envvar="CLIQUE_MAX_CLIQUES", min=1, help="For each user.")
    ] = Limits.cliques,
    max_connections: Annotated[
        int,
        typer.Option(envvar="CLIQUE_MAX_CONNECTIONS", min=1, help="For each user and socket."),
    ] = Limits.connections,
) -> None:
    """Introduce this node's ranks to each other, and watch them."""
    directory = directory.absolute()
    limits = Limits(max_cliques, max_connections)
    try:
        health = Address.parse(health_address) if health_address else None
        metrics = Address.parse(metrics_address) if metrics_address else None
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    set_up_logging()
    try:
        _claim(directory)
        on_ready = _detach() if detach else lambda: None
        from clique_daemon._servers.server import run  # gRPC must not be loaded before the fork

        run(Settings(directory, idle_exit, stall_seconds, limits, health, metrics), on_ready)
    except OSError as error:
        sys.exit(f"cliqued: cannot serve in {directory}: {error}")


def _claim(directory: Path) -> None:
    """Lock the directory for this process's life: gRPC would take over a live socket silently."""
    directory.mkdir(mode=0o755, parents=True, exist_ok=True)
    lock = os.open(directory / "daemon.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print(f"cliqued: another daemon is already running in {directory}", file=sys.stderr)
        sys.exit(EXIT_TRY_AGAIN)


def _detach() -> Callable[[], object]:
    """Go on in a session of its own. The parent exits when the returned function is called."""
    read, write = os.pipe()
    if child := os.fork():
        os.close(write)
        if os.read(read, 1):
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status > 0 else 128 - status)  # as a shell reports a signal
    os.close(read)
    os.setsid()
    os.chdir("/")

    def release_parent() -> None:
        with open(write, "wb") as pipe:
            pipe.write(b"\n")

    return release_parent


def main() -> None:
    app(prog_name="cliqued")
