"""Ranks meet in a torch.distributed store, and learn which of them share a node."""

import json
import os
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clique_client._communicator import Communicator, init
from clique_client._errors import CollectiveTimeoutError, MismatchError, UnsupportedError
from clique_client._setup.daemon import Daemon
from clique_client._verdict import name_ranks

_LONGEST_NAP = 0.05


def meet(store: Any, rank: int, size: int, timeout: float) -> Communicator:
    name, nodes = _register(store, rank, size, timeout)
    if len(set(nodes)) > 1:
        raise UnsupportedError("the ranks have different daemons, and a clique is one node's")
    return init(name, rank=rank, size=size, timeout=timeout)


def _register(store: Any, rank: int, size: int, timeout: float) -> tuple[str, list[str]]:
    """A name that no other clique has, and each rank's node.

    The store may hold the keys of an earlier group of the same name, or of the job before its
    restart. So rank 0 opens a round under a random name, and another rank believes a round's
    table only if its own random token is in it.
    """
    own = {"token": secrets.token_hex(8), "node": _this_node(), "size": size}
    name = ""
    if rank == 0:
        store.set("round", f"clique-{secrets.token_hex(16)}")
    for _ in _tries(timeout):
        if not store.check(["round"]):
            continue
        if (latest := store.get("round").decode()) != name:
            name = latest
            store.set(f"{name}/{rank}", json.dumps(own))
        keys = [f"{name}/{peer}" for peer in range(size)]
        if rank == 0 and store.check(keys):
            store.set(f"{name}/table", json.dumps([json.loads(store.get(key)) for key in keys]))
        if store.check([f"{name}/table"]) and own in (
            table := json.loads(store.get(f"{name}/table"))
        ):
            for peer, entry in enumerate(table):
                if entry["size"] != len(table):
                    raise MismatchError(
                        f"rank 0 gave size {len(table)}, but rank {peer} gave {entry['size']}"
                    )
            return name, [entry["node"] for entry in table]
    is_open = name and not store.check([f"{name}/table"])
    absent = [peer for peer in range(size) if not store.check([f"{name}/{peer}"])]
    raise _absent(absent if is_open and absent else [0], timeout)


def _absent(ranks: list[int], timeout: float) -> CollectiveTimeoutError:
    text = f"the clique did not form: {name_ranks(ranks)} did not arrive in {timeout:.3g} s"
    return CollectiveTimeoutError(text, ranks)


def _tries(seconds: float) -> Iterator[None]:
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < seconds:
        time.sleep(min(waited / 8 + 1e-4, _LONGEST_NAP))
        yield


def _this_node() -> str:
    """The same for ranks that reach one daemon as one user, from whichever containers."""
    daemon = Daemon.find()
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        machine = socket.gethostname()
    try:
        if daemon.private:
            os.makedirs(daemon.directory, 0o700, exist_ok=True)
        found = os.stat(daemon.directory)
    except OSError:  # joining will say what is wrong
        return f"{machine} {daemon.directory}"
    return f"{machine} {found.st_dev} {found.st_ino} {os.geteuid()}"
