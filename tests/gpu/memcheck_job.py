"""A rank that runs the collectives and the codec, on arrays that end where their allocations do."""

import time

import numpy as np
import pytest

import clique_client as clique
import gpu_tools as gpu
import logfmt_model as model
from clique_client import logfmt
from clique_client._runtime import cuda_driver
from clique_client._runtime.base import Capability


def mapped_first(comm, side):
    """The sanitizer takes for invalid what is mapped after a kernel's launch."""

    def allocate(nbytes):
        memory = gpu.cupy().cuda.memory._malloc(nbytes)
        exports = comm._dispatcher.gpu._sharing.exports
        exports.find(memory.ptr, nbytes, 2 >> comm.rank, memory, False)
        while not all(
            each.is_mapped(exports._tables) for each in tuple(exports._entries.values())[-1:]
        ):
            time.sleep(1e-3)
        side.barrier()
        return memory

    return allocate


for spin in (False, True):
    with pytest.MonkeyPatch.context() as patch, clique.init(timeout=60) as comm:
        # The sanitizer does not run under MPS. Time-sliced ranks can spin too, only slowly.
        runtime = cuda_driver().runtime(0)
        if spin:
            patch.setattr(runtime, "capabilities", runtime.capabilities & ~Capability.GATES)
        comm.barrier(device="cuda")
        gpu.cupy().cuda.set_allocator(mapped_first(comm, comm.split(0)))
        for nbytes in gpu.BYTES.values():
            for dtype, extra in (("float32", 0), ("uint8", 3)):
                count = nbytes // np.dtype(dtype).itemsize + extra
                x = gpu.mine(comm, count, dtype)
                gpu.check(comm, comm.all_reduce(x))
                comm.all_reduce(x[1:])
                comm.all_reduce(x[::-2] if comm.rank else x[: (count + 1) // 2])
        for count in (2 * 333, 2 * 700_001):
            x = gpu.mine(comm, count, "uint16")
            comm.all_to_all(comm.all_gather(comm.reduce_scatter(comm.broadcast(x))))
            comm.synchronize(), time.sleep(0.5 * comm.rank)  # until the staging is mapped
            comm.send(x[::-1], 1) if comm.rank == 0 else comm.recv(x, 0)
            comm.recv(x[1:], 1) if comm.rank == 0 else comm.send(x[1:], 0)
        assert ("kernels spin" in comm.explain(x)) == spin
        comm.synchronize()
        comm.barrier()
gpu.cupy().cuda.set_allocator(None)
for count in (100, 128, 70_001):
    wire = logfmt.encode(gpu.upload(model.gaussian(count, scale=0.35)), 1.0).copy()
    logfmt.decode(wire, count, 1.0)
with pytest.raises(ValueError, match="damaged"):
    logfmt.decode(wire, count, 0.0)  # every group is taken for raw, which runs past the end
print("checked")
