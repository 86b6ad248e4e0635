"""Who this rank is, from the arguments of `init` and the launcher's variables."""

import hashlib
import importlib.util
import itertools
import os
import re
import secrets
import socket
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from clique_client import _checks
from clique_client._errors import UnsupportedError
from clique_proto.layout import MAX_RANKS
from clique_proto.lease import MAX_NAME


@dataclass(frozen=True)
class Venue:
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
    venue: Venue | None = None


@dataclass(frozen=True)
class _Launcher:
    """The names of a launcher's variables."""

    rank: str
    size: str
    local_size: str
    job: tuple[str, ...]


_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_SRUN = _Launcher("SLURM_PROCID", "SLURM_NTASKS", "", _SLURM_STEP)
# Innermost first: torchrun may run under mpirun, and either under srun.
_LAUNCHERS = (
    _Launcher(
        "RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ),
    _Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ("PMI_JOBID", *_SLURM_STEP)),
    _SRUN,
)

_ID_WITH_ADDRESS = re.compile(r"(?P<id>clique-[0-9a-f]{32})@(?P<host>.+):(?P<port>\d{1,5})")

# Counted for each rank, because threads of one process may be different ranks.
_unnamed_inits: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)


def find_place(name: object, rank: object, size: object, env: Mapping[str, str]) -> Place:
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    launcher = _find_launcher(env)
    venue = None
    if found := _ID_WITH_ADDRESS.fullmatch(name or ""):
        venue = Venue(found["host"], int(found["port"]), found["id"], True)
    if launcher:
        whole_job = _variable(env, launcher.size) if size is None else None
        size = size if whole_job is None else whole_job
        if venue is None and str(size) == env[launcher.size]:
            venue = _launchers_venue(env, launcher, name or "", whole_job is not None)
        if rank is None:
            rank = 0 if size == 1 else _variable(env, launcher.rank)
    elif size is None and rank not in (None, 0):
        raise ValueError(f"rank is {rank!r}, but neither size nor a launcher says of how many")
    elif rank is None and size not in (None, 1):
        raise ValueError(f"size is {size!r}, but neither rank nor a launcher says who this is")
    rank = 0 if rank is None else _checks.integer("rank", rank)
    size = 1 if size is None else _checks.integer("size", size)
    venue = venue if size > 1 else None
    if not (venue or 1 <= size <= MAX_RANKS):
        raise ValueError(f"size must be from 1 to {MAX_RANKS}, got {size}")
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to {size - 1}, got {rank}")
    if name is None:
        # Every process is rank 0 of a clique of one: counting it would put the job's rank 0 ahead.
        number = "alone" if size == 1 else next(_unnamed_inits[rank])
        name = f"{_job(env, launcher)}#{number}"
    return Place(_encode(name), rank, size, venue)


def new_name(host: object) -> str:
    name = f"clique-{secrets.token_hex(16)}"
    if host is None:
        return name
    if not isinstance(host, str):
        raise TypeError(f"host must be a string, got {host!r}")
    if host in ("", "0.0.0.0", "::"):
        raise ValueError(f"host must be an address that the other nodes can reach, got {host!r}")
    try:
        with listen(host, 0) as probe:
            return f"{name}@{host}:{probe.getsockname()[1]}"
    except OSError as error:
        raise ValueError(
            f"host must be an address of this machine, got {host!r}: {error}"
        ) from None


def listen(host: str, port: int) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def _find_launcher(env: Mapping[str, str]) -> _Launcher | None:
    for launcher in _LAUNCHERS:
        # A batch script has Slurm's rank and size too, but it is one process and no step.
        in_step = launcher is not _SRUN or env.get("SLURM_STEP_ID")
        if env.get(launcher.rank) and env.get(launcher.size) and in_step:
            return launcher
    return None


def _launchers_venue(
    env: Mapping[str, str], launcher: _Launcher, prefix: str, required: bool
) -> Venue | None:
    """For a clique of the whole job. On one node there is none, and so no need for torch."""
    host = env.get("MASTER_ADDR") if env.get("MASTER_PORT") else None
    if launcher is _SRUN:
        spread = env.get("SLURM_STEP_NUM_NODES", "1") != "1"
    elif env.get(launcher.local_size):
        spread = _variable(env, launcher.local_size) < _variable(env, launcher.size)
    else:  # variables set by hand, or by a Kubernetes operator
        spread = bool(host and not _is_loopback(host) and importlib.util.find_spec("torch"))
    if spread and host:
        return Venue(host, _variable(env, "MASTER_PORT"), prefix, False)
    if spread and required:
        raise UnsupportedError(
            "the launcher has spread the ranks over several nodes, and gives them nowhere to meet: "
            "set MASTER_ADDR and MASTER_PORT, or pass a unique_id(host=...) to init"
        )
    return None


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def _job(env: Mapping[str, str], launcher: _Launcher | None) -> str:
    names = (*(launcher.job if launcher else ()), "MASTER_ADDR", "MASTER_PORT")
    if parts := [env[name] for name in names if env.get(name)]:
        return "/".join(parts)
    # MPICH names no job, but its ranks are children of one proxy.
    if launcher and launcher.rank == "PMI_RANK":
        return f"parent-{os.getppid()}"
    return f"group-{os.getpgrp()}"


def _encode(name: str) -> bytes:
    encoded = name.encode(errors="surrogatepass")
    if len(encoded) <= MAX_NAME:
        return encoded
    return encoded[:64] + b"..." + hashlib.sha256(encoded).hexdigest().encode()


def _variable(env: Mapping[str, str], name: str) -> int:
    try:
        return int(env[name])
    except ValueError:
        raise ValueError(f"the variable {name} must be an integer, got {env[name]!r}") from None
