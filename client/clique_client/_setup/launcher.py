"""Who this rank is, from the arguments of `init` and the launcher's variables."""

import hashlib
import itertools
import operator
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from clique_client._errors import UnsupportedError
from clique_proto.layout import MAX_RANKS
from clique_proto.lease import MAX_NAME


@dataclass(frozen=True)
class Place:
    name: bytes
    rank: int
    size: int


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

# Counted for each rank, because threads of one process may be different ranks.
_unnamed_inits: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)


def find_place(name: object, rank: object, size: object, env: Mapping[str, str]) -> Place:
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    launcher = _find_launcher(env)
    if launcher:
        if size is None:
            size = _variable(env, launcher.size)
            _require_one_node(env, launcher, size)
        if rank is None:
            rank = 0 if size == 1 else _variable(env, launcher.rank)
    elif size is None and rank not in (None, 0):
        raise ValueError(f"rank is {rank!r}, but neither size nor a launcher says of how many")
    elif rank is None and size not in (None, 1):
        raise ValueError(f"size is {size!r}, but neither rank nor a launcher says who this is")
    rank = 0 if rank is None else _integer("rank", rank)
    size = 1 if size is None else _integer("size", size)
    if not 1 <= size <= MAX_RANKS:
        raise ValueError(f"size must be from 1 to {MAX_RANKS}, got {size}")
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to {size - 1}, got {rank}")
    if name is None:
        # Every process is rank 0 of a clique of one: counting it would put the job's rank 0 ahead.
        number = "alone" if size == 1 else next(_unnamed_inits[rank])
        name = f"{_job(env, launcher)}#{number}"
    return Place(_encode(name), rank, size)


def _find_launcher(env: Mapping[str, str]) -> _Launcher | None:
    for launcher in _LAUNCHERS:
        # A batch script has Slurm's rank and size too, but it is one process and no step.
        in_step = launcher is not _SRUN or env.get("SLURM_STEP_ID")
        if env.get(launcher.rank) and env.get(launcher.size) and in_step:
            return launcher
    return None


def _require_one_node(env: Mapping[str, str], launcher: _Launcher, size: int) -> None:
    if launcher is _SRUN:
        spread = env.get("SLURM_STEP_NUM_NODES", "1") != "1"
    else:
        spread = bool(env.get(launcher.local_size)) and _variable(env, launcher.local_size) < size
    if spread:
        raise UnsupportedError(
            f"the launcher has spread {size} ranks over several nodes, and a clique is one node's: "
            "pass the node's own rank and size to init"
        )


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


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return operator.index(value)
