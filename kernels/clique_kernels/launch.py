"""Loads the CUDA kernels as CuPy RawKernels, and launches those that Python queues.

Each has one struct for an argument: see `cuda/arguments.cuh`.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from clique_kernels import _host, compiler, shapes
from clique_kernels.compiler import Program

_COMM = struct.Struct("3Q5I4x")


class DeviceComm(NamedTuple):
    control: int
    workspaces: int
    stride: int
    rank: int
    size: int
    seq: int
    one_gpu: bool = False
    tag: int = 0

    def pack(self) -> bytes:
        return _COMM.pack(*self)


class _Stream(NamedTuple):
    """All that CuPy asks of a stream."""

    ptr: int


class Kernels:
    """A program, loaded into the current context."""

    def __init__(self, program: Program, architecture: int) -> None:
        module = cupy.RawModule(path=compiler.cubin_path(program, architecture))
        self._kernels = {name: module.get_function(name) for name in program.kernels}
        for kernel in self._kernels.values():
            kernel.compile()  # a lazy load at the first launch could wait behind a spinning kernel
        self.functions = {name: int(kernel.kernel.ptr) for name, kernel in self._kernels.items()}

    def move(
        self,
        blocks: int,
        comm: DeviceComm,
        sources: Sequence[int],
        targets: Sequence[int],
        nbytes: int,
        stream: int,
    ) -> None:
        """Combine the sources in order, into every target."""
        argument = _host.pack_move(comm.pack(), sources, targets, nbytes)
        self._launch("move", blocks, shapes.THREADS, argument, stream)

    def launch(
        self, name: str, blocks: int, comm: DeviceComm | None, rest: bytes, stream: int
    ) -> None:
        """One of the codec's or the experts' kernels. `rest` follows `comm`, if it has one."""
        argument = comm.pack() + rest if comm else rest
        self._launch(name, blocks, shapes.CODEC_THREADS, argument, stream)

    def strided(
        self,
        array: int,
        axes: Sequence[tuple[int, int]],
        start: int,
        nbytes: int,
        packed: int,
        unpack: bool,
        stream: int,
    ) -> None:
        """Copy bytes `start` onward of an array, whose last axis is a contiguous run of bytes."""
        blocks, argument = _host.pack_strided(array, axes, start, nbytes, packed, unpack)
        self._launch("strided", blocks, shapes.THREADS, argument, stream)

    def _launch(self, name: str, blocks: int, threads: int, argument: bytes, stream: int) -> None:
        by_value = np.frombuffer(argument, _opaque(len(argument)))
        self._kernels[name]((blocks,), (threads,), (by_value,), stream=_Stream(stream))


class Diverted(Kernels):
    """Gives each launch's function, blocks, threads, argument and stream to `take`, not CuPy."""

    def __init__(self, kernels: Kernels, take: Callable[[int, int, int, bytes, int], None]) -> None:
        self.functions, self._take = kernels.functions, take

    def _launch(self, name: str, blocks: int, threads: int, argument: bytes, stream: int) -> None:
        self._take(self.functions[name], blocks, threads, argument, stream)


@functools.cache
def _opaque(nbytes: int) -> np.dtype[Any]:
    return np.dtype(f"V{nbytes}")  # NumPy would describe one with fields anew at every launch
