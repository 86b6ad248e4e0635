"""Placements of ranks on the GPU, and what the ranks use. Nothing here needs CuPy to import."""

import ctypes
import functools
import shutil
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import harness
import reference

# One size for each algorithm on 3 or 4 ranks, and none a multiple of 16 bytes.
BYTES = {"push": 1000, "one-shot": 250_004, "two-shot": 1_500_004, "large": 5_000_004}
COUNTS = [nbytes // 4 for nbytes in BYTES.values()]


def on(*placements):
    """Run a module's tests on each (kind, size)."""
    ids = [f"{kind}{size}" for kind, size in placements]
    return [pytest.mark.gpu, pytest.mark.parametrize("_pool", placements, ids=ids, indirect=True)]


@contextmanager
def placed(kind, size, env=None):
    """Yields a function that starts ranks: as "processes", under "mps", as "threads", or
    "mixed", which is two threads in each process."""
    with ExitStack() as stack:
        # Streams of one process that wait for each other must not share a hardware queue.
        shared = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"} if kind in ("threads", "mixed") else {}
        if kind == "mps":
            from clique_client._cli.mps import private_mps

            if not shutil.which("nvidia-cuda-mps-control"):
                pytest.skip("needs nvidia-cuda-mps-control")
            shared = stack.enter_context(private_mps())

        def start():
            threads = {"threads": size, "mixed": 2}.get(kind, 1)
            ranks = harness.Ranks(
                size, threads=threads, env=lambda rank: shared | (env(rank) if env else {})
            )
            ranks.kind = kind
            stack.callback(lambda: any(p.is_alive() for p in ranks.processes) and ranks.close())
            return ranks

        yield start


def architecture():
    driver, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(major), 75, 0)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, 0)
    return 10 * major.value + minor.value


def total_bytes():
    total = ctypes.c_size_t()
    ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(total), 0)
    return total.value


def cupy():
    import cupy

    return cupy


def new_stream():
    return cupy().cuda.Stream(non_blocking=True)


def upload(array):
    result = cupy().empty(array.shape, array.dtype)
    write(result, np.ascontiguousarray(array))
    return result


def write(x, array):
    """Ordered on the current stream. Raw copies take every type, and compile nothing."""
    if x.nbytes:
        x.data.copy_from_host_async(array.ctypes.data, x.nbytes, cupy().cuda.get_current_stream())


def download(x):
    stream = cupy().cuda.get_current_stream()
    stream.synchronize()
    array = np.empty(x.shape, x.dtype)
    if x.nbytes:
        x.data.copy_to_host_async(array.ctypes.data, x.nbytes, stream)
        stream.synchronize()
    return array


def poison(x):
    """NaN in every float type."""
    if x.nbytes:
        x.data.memset_async(0xFF, x.nbytes, cupy().cuda.get_current_stream())


def mine(comm, count, dtype="float32", round=0):
    return upload(reference.data(comm.rank, count, dtype, round))


def check(comm, x, round=0, op="sum"):
    want = reference.expected(comm.size, x.size, x.dtype, round, op)
    reference.assert_same_bits(download(x), want, f"{op} of {x.size} x {x.dtype}, round {round}")


def check_every_algorithm(comm, round=0):
    for count in COUNTS:
        check(comm, comm.all_reduce(mine(comm, count, round=round)), round)


@functools.cache
def _busy_kernel():
    source = r"""
    extern "C" __global__ void busy(long long ns) {
      long long start, now;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
      do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < ns);
    }"""
    return cupy().RawKernel(source, "busy")


def keep_busy(seconds, blocks=1, threads=1):
    """Occupy the current stream. The first use loads a kernel, which may wait for the GPU."""
    cupy().cuda.runtime.setDevice(0)  # a new thread has no context
    _busy_kernel()((blocks,), (threads,), (np.int64(seconds * 1e9),))


def capture(comm, function):
    """A graph of what `function` queues on the current stream, ready to launch on every rank."""
    stream = cupy().cuda.get_current_stream()
    stream.begin_capture()
    try:
        function()
    finally:
        graph = stream.end_capture()
    graph.upload(stream)
    stream.synchronize()
    comm.barrier()
    return graph


class OnGpu:
    """Where `mix.Mix` keeps its arrays."""

    device = "cuda"
    types = ()
    upload = staticmethod(upload)

    def write(self, x, array):
        write(x, np.ascontiguousarray(array))

    def download(self, x):
        if x.flags.c_contiguous:
            return download(x)
        # Every other row of a whole array. A packed copy would compile a kernel for each type.
        whole = cupy().ndarray((2 * len(x), *x.shape[1:]), x.dtype, x.data)
        return download(whole)[::2]
