"""Launches the CUDA kernels, as CuPy RawKernels with one struct for an argument.

Each format here is that of a struct in `cuda/`. Where one ends with a serial number it is left
zero: only recipes set it.
"""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from clique_kernels import compiler, shapes
from clique_kernels.compiler import Program

_MEETING = struct.Struct("3Q4I")
_LOCAL_CALL = struct.Struct("3Q8x")
_WORD = struct.Struct("Q")
_MOVES = struct.Struct("2I")
_MOVE = struct.Struct("Q4H")
_STRIDED = struct.Struct("4Q2IQ")
_AXIS = struct.Struct("Qq")
_MOST_COPY_BLOCKS = 2048


class Meeting(NamedTuple):
    control: int
    workspaces: int
    stride: int
    rank: int
    size: int
    ticket: int
    one_gpu: bool = False


class Move(NamedTuple):
    sources: Sequence[int]
    targets: Sequence[int]
    nbytes: int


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

    def local(
        self,
        name: str,
        blocks: int,
        meeting: Meeting,
        source: int,
        target: int,
        nbytes: int,
        stream: int,
    ) -> None:
        """`push` or `one_shot`."""
        threads = shapes.PUSH_THREADS if name == "push" else shapes.THREADS
        argument = _MEETING.pack(*meeting) + _LOCAL_CALL.pack(source, target, nbytes)
        self._launch(name, blocks, threads, argument, stream)

    def moves(
        self,
        name: str,
        blocks: int,
        meeting: Meeting,
        moves: Sequence[Move],
        stream: int,
        then_meet: bool = False,
    ) -> None:
        """`two_shot` or `move`, on one of the `batches`."""
        table = b""
        pointers: list[int] = []
        for sources, targets, nbytes in moves:
            aligned = math.gcd(*sources, *targets) % shapes.PACK_BYTES == 0
            table += _MOVE.pack(nbytes, len(pointers), len(sources), len(targets), aligned)
            pointers += sources
            pointers += targets
        argument = (
            _MEETING.pack(*meeting)
            + _MOVES.pack(len(moves), then_meet)
            + table.ljust(shapes.MAX_MOVES * _MOVE.size, b"\0")
            + struct.pack(f"{len(pointers)}Q", *pointers).ljust(8 * shapes.MAX_POINTERS, b"\0")
            + _WORD.pack(0)
        )
        self._launch(name, blocks, shapes.THREADS, argument, stream)

    def launch(
        self, name: str, blocks: int, meeting: Meeting | None, rest: bytes, stream: int
    ) -> None:
        """One of the codec's or the experts' kernels. `rest` follows the meeting, if it has one."""
        argument = _MEETING.pack(*meeting) + rest if meeting else rest
        self._launch(name, blocks, shapes.CODEC_THREADS, argument, stream)

    def attend(self, name: str, meeting: Meeting, at_gates: int, stream: int) -> None:
        """`meet`, `admit`, `dismiss` or `accept`."""
        argument = _MEETING.pack(*meeting) + _WORD.pack(at_gates)
        self._launch(name, 1, shapes.MEET_THREADS, argument, stream)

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
        *outer, (run, _) = axes
        strides = (stride for _, stride in outer)
        unit = math.gcd(
            shapes.PACK_BYTES, array, packed, start, nbytes, run if outer else 0, *strides
        )
        table = b"".join(_AXIS.pack(*axis) for axis in [(run // unit, unit), *reversed(outer)])
        count = nbytes // unit
        argument = _STRIDED.pack(array, packed, start // unit, count, unit, unpack, len(axes))
        argument += table.ljust(shapes.MAX_AXES * _AXIS.size, b"\0")
        blocks = min(-(-count // shapes.THREADS), _MOST_COPY_BLOCKS)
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


def array_words(name: str) -> range:
    """Which 64-bit words of a kernel's argument hold an address in some rank's array, or 0."""
    if name in ("push", "one_shot"):
        return range(_MEETING.size // 8, _MEETING.size // 8 + 2)
    first = (_MEETING.size + _MOVES.size + shapes.MAX_MOVES * _MOVE.size) // 8
    return range(first, first + shapes.MAX_POINTERS * (name in ("two_shot", "move")))


def batches(moves: Sequence[Move]) -> list[list[Move]]:
    """The moves in groups that each fit one launch."""
    groups: list[list[Move]] = []
    room = 0
    for move in moves:
        needed = len(move.sources) + len(move.targets)
        if needed > room or len(groups[-1]) == shapes.MAX_MOVES:
            groups.append([])
            room = shapes.MAX_POINTERS
        groups[-1].append(move)
        room -= needed
    return groups


@functools.cache
def _opaque(nbytes: int) -> np.dtype[Any]:
    return np.dtype(f"V{nbytes}")  # NumPy would describe one with fields anew at every launch
