"""Clique and its peers behind one interface. Each makes a call its fastest way."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import clique_client as clique
from rig.collectives import ALL_REDUCES, BFLOAT16, COLLECTIVES, ROOT, lengths, ping_pong, traffic
from rig.groups import clique_group, gloo_group, nccl_group, nccl_needs_sockets

# Gloo's send and recv take any pointer for a host pointer. Whether it takes CUDA tensors in the
# other two depends on torch's version, so there both ways are tried.
_GLOO_STAGED = ("sendrecv", "all_to_all", "reduce_scatter")


@dataclasses.dataclass(frozen=True)
class Case:
    """One way to make the call, for one size. In place, `result` is `x` itself."""

    x: Any
    result: Any
    call: Callable[[], object]
    note: str = ""
    collective: str = "all_reduce"
    through_sockets: bool = False  # and so a thousand times slower than its neighbours on a GPU


Way = Callable[[int], Case]
"""Gives the case for a size in units of 4 bytes."""
Ways = dict[tuple[str, str], Way]
"""By collective and name."""


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a contender is set up for."""

    comm: clique.Communicator
    device: str
    longest: int
    gpu_each: bool = False
    through_torch: bool = False  # Clique is called as a torch.distributed backend

    def buffer(self) -> Any:
        """An ordinary array for the longest message: NumPy on the host, torch on the GPU."""
        if self.device == "cpu":
            return np.zeros(self.longest, np.float32)
        import torch

        return torch.zeros(self.longest, dtype=torch.float32, device="cuda")

    def arrays(self, in_place: tuple[str, ...]) -> Callable[[str, int], tuple[Any, Any]]:
        """Gives the input and the output for a collective and a count, always from two buffers."""
        buffer, output = self.buffer(), self.buffer()

        def cut(collective: str, count: int) -> tuple[Any, Any]:
            given, taken = lengths(collective, count, self.comm.size)
            x, out = (_typed(collective, array) for array in (buffer[:given], output[:taken]))
            return x, x if _name(collective) in in_place else out

        return cut


def _name(collective: str) -> str:
    return "all_reduce" if collective == BFLOAT16 else collective


def _typed(collective: str, array: Any) -> Any:
    if collective != BFLOAT16:
        return array
    on_host = isinstance(array, np.ndarray)
    return array.view(ml_dtypes.bfloat16 if on_host else sys.modules["torch"].bfloat16)


def _ways(name: str, case: Callable[[str, int], Case], collectives: tuple[str, ...]) -> Ways:
    return {(collective, name): partial(case, collective) for collective in collectives}


def _clique(setting: Setting) -> Ways:
    comm, arrays = setting.comm, setting.arrays(in_place=("all_reduce", "broadcast"))

    def case(collective: str, count: int) -> Case:
        x, out = arrays(collective, count)
        if collective == "sendrecv":
            call = ping_pong(comm.rank, comm.size, partial(comm.send, x), partial(comm.recv, out))
            return Case(x, out, call, comm.explain(x, "send"), collective)
        given = None if collective == "scatter" and comm.rank != ROOT else x
        name = _name(collective)
        call = partial(getattr(comm, name), given, **({} if out is x else {"out": out}))
        return Case(x, out, call, comm.explain(x, name), collective)

    return _ways("plain", case, COLLECTIVES)


def _symmetric(setting: Setting) -> Ways:
    """Clique again, on its own symmetric memory."""
    comm = setting.comm
    buffer = comm.empty(setting.longest, np.float32)

    def case(collective: str, count: int) -> Case:
        x = _typed(collective, buffer[:count])
        return Case(x, x, partial(comm.all_reduce, x), comm.explain(x), collective)

    return _ways("plain", case, ALL_REDUCES)


def _floor(setting: Setting) -> Ways:
    """Plain copies that read and write as many bytes as the call must. On the host every rank
    makes its share of them, and on the GPU rank 0 makes them all."""
    size, on_host = setting.comm.size, setting.device == "cpu"
    copiers = size if on_host else 1
    room = setting.longest * size // copiers if setting.comm.rank < copiers else 1
    source, target = (dataclasses.replace(setting, longest=room).buffer() for _ in range(2))

    def case(collective: str, count: int) -> Case:
        share = traffic(collective, count, size) // (2 * copiers)
        x, out = source[:share], target[:share]
        if on_host:
            return Case(x, out, partial(np.copyto, out, x), "", "floor")
        return Case(x.normal_()[:1], out, partial(out.copy_, x), "", "floor")

    def in_a_kernel(collective: str, count: int) -> Case:
        """A graph gives long copies to a copy engine, which is slower."""
        copy = case(collective, count)
        add = partial(sys.modules["torch"].add, source[: len(copy.result)], 0, out=copy.result)
        return dataclasses.replace(copy, call=add)

    return _ways("copy", case, COLLECTIVES) | _ways(
        "kernel", in_a_kernel, COLLECTIVES * (not on_host)
    )


def _mpi(setting: Setting) -> Ways:
    import mpi4py

    mpi4py.rc.thread_level = "funneled"  # The default takes a lock in every call.
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.size != setting.comm.size:
        raise RuntimeError("the ranks were not started by the mpirun that mpi4py belongs to")
    version = "{} {}.{}.{}".format(MPI.get_vendor()[0], *MPI.get_vendor()[1])
    arrays = setting.arrays(in_place=("broadcast",))

    def in_place(count: int) -> Case:
        x, _ = arrays("all_reduce", count)
        return Case(x, x, partial(world.Allreduce, MPI.IN_PLACE, [x, MPI.FLOAT]), version)

    def case(collective: str, count: int) -> Case:
        x, out = arrays(collective, count)
        given, taken = [x, MPI.FLOAT], [out, MPI.FLOAT]
        send, recv = partial(world.Send, given), partial(world.Recv, taken)
        calls: dict[str, Callable[[], object]] = {
            "all_reduce": partial(world.Allreduce, given, taken),
            "reduce": partial(world.Reduce, given, taken),
            "broadcast": partial(world.Bcast, given),
            "all_gather": partial(world.Allgather, given, taken),
            "reduce_scatter": partial(world.Reduce_scatter_block, given, taken),
            "all_to_all": partial(world.Alltoall, given, taken),
            "gather": partial(world.Gather, given, taken),
            "scatter": partial(world.Scatter, given, taken),
            "sendrecv": ping_pong(world.rank, world.size, send, recv),
        }
        return Case(x, out, calls[collective], version, collective)

    known = tuple(collective for collective in COLLECTIVES if collective != BFLOAT16)
    return {("all_reduce", "in place"): in_place} | _ways("out of place", case, known)


def _gloo(setting: Setting) -> Ways:
    group = gloo_group(setting.comm)
    ways = _through_group(setting, group)
    if setting.device == "cuda":
        del ways["sendrecv", "direct"]
        ways |= _staged(setting, group)
    return ways


def _nccl(setting: Setting) -> Ways:
    group = nccl_group(setting.comm, setting.gpu_each)
    return _through_group(setting, group, nccl_needs_sockets(setting.gpu_each))


def _backend(setting: Setting) -> Ways:
    """Clique through torch.distributed."""
    return _through_group(setting, clique_group(setting.comm))


def _symmetric_memory(setting: Setting) -> Ways:
    import torch
    import torch.distributed._symmetric_memory as symmetric

    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    group = gloo_group(setting.comm).group_name
    device = torch.device("cuda", torch.cuda.current_device())
    buffer = symmetric.empty(setting.longest, dtype=torch.float32, device=device)
    symmetric.rendezvous(buffer, group)
    output = setting.buffer()
    ops = torch.ops.symm_mem

    def one_shot(collective: str, count: int) -> Case:
        x, out = (_typed(collective, array[:count]) for array in (buffer, output))
        call = partial(ops.one_shot_all_reduce_out.default, x, "sum", group, out)
        return Case(x, out, call, f"torch {torch.__version__}", collective)

    def two_shot(collective: str, count: int) -> Case:
        x = _typed(collective, buffer[:count])
        call = partial(ops.two_shot_all_reduce_.default, x, "sum", group)
        if (most := _longest_two_shot(setting)) and x.nbytes > most:
            pieces = x.split(most // x.itemsize)
            calls = [partial(call.func, piece, "sum", group) for piece in pieces]
            note = f"torch {torch.__version__}, in pieces of {most} B"
            return Case(x, x, lambda: [each() for each in calls], note, collective)
        return Case(x, x, call, f"torch {torch.__version__}", collective)

    def reduce_scatter(count: int) -> Case:
        given, taken = lengths("reduce_scatter", count, setting.comm.size)
        x, out = buffer[:given], output[:taken]
        call = partial(ops.reduce_scatter_out.default, x, group, False, out)
        return Case(x, out, call, f"torch {torch.__version__}", "reduce_scatter")

    ways = _ways("one-shot", one_shot, ALL_REDUCES) | _ways("two-shot", two_shot, ALL_REDUCES)
    return ways | {("reduce_scatter", "direct"): reduce_scatter}


def _longest_two_shot(setting: Setting) -> int | None:
    """torch's two-shot spins in a block for every 16 KiB of a rank's slice, up to 24, and each
    takes a whole multiprocessor. It hangs if the ranks that share a GPU need more than it has."""
    size = setting.comm.size
    blocks = sys.modules["torch"].cuda.get_device_properties().multi_processor_count // size
    return None if setting.gpu_each or blocks >= 24 else blocks * size * (16 << 10)


def _torch_call(collective: str, x: Any, out: Any, group: Any) -> Callable[[], object]:
    import torch.distributed as dist

    # torch 2.13 has new names for two of these, which 2.11 lacks.
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    rank, size = dist.get_rank(), dist.get_world_size()
    match _name(collective):
        case "all_reduce":
            return partial(dist.all_reduce, x, group=group)
        case "reduce" | "broadcast":
            return partial(getattr(dist, collective), x, ROOT, group=group)
        case "all_gather":
            return partial(dist.all_gather_into_tensor, out, x, group=group)
        case "reduce_scatter":
            return partial(dist.reduce_scatter_tensor, out, x, group=group)
        case "all_to_all":
            return partial(dist.all_to_all_single, out, x, group=group)
        case "gather":
            pieces = list(out.chunk(size)) if rank == ROOT else None
            return partial(dist.gather, x, pieces, ROOT, group=group)
        case "scatter":
            pieces = list(x.chunk(size)) if rank == ROOT else None
            return partial(dist.scatter, out, pieces, ROOT, group=group)
    send, recv = partial(dist.send, x, group=group), partial(dist.recv, out, group=group)
    return ping_pong(rank, size, send, recv)


def _through_group(setting: Setting, group: Any, through_sockets: bool = False) -> Ways:
    import torch

    arrays = setting.arrays(in_place=("all_reduce", "reduce", "broadcast"))

    def case(collective: str, count: int) -> Case:
        x, out = arrays(collective, count)
        call = _torch_call(collective, tensor(x), tensor(out), group)
        return Case(x, out, call, f"torch {torch.__version__}", collective, through_sockets)

    def tensor(array: Any) -> Any:
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.as_tensor(array)

    return _ways("direct", case, COLLECTIVES)


def _staged(setting: Setting, group: Any) -> Ways:
    """Copy to pinned host memory, make the call there, and copy the result back."""
    import torch

    arrays = setting.arrays(in_place=())
    pinned = torch.zeros(2, setting.longest, dtype=torch.float32, pin_memory=True)

    def case(collective: str, count: int) -> Case:
        x, out = arrays(collective, count)
        host_x, host_out = pinned[0, : len(x)], pinned[1, : len(out)]
        on_host = _torch_call(collective, host_x, host_out, group)

        def call() -> None:
            host_x.copy_(x)  # Blocks, so the last call's copy out of `host_out` is over too.
            on_host()
            out.copy_(host_out, non_blocking=True)

        return Case(x, out, call, f"torch {torch.__version__}, through the host", collective)

    return _ways("staged", case, _GLOO_STAGED)


CONTENDERS: dict[str, Callable[[Setting], Ways]] = {
    "clique": _clique,
    "backend": _backend,
    "symmetric": _symmetric,
    "floor": _floor,
    "mpi": _mpi,
    "gloo": _gloo,
    "nccl": _nccl,
    "symm": _symmetric_memory,
}
"""Sets a contender up, on all ranks together, and gives its ways."""
