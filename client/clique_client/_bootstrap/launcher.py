"""Who this rank is, from the arguments of `init` and the launcher's variables."""

import errno
import hashlib
import importlib.util
import re
import secrets
import socket
from collections import Counter
from dataclasses import dataclass

from clique_client._bootstrap.job import Job, Variables, check_clear, find_job, integer
from clique_client._calls import checks
from clique_client._core.errors import UnsupportedError
from clique_proto.layout import MAX_RANKS
from clique_proto.lease import MAX_NAME
from clique_proto.v1.clique_pb2 import JoinRequest


@dataclass(frozen=True)
class StoreAddress:
    """The store in which ranks meet that may be on several nodes."""

    host: str
    port: int
    prefix: str
    is_ours: bool  # from `unique_id`, so nobody but rank 0 can be serving it

    @property
    def is_loopback(self) -> bool:
        return _is_loopback(self.host)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Place:
    name: bytes
    rank: int
    size: int
    store_address: StoreAddress | None = None
    mode: "JoinRequest.Mode" = JoinRequest.FORM


_ID_WITH_ADDRESS = re.compile(r"(?P<id>clique-[0-9a-f]{32})@(?P<host>.+):(?P<port>\d{1,5})")

# A rendezvous port must stay free until rank 0 listens, and again whenever a place is vacant. Linux
# gives none of these to a socket that names no port, and neither torch nor Kubernetes takes one.
_PORTS, _PORTS_TRIED = range(16384, 29000), 100

# Counted for each rank, because threads of one process may be different ranks.
_unnamed_inits: Counter[int] = Counter()
# `clique run --respawn` counts in this how often it has started the rank again.
RESPAWN_COUNT = "CLIQUE_RESPAWN_COUNT"
# A respawned process rejoins each clique once. If it gives the name again, it means a new clique.
_rejoined: set[tuple[bytes, int]] = set()


def find_place(
    name: object, rank: object, size: object, env: Variables, rejoin: object = False
) -> Place:
    if not isinstance(rejoin, bool):
        raise TypeError(f"rejoin must be True or False, got {rejoin!r}")
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    rank = None if rank is None else checks.integer("rank", rank)
    size = None if size is None else checks.integer("size", size)
    store_address = None
    if found := _ID_WITH_ADDRESS.fullmatch(name or ""):
        store_address = StoreAddress(found["host"], int(found["port"]), found["id"], True)
    if job := None if size == 1 else find_job(env, rank, size):
        if size is None:
            check_clear(env, job)
        if store_address is None and size in (None, job.size):
            store_address = _launchers_store(env, job, name or "", size is None)
        rank = job.rank if rank is None else rank
        size = job.size if size is None else size
    elif size is None and rank not in (None, 0):
        raise ValueError(f"rank is {rank!r}, but neither size nor a launcher says of how many")
    elif rank is None and size not in (None, 1):
        raise ValueError(f"size is {size!r}, but neither rank nor a launcher says who this is")
    rank, size = rank or 0, 1 if size is None else size
    store_address = store_address if size > 1 else None
    if not (store_address or 1 <= size <= MAX_RANKS):
        raise ValueError(f"size must be from 1 to {MAX_RANKS}, got {size}")
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to {size - 1}, got {rank}")
    if name is None:
        name = _default_name(job, rank, size, store_address, rejoin)
    encoded, mode = _encode(name), JoinRequest.FORM
    if rejoin:
        mode = JoinRequest.REJOIN
    elif size > 1 and integer(env, RESPAWN_COUNT) and (encoded, rank) not in _rejoined:
        mode = JoinRequest.REJOIN_OR_FORM
    return Place(encoded, rank, size, store_address, mode)


def note_joined(place: Place) -> None:
    if place.mode == JoinRequest.REJOIN_OR_FORM:
        _rejoined.add((place.name, place.rank))


def new_name(host: object) -> str:
    name = f"clique-{secrets.token_hex(16)}"
    if host is None:
        return name
    if not isinstance(host, str):
        raise TypeError(f"host must be a string, got {host!r}")
    if host in ("", "0.0.0.0", "::"):
        raise ValueError(f"host must be an address that the other nodes can reach, got {host!r}")
    try:
        return f"{name}@{host}:{free_port(host)}"
    except OSError as error:
        raise ValueError(
            f"host must be an address of this machine, got {host!r}: {error}"
        ) from None


def free_port(host: str) -> int:
    for port in secrets.SystemRandom().sample(_PORTS, _PORTS_TRIED):
        try:
            listen(host, port).close()
            return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, f"{_PORTS_TRIED} ports were tried, and all are taken")


def listen(host: str, port: int) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def _default_name(
    job: Job | None, rank: int, size: int, store_address: StoreAddress | None, rejoin: bool
) -> str:
    """To rejoin, that of the rank's latest clique, or else of the job's first."""
    if size == 1:  # such a clique forms at once, so its name never meets another
        return "alone"
    if not job or (rank, size) != (job.rank, job.size):
        raise ValueError(
            f"rank {rank} of {size} does not come from a launcher, so nothing tells this job from "
            "another: pass init a name, such as one from unique_id(), that all its ranks share"
        )
    if not (job.identity or store_address):
        raise ValueError(
            "the launcher's variables do not tell this job from another: set MASTER_PORT to a "
            "number of this job's own, or pass init a name"
        )
    _unnamed_inits[rank] = max(_unnamed_inits[rank] + (not rejoin), 1)
    return f"{job.identity}#{_unnamed_inits[rank]}"


def give_back_default_name(place: Place) -> None:
    """After an `init` that failed, so that the next meets a peer that was too late for this one."""
    _unnamed_inits[place.rank] -= place.size > 1 and place.mode != JoinRequest.REJOIN


def _launchers_store(env: Variables, job: Job, prefix: str, required: bool) -> StoreAddress | None:
    """For a clique of the whole job. On one node there is none, and so no need for torch."""
    host = env.get("MASTER_ADDR") if env.get("MASTER_PORT") else None
    spread = job.spread
    if spread is None:  # variables set by hand, or by a Kubernetes operator
        spread = bool(host and not _is_loopback(host) and importlib.util.find_spec("torch"))
    if spread and host:
        return StoreAddress(host, integer(env, "MASTER_PORT") or 0, prefix, False)
    if spread and required:
        raise UnsupportedError(
            "the launcher has spread the ranks over several nodes, and gives them nowhere to meet: "
            "set MASTER_ADDR and MASTER_PORT, or pass a unique_id(host=...) to init"
        )
    return None


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def _encode(name: str) -> bytes:
    encoded = name.encode(errors="surrogatepass")
    if len(encoded) <= MAX_NAME:
        return encoded
    return encoded[:64] + b"..." + hashlib.sha256(encoded).hexdigest().encode()
