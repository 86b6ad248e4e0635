"""What the launchers' variables say of this process's job. An unclear job is a ValueError."""

import contextlib
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

Variables = Mapping[str, str]

# Higher step numbers are a batch script's or salloc's shell: one process, with the whole job's
# SLURM_NTASKS.
_LAST_SRUN_STEP = 0xFFFFFFF0
# Above these values, they show that there are other ranks, but not how many or which this is.
_HINTS = {
    **dict.fromkeys(("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "PMIX_RANK", "PMI_ID"), 0),
    **dict.fromkeys(("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"), 1),
    "SLURM_PROCID": 0,
}


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    identity: str  # no other job on this node has it; empty if the variables give none
    spread: bool | None  # whether it is on several nodes, if the launcher says


@dataclass(frozen=True)
class _Launcher:
    rank_variable: str
    size_variable: str
    rank: int | None
    size: int | None
    identity: str
    spread: bool | None
    shared: str  # as much of the identity as all nodes have


def find_job(env: Variables, rank: int | None, size: int | None) -> Job | None:
    """None with no launcher. `rank` and `size` are `init`'s, which stand in for unset variables."""
    launchers = _launchers(env)
    if not launchers:
        for name, most in _HINTS.items():
            if size is None and (integer(env, name) or 0) > most:
                raise ValueError(
                    f"{name} is {env[name]}, but nothing says which rank of how many this is: "
                    "set RANK and WORLD_SIZE, or pass rank and size to init"
                )
        return None
    inner = launchers[0]
    # Scripts copy one launcher's variables to another's, so all that agree describe one job.
    same = [each for each in launchers if _agree(each, inner)]
    size = next((each.size for each in same if each.size is not None), size)
    rank = next((each.rank for each in same if each.rank is not None), 0 if size == 1 else rank)
    if rank is None or size is None:
        names = (inner.rank_variable, inner.size_variable)
        found, missing = names if size is None and inner.rank is not None else names[::-1]
        raise ValueError(
            f"{found} is set, but {missing} is not: set both, or pass rank and size to init"
        )
    identity = _joined(env, "MASTER_PORT", "MASTER_ADDR")
    if any(each.identity for each in same):  # by size, so that all ranks take the same launchers
        identity = "/".join(each.identity for each in launchers if each.size in (None, size))
    spread = inner.spread
    if spread is None and any(each.spread for each in same):
        spread = True
    return Job(rank, size, identity, spread)


def shared_identity(env: Variables) -> str:
    """What tells this job from another at the same rendezvous address. Unlike `Job.identity`, it is
    the same on all nodes, and may be empty."""
    size = next((each.size for each in _launchers(env) if each.size), None)
    return "/".join(each.shared for each in _launchers(env) if each.size == size)


def check_clear(env: Variables, job: Job) -> None:
    """For a caller who leaves the size to the launcher."""
    inner, *outer = _launchers(env)
    if job.size > 1 and inner.rank_variable == "SLURM_PROCID" and env.get("SLURM_PTY_PORT"):
        raise ValueError(
            f"this is a terminal of `srun --pty`, whose other {job.size - 1} tasks have probably "
            "exited: start the ranks with `clique run`, or pass rank and size to init"
        )
    if (
        job.size < (local := integer(env, "LOCAL_WORLD_SIZE") or 0)
        and inner.size_variable == "WORLD_SIZE"
    ):
        raise ValueError(f"LOCAL_WORLD_SIZE is {local}, but WORLD_SIZE only {job.size}: set both")
    by_hand = inner.rank_variable == "RANK" and not env.get("TORCHELASTIC_RUN_ID")
    for each in outer if by_hand and job.size == 1 else ():
        if (each.size or 1) > 1:
            raise ValueError(
                f"WORLD_SIZE is 1, but {each.size_variable} is {each.size}: unset RANK and "
                "WORLD_SIZE, or pass size=1 to init for a clique of one"
            )


def integer(env: Variables, name: str) -> int | None:
    try:
        return int(env[name]) if env.get(name) else None
    except ValueError:
        raise ValueError(f"the variable {name} must be an integer, got {env[name]!r}") from None


def _launchers(env: Variables) -> list[_Launcher]:
    """Innermost first: torchrun may run under mpirun, and either under srun."""
    found = []

    def note(rank: str, size: str, identity: str, spread: bool | None, shared: str) -> None:
        if env.get(rank) or env.get(size):
            numbers = (integer(env, rank), integer(env, size))
            found.append(_Launcher(rank, size, *numbers, identity, spread, shared))

    def exceeds(size: str, local_size: str) -> bool | None:
        whole, local = integer(env, size), integer(env, local_size)
        return None if whole is None or local is None else whole > local

    joined = functools.partial(_joined, env)

    # Without --rdzv-id, torchrun calls every job "none", but then its store holds the port.
    run = joined("TORCHELASTIC_RUN_ID") if env.get("TORCHELASTIC_RUN_ID") != "none" else ""
    torchrun = joined("MASTER_PORT", "MASTER_ADDR") + run
    torchrun += torchrun and f"/{env.get('TORCHELASTIC_RESTART_COUNT', '')}"
    note("RANK", "WORLD_SIZE", torchrun, exceeds("WORLD_SIZE", "LOCAL_WORLD_SIZE"), run)

    open_mpi = joined("PMIX_NAMESPACE") + joined("OMPI_MCA_ess_base_jobid")
    spread = exceeds("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    note("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", open_mpi, spread, open_mpi)

    # Hydra, the mpiexec of MPICH and Intel MPI, names no job. A PMI_JOBID is then an outer srun's.
    pmi = f"proxy {_hydra_proxy()}" if env.get("MPI_LOCALNRANKS") else joined("PMI_JOBID")
    note("PMI_RANK", "PMI_SIZE", pmi, exceeds("PMI_SIZE", "MPI_LOCALNRANKS"), "")

    step_variable = "SLURM_STEP_ID" if env.get("SLURM_STEP_ID") else "SLURM_STEPID"
    step = integer(env, step_variable)
    # The ranks of an inner launcher inherit the place in the step of the task that started them.
    inner = ("TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK", "MPI_LOCALNRANKS")
    started_by_srun = not any(map(env.get, inner))
    if step is not None and 0 <= step <= _LAST_SRUN_STEP and started_by_srun:
        # With --preserve-env, SLURM_NTASKS is the allocation's.
        tasks = "SLURM_STEP_NUM_TASKS" if env.get("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
        srun = joined(step_variable, "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
        nodes = integer(env, "SLURM_STEP_NUM_NODES")
        note("SLURM_PROCID", tasks, srun, None if nodes is None else nodes > 1, srun)
    return found


def _joined(env: Variables, *names: str) -> str:
    """Their values, if the first is set."""
    return "/".join(env.get(name, "") for name in names) if env.get(names[0]) else ""


def _agree(first: _Launcher, second: _Launcher) -> bool:
    pairs = ((first.rank, second.rank), (first.size, second.size))
    return all(one == other or None in (one, other) for one, other in pairs)


def _hydra_proxy() -> int:
    """The nearest ancestor that is no rank. A rank may be a script that started this process."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while b"\0MPI_LOCALNRANKS=" in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return pid
