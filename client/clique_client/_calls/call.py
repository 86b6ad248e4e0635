"""A checked call, for the parts of the client that are in Python."""

import functools
import hashlib
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from clique_client import _arrays
from clique_client._arrays import View
from clique_kernels.compiler import Program
from clique_proto.layout import Collective, Device, DType, Op

_SIGNATURE = struct.Struct("qQQQ6BH")
# An enum takes ten times as long to look up its own members.
_COLLECTIVES = {int(each): each for each in Collective}
_DTYPES = {int(each): each for each in DType}
_OPS = {int(each): each for each in Op}


class RankInfo(NamedTuple):
    rank: int
    size: int


class Procedure(NamedTuple):
    """Queues a call's own kernels. `run` is given the GPU engine's `LaunchContext`, and must
    call its `log`."""

    program: Program
    run: Callable[[Any], None]


@dataclass(slots=True)
class Call:
    collective: Collective
    device: int | None = None  # the CUDA device's number, or None for the host
    dtype: DType = DType.NONE
    op: Op = Op.NONE
    root: int = 0  # or the peer; of a dispatch or a norm, whether it is in fp8
    count: int = 0
    digest: int = 0
    row: int = 0  # its shape, where a call splits or joins rows; or what the experts' call follows
    source: View | None = None
    target: View | None = None
    # In bytes, for each rank: how the source is cut, and how the target is joined. A call that
    # does neither has its one length in `sends`.
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    result: Any = None
    tag: int = 0
    codec: int = 0
    # What to run instead of the engine's own algorithms. `on_host` is given the call's number.
    on_host: Callable[[int], None] | None = None
    on_gpu: Procedure | None = None
    # Of an all_reduce_norm. `then` is given the stream, once the sum is in the target.
    residual: View | None = None
    then: Callable[[int], None] | None = None

    @classmethod
    def signed(cls, signature: bytes) -> "Call":
        """As much of one as its signature says. That of a message has its tag for a number."""
        tag, count, digest, row, kind, _, dtype, op, root, _, codec = _SIGNATURE.unpack(signature)
        codes = (_COLLECTIVES[kind], None, _DTYPES[dtype], _OPS[op])
        return cls(*codes, root, count, digest, row, tag=tag, codec=codec)

    def signature(self, number: int, captured: bool = False) -> bytes:
        device = Device.CPU if self.device is None else Device.CUDA
        codes = (self.collective, device, self.dtype, self.op, self.root, captured, self.codec)
        return _SIGNATURE.pack(number, self.count, self.digest, self.row, *codes)

    @property
    def is_refused(self) -> bool:
        """Of a send or recv."""
        return self.dtype is DType.NONE

    def current_stream(self) -> int:
        assert self.device is not None
        if view := self.source or self.target:
            return view.current_stream(self.device)
        return _arrays.default_stream(self.device)


@functools.lru_cache(256)
def digest(*details: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(details).encode(), digest_size=8).digest())
