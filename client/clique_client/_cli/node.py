"""`clique status`, `clique events` and `clique health`."""

import contextlib
import json
import sys
import time
from typing import Annotated, Any

import typer

from clique_client._bootstrap.daemon import Daemon
from clique_client._cli.messages import CommandError, say
from clique_client._cli.options import Directory, Json
from clique_client._core.errors import DaemonError

_WATCH_SECONDS = 1.0


def status(
    directory: Directory = None,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Look again every second.")] = False,
) -> None:
    """Show this user's cliques (as root, everybody's), and who waits for whom."""
    from rich.console import Console

    from clique_client._cli import monitor, status_view

    daemon, console = Daemon.find(directory), Console(highlight=False)
    if not console.is_terminal:
        console.width = 400  # a pipe gets whole lines
    while True:
        try:
            reply = monitor.read_status(daemon)
        except DaemonError as error:
            if not watch:
                raise
            say(str(error))
        else:
            if as_json:
                print(json.dumps(status_view.as_dict(reply)), flush=True)
            else:
                if watch:
                    console.clear()
                console.print(status_view.render(reply))
        if not watch:
            return
        time.sleep(_WATCH_SECONDS)


def events(directory: Directory = None, as_json: Json = False) -> None:
    """Follow what happens to this user's cliques (as root, to everybody's)."""
    from clique_client._cli import monitor

    daemon = Daemon.find(directory)
    last: dict[int, int] = {}
    with contextlib.closing(monitor.follow_events(daemon)) as feed:
        for event in feed:
            if event["kind"] == "subscribed":
                last.clear()
                say(f"following the daemon in {daemon.directory}")
                continue
            uid, sequence = event["uid"], event["sequence"]
            if (missed := sequence - last.get(uid, sequence) - 1) > 0:
                say(f"missed {missed} events of uid {uid}, by reading too slowly")
            last[uid] = sequence
            sys.stdout.write(f"{json.dumps(event) if as_json else _line(event)}\n")
            sys.stdout.flush()


def _line(event: dict[str, Any]) -> str:
    when = time.strftime("%F %T", time.localtime(event["time"]))
    return f"{when} {event['kind']:<12} uid {event['uid']} '{event['name']}': {event['message']}"


def health(
    directory: Directory = None,
    timeout: Annotated[
        float, typer.Option(min=0, max=3600, metavar="SECONDS", help="How long to wait.")
    ] = 5,
) -> None:
    """Exit with 0 if the daemon is serving, and with 1 if not."""
    from clique_client._cli import monitor

    if not monitor.is_serving(Daemon.find(directory), timeout):
        print("NOT_SERVING")
        raise CommandError("the daemon is stopping or cannot form cliques; try `clique doctor`")
    print("SERVING")
