"""torch.distributed's process groups, each over all of a benchmark's ranks."""

import datetime
import os
from typing import Any

import clique_client as clique
from rig import job

_SET_UP_TIMEOUT = datetime.timedelta(seconds=30)


def gloo_group(comm: clique.Communicator) -> Any:
    """It is the default group, through which the others meet."""
    import torch.distributed as dist

    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        # Gloo's threads inherit the policy. Without it they preempt the thread whose lock they
        # then wait for, which costs milliseconds a call when cores are few.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        try:
            dist.init_process_group(
                "gloo",
                store=dist.FileStore(str(job.scratch() / "torch-store"), comm.size),
                rank=comm.rank,
                world_size=comm.size,
                timeout=_SET_UP_TIMEOUT,
            )
        finally:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return dist.group.WORLD


def clique_group(comm: clique.Communicator) -> Any:
    return _new_group(comm, "clique")


def nccl_needs_sockets(gpu_each: bool) -> bool:
    """NCCL refuses two ranks on one GPU of one host. Before 2.30, which can be told to allow it,
    the only way is for each rank to claim a host of its own."""
    import torch

    return not gpu_each and torch.cuda.nccl.version() < (2, 30)


def nccl_group(comm: clique.Communicator, gpu_each: bool = False) -> Any:
    if nccl_needs_sockets(gpu_each):
        os.environ["NCCL_HOSTID"] = f"clique-benchmark-{comm.rank}"
    elif not gpu_each:
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    os.environ["NCCL_IB_DISABLE"] = "1"
    return _new_group(comm, "nccl")


def _new_group(comm: clique.Communicator, backend: str) -> Any:
    import torch.distributed as dist

    gloo_group(comm)
    return dist.new_group(backend=backend, timeout=_SET_UP_TIMEOUT)
