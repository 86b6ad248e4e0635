"""Clique and its peers behind one interface. Each does a float32 sum all-reduce its fastest way."""

import dataclasses
import datetime
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import clique_client as clique
from rig import job

_SET_UP_TIMEOUT = datetime.timedelta(seconds=30)


@dataclasses.dataclass(frozen=True)
class Case:
    """One way to make the call, for one size. In place, `result` is `x` itself."""

    x: Any
    result: Any
    call: Callable[[], object]
    note: str = ""


Way = Callable[[int], Case]
"""Gives the case for a number of elements."""


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a contender is set up for."""

    comm: clique.Communicator
    device: str
    longest: int

    def buffer(self) -> Any:
        """An ordinary array for the longest message: NumPy on the host, torch on the GPU."""
        if self.device == "cpu":
            return np.zeros(self.longest, np.float32)
        import torch

        return torch.zeros(self.longest, dtype=torch.float32, device="cuda")


def _clique(setting: Setting) -> dict[str, Way]:
    buffer = setting.buffer()

    def in_place(count: int) -> Case:
        x = buffer[:count]
        return Case(x, x, functools.partial(setting.comm.all_reduce, x), setting.comm.explain(x))

    return {"in place": in_place}


def _mpi(setting: Setting) -> dict[str, Way]:
    import mpi4py

    mpi4py.rc.thread_level = "funneled"  # The default takes a lock in every call.
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.size != setting.comm.size:
        raise RuntimeError("the ranks were not started by the mpirun that mpi4py belongs to")
    version = "{} {}.{}.{}".format(MPI.get_vendor()[0], *MPI.get_vendor()[1])
    buffer, output = setting.buffer(), setting.buffer()

    def in_place(count: int) -> Case:
        x = buffer[:count]
        call = functools.partial(world.Allreduce, MPI.IN_PLACE, [x, MPI.FLOAT])
        return Case(x, x, call, version)

    def out_of_place(count: int) -> Case:
        x, out = buffer[:count], output[:count]
        call = functools.partial(world.Allreduce, [x, MPI.FLOAT], [out, MPI.FLOAT])
        return Case(x, out, call, version)

    return {"in place": in_place, "out of place": out_of_place}


def _gloo(setting: Setting) -> dict[str, Way]:
    return _through_group(setting, _world_group(setting))


def _nccl(setting: Setting) -> dict[str, Way]:
    import torch.distributed as dist

    # NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own.
    os.environ["NCCL_HOSTID"] = f"clique-benchmark-{setting.comm.rank}"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    os.environ["NCCL_IB_DISABLE"] = "1"
    _world_group(setting)
    return _through_group(setting, dist.new_group(backend="nccl", timeout=_SET_UP_TIMEOUT))


def _symmetric_memory(setting: Setting) -> dict[str, Way]:
    import torch
    import torch.distributed._symmetric_memory as symmetric

    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    group = _world_group(setting).group_name
    device = torch.device("cuda", torch.cuda.current_device())
    buffer = symmetric.empty(setting.longest, dtype=torch.float32, device=device)
    symmetric.rendezvous(buffer, group)
    output = setting.buffer()
    ops = torch.ops.symm_mem

    def one_shot(count: int) -> Case:
        x, out = buffer[:count], output[:count]
        call = functools.partial(ops.one_shot_all_reduce_out.default, x, "sum", group, out)
        return Case(x, out, call, f"torch {torch.__version__}")

    def two_shot(count: int) -> Case:
        x = buffer[:count]
        call = functools.partial(ops.two_shot_all_reduce_.default, x, "sum", group)
        return Case(x, x, call, f"torch {torch.__version__}")

    return {"one-shot": one_shot, "two-shot": two_shot}


def _world_group(setting: Setting) -> Any:
    """torch.distributed's default group, on Gloo. The other torch peers meet through it."""
    import torch.distributed as dist

    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        # Gloo's threads inherit the policy. Without it they preempt the thread whose lock they
        # then wait for, which costs milliseconds a call when cores are few.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        try:
            dist.init_process_group(
                "gloo",
                store=dist.FileStore(str(job.scratch() / "torch-store"), setting.comm.size),
                rank=setting.comm.rank,
                world_size=setting.comm.size,
                timeout=_SET_UP_TIMEOUT,
            )
        finally:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return dist.group.WORLD


def _through_group(setting: Setting, group: Any) -> dict[str, Way]:
    import torch
    import torch.distributed as dist

    buffer = setting.buffer()

    def in_place(count: int) -> Case:
        x = buffer[:count]
        call = functools.partial(dist.all_reduce, torch.as_tensor(x), group=group)
        return Case(x, x, call, f"torch {torch.__version__}")

    return {"in place": in_place}


CONTENDERS: dict[str, Callable[[Setting], dict[str, Way]]] = {
    "clique": _clique,
    "mpi": _mpi,
    "gloo": _gloo,
    "nccl": _nccl,
    "symm": _symmetric_memory,
}
"""Sets a contender up, on all ranks together, and gives its ways by name."""
