"""Collectives for the processes of a job, through each other's memory.

    import clique_client as clique

    with clique.init() as comm:
        comm.all_reduce(gradients, "avg")

What this module exports is the whole public interface.
"""

from clique_client import logfmt
from clique_client._communicator import Communicator
from clique_client._core.errors import (
    AbortedError,
    CliqueError,
    CollectiveTimeoutError,
    DaemonError,
    MismatchError,
    PeerLostError,
    ResourceError,
    UnsupportedError,
)
from clique_client._core.work import Work
from clique_client._for_torch import from_process_group, torch_ops
from clique_client._init import init, unique_id
from clique_client._ops.experts import Dispatched, ExpertExchange

__all__ = [
    "AbortedError",
    "CliqueError",
    "CollectiveTimeoutError",
    "Communicator",
    "DaemonError",
    "Dispatched",
    "ExpertExchange",
    "MismatchError",
    "PeerLostError",
    "ResourceError",
    "UnsupportedError",
    "Work",
    "from_process_group",
    "init",
    "logfmt",
    "torch_ops",
    "unique_id",
]
