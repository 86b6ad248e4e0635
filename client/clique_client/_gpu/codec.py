"""`logfmt.encode` and `decode` on the GPU."""

import struct

import numpy as np

from clique_client import _codec
from clique_client._arrays import View
from clique_client._arrays.blank import blank
from clique_client._errors import UnsupportedError
from clique_client._gpu.ledger import follow_producer
from clique_client._runtime import cuda_driver
from clique_kernels import compiler, shapes

_MESSAGE = struct.Struct("8QI4x")  # as in logfmt.cu
_WORD = np.dtype(np.uint32)
_TILE = 32 * shapes.GROUP
_WARPS = shapes.CODEC_THREADS // 32


def encode(values: View, codec: int, wire: View) -> int:
    """Returns the message's length."""
    return _run(values, wire, codec, encoding=True)


def decode(wire: View, codec: int, values: View) -> int:
    """Returns the length that the metadata gives. Nothing is decoded unless the message has it."""
    return _run(wire, values, codec, encoding=False)


def _run(given: View, made: View, codec: int, encoding: bool) -> int:
    count = (given if encoding else made).count
    if not count:
        return 0
    assert made.device is not None
    runtime, stream = cuda_driver().runtime(made.device), made.current_stream(made.device)
    with runtime.selected():
        if runtime.capture(stream):
            raise UnsupportedError(
                "a graph cannot hold this: a message's length depends on its data"
            )
        kernels = runtime.load(compiler.MESSAGES)
        follow_producer(runtime, stream, given.producer)
        aligned = given
        if given.strides is not None or given.address % (shapes.PACK_BYTES if encoding else 4):
            if len(given.axes()) > shapes.MAX_AXES:
                raise UnsupportedError(f"the array has over {shapes.MAX_AXES - 1} strided axes")
            aligned = blank(made, (given.nbytes,), np.dtype(np.uint8))
            runtime.common_kernels().strided(
                given.address, given.axes(), 0, given.nbytes, aligned.address, False, stream
            )

        warps = count // _TILE + 2  # a tile may be incomplete, and the last values follow it
        lengths = [warps, warps // 32 + 1, warps // 1024 + 1, 1]
        counts = blank(made, (sum(lengths),), np.dtype(np.int32))
        runtime.fill(counts.address, 0, counts.count, stream)
        tables = [counts.address + 4 * sum(lengths[:index]) for index in range(4)]
        values, wire = (aligned, made) if encoding else (made, aligned)
        argument = _MESSAGE.pack(values.address, wire.address, count, wire.nbytes, *tables, codec)
        blocks = -(-warps // _WARPS)
        if encoding:  # its second kernel usually has nothing to do, so the grid is kept small
            grids = {"encode": blocks, "encode_rest": min(blocks, 32 * runtime.multiprocessors)}
        else:
            grids = {"count_raw": blocks, "decode": blocks}
        for name, grid in grids.items():
            kernels.launch(name, grid, None, argument, stream)
        raw = np.empty(lengths[2], _WORD)
        runtime.copy(raw.ctypes.data, tables[2], raw.nbytes, stream)
    cast = count // shapes.GROUP - int(raw.sum())
    return _codec.longest_message(count) - cast * _codec.SAVED_BYTES
