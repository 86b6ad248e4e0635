"""`logfmt.encode` and `decode` on the GPU: one launch, and one wait."""

import collections
import ctypes
import struct

import numpy as np

from clique_client._arrays import View
from clique_client._arrays.blank import blank
from clique_client._calls import codec_options
from clique_client._core.errors import UnsupportedError
from clique_client._gpu.markers import follow_producer
from clique_client._runtime import cuda_driver
from clique_client._runtime.base import DeviceError, Runtime
from clique_kernels import compiler, shapes

_MESSAGE = struct.Struct("7QI4x")  # as in logfmt.cu
_LAST_SERIAL = 2**31 - 1
_FEWEST_LINKS = 1 << 15  # enough to encode 1 GiB


class _Chain:
    """The memory through which a kernel's blocks count raw groups (`chain.cuh`). It serves one
    call at a time, and is never freed: a free would wait for the whole GPU."""

    def __init__(self, runtime: Runtime, links: int) -> None:
        from clique_kernels.launch import Diverted  # it imports CuPy

        self.kernels = Diverted(runtime.load(compiler.MESSAGES), runtime.native().launch)
        self._runtime = runtime
        self._links = links
        self._address = runtime.allocate(8 * links)
        self._outcome = (ctypes.c_uint32 * 2).from_address(runtime.allocate_pinned(8))
        self._serial = 0

    def prepare(self, stream: int) -> tuple[int, int, int]:
        """The kernel's `Chain`."""
        self._serial = self._serial % _LAST_SERIAL + 1
        if self._serial == 1:
            self._runtime.fill(self._address, 0, 2 * self._links, stream)
        self._outcome[1] = 0
        return self._address, ctypes.addressof(self._outcome), self._serial

    def total(self) -> int:
        if self._outcome[1]:
            raise DeviceError("the GPU did not start the codec's blocks in order")
        return int(self._outcome[0])


# By device and number of links.
_idle: dict[tuple[int, int], list[_Chain]] = collections.defaultdict(list)


def encode(values: View, codec: int, wire: View) -> int:
    """Returns the message's length."""
    return _run(values, wire, codec, encoding=True)


def decode(wire: View, codec: int, values: View) -> int:
    """Returns the length that the metadata gives. The values mean nothing unless the message has
    that length."""
    return _run(wire, values, codec, encoding=False)


def _run(given: View, made: View, codec: int, encoding: bool) -> int:
    count = (given if encoding else made).count
    if not count:
        return 0
    assert made.device is not None
    runtime, stream = cuda_driver().runtime(made.device), made.current_stream(made.device)
    groups = count // shapes.GROUP
    blocks = -(-groups // (shapes.ENCODE_GROUPS if encoding else shapes.DECODE_GROUPS)) or 1
    links = max(1 << (blocks - 1).bit_length(), _FEWEST_LINKS)
    idle = _idle[made.device, links]
    with runtime.selected():
        if runtime.capture(stream):
            raise UnsupportedError(
                "a graph cannot hold this: a message's length depends on its data"
            )
        follow_producer(runtime, stream, given.producer)
        if given.strides is not None or given.address % (shapes.PACK_BYTES if encoding else 4):
            given = _aligned_copy(given, made, runtime, stream)
        values, wire = (given, made) if encoding else (made, given)
        try:
            chain = idle.pop()
        except IndexError:
            chain = _Chain(runtime, links)
        arrays = (values.address, wire.address, count, wire.nbytes)
        argument = _MESSAGE.pack(*arrays, *chain.prepare(stream), codec)
        chain.kernels.launch("encode" if encoding else "decode", blocks, None, argument, stream)
        runtime.synchronize_stream(stream)
    cast = groups - chain.total()
    idle.append(chain)
    return codec_options.longest_message(count) - cast * codec_options.SAVED_BYTES


def _aligned_copy(view: View, model: View, runtime: Runtime, stream: int) -> View:
    if len(view.axes()) > shapes.MAX_AXES:
        raise UnsupportedError(f"the array has over {shapes.MAX_AXES - 1} strided axes")
    copy = blank(model, (view.nbytes,), np.dtype(np.uint8))
    runtime.common_kernels().strided(
        view.address, view.axes(), 0, view.nbytes, copy.address, False, stream
    )
    return copy
