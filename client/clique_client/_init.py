"""How a rank gets its first communicator."""

import os

from clique_client._bootstrap.launcher import (
    find_place,
    give_back_default_name,
    new_name,
    note_joined,
)
from clique_client._calls import checks
from clique_client._communicator import Communicator
from clique_client._core.errors import UnsupportedError
from clique_client._engine import forming
from clique_client._engine.dispatcher import Dispatcher
from clique_client._gpu.preload import preload
from clique_proto.v1.clique_pb2 import JoinRequest


def init(
    name: str | None = None,
    *,
    rank: int | None = None,
    size: int | None = None,
    timeout: float = 600.0,
    rejoin: bool = False,
) -> Communicator:
    """Join the clique of this user's ranks that give the same `name`, and wait for them all.

    What is left out comes from `clique run`, torchrun, mpirun or srun. With no launcher it is a
    clique of one. `timeout`, in seconds, bounds this wait and every later one.

    The ranks may be on several nodes if the launcher gives `MASTER_ADDR` and `MASTER_PORT`, or if
    `name` is from `unique_id(host=...)`.

    With `rejoin`, it asks for the vacant place `rank` of a running clique that began with `size`
    ranks, and waits for the others' `grow`. A rank that `clique run` has respawned does so unasked.
    """
    seconds = checks.seconds(timeout)
    place = find_place(name, rank, size, os.environ, rejoin)
    if place.mode != JoinRequest.FORM:
        preload()
    if place.store_address is None:
        try:
            comm = forming.join_clique(Dispatcher, Communicator, place, seconds)
        except BaseException:
            if name is None:
                give_back_default_name(place)
            raise
        note_joined(place)
        return comm
    try:
        from clique_client._multinode.bootstrap import init_at
    except ImportError as error:
        text = f"ranks on several nodes need the extra torch of clique-daemon: {error}"
        raise UnsupportedError(text) from error
    comm = init_at(place.store_address, place, seconds)
    note_joined(place)
    return comm


def unique_id(host: str | None = None) -> str:
    """A name that no other job has. Make it on one rank and hand it to the others.

    For ranks on several nodes, make it on rank 0's, and give as `host` the address at which the
    others reach that node.
    """
    return new_name(host)
