"""Ranks meet in a torch.distributed store, and learn which of them share a node."""

import datetime
import errno
import json
import os
import secrets
import socket
from pathlib import Path
from typing import Any

import torch.distributed as dist

from clique_client._bootstrap.daemon import Daemon
from clique_client._bootstrap.launcher import Place, StoreAddress, listen
from clique_client._communicator import Communicator
from clique_client._core.errors import MismatchError, PeerLostError, UnsupportedError
from clique_client._multinode.backoff import absent, backoff
from clique_client._multinode.engine import form
from clique_client._multinode.topology import Topology

_CONNECT_SECONDS = 0.5
_STORE_TIMEOUT = datetime.timedelta(seconds=30)  # for one request: none waits for a key


def meet(
    store: Any, rank: int, size: int, timeout: float, address: str | None = None
) -> Communicator:
    """`address` is this rank's own, if one is known at which the others can reach it."""
    name, nodes = _register(store, rank, size, timeout)
    store = dist.PrefixStore(name, store)
    return form(Communicator, name, Topology(nodes), rank, store, address, timeout)


def init_at(store_address: StoreAddress, place: Place, timeout: float) -> Communicator:
    """With a store that lasts only until the ranks have met, unless somebody else serves it."""
    server = _serve(store_address) if place.rank == 0 else None
    try:
        address = _reach(store_address, timeout)
        client = dist.TCPStore(store_address.host, store_address.port, timeout=_STORE_TIMEOUT)
        store = dist.PrefixStore(f"clique/{store_address.prefix}", client)
        comm = meet(
            store, place.rank, place.size, timeout, address if store_address.is_ours else None
        )
    except dist.DistError as error:
        text = f"the clique did not form: rank 0's store at {store_address} has gone ({error})"
        raise PeerLostError(text, [0]) from None
    finally:
        del server  # a traceback would keep the port taken
    try:
        comm.barrier()  # so that nobody's next init reaches the server that is closing
    except BaseException:
        comm.close()
        raise
    return comm


def _serve(store_address: StoreAddress) -> Any:
    try:
        if store_address.is_ours or store_address.is_loopback:
            listener = listen(store_address.host, store_address.port)
        else:  # this machine may know its own name by another address than the others do
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            listener = socket.create_server(
                ("", store_address.port), family=family, dualstack_ipv6=both
            )
    except OSError as error:
        if error.errno == errno.EADDRINUSE and not store_address.is_ours:
            return None  # torchrun serves it, or this job's own process group does
        raise UnsupportedError(f"rank 0 cannot listen at {store_address}: {error}") from None
    return dist.TCPStore(
        store_address.host,
        store_address.port,
        is_master=True,
        timeout=_STORE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _reach(store_address: StoreAddress, timeout: float) -> str:
    """Waits for the store, which torch's client would do noisily and deaf to Ctrl-C.

    Returns the address from which this rank reaches it.
    """
    cause: object = None
    for _ in backoff(timeout):
        try:
            with socket.create_connection(
                (store_address.host, store_address.port), _CONNECT_SECONDS
            ) as probe:
                if probe.getsockname() != probe.getpeername():  # TCP can connect to itself
                    return str(probe.getsockname()[0])
        except OSError as error:
            cause = error
    raise absent([0], timeout, f"nothing answers at {store_address} ({cause})")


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
    for _ in backoff(timeout):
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
    missing = [peer for peer in range(size) if not store.check([f"{name}/{peer}"])]
    raise absent(missing if is_open and missing else [0], timeout)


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
