"""Describes each data call in terms that both engines understand, or refuses it.

The extension's quick calls (`quick.cpp`) make the same signatures for what they take.
"""

import functools
import hashlib
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from clique_client import _arrays, _checks, _codec, _numbers
from clique_client._arrays import View
from clique_client._gpu import encoded_all_reduce
from clique_client._gpu.stage import Procedure
from clique_kernels._host import row_code
from clique_proto.layout import Collective, Device, DType, Op

_SIGNATURE = struct.Struct("qQQQ6BH")


class Who(NamedTuple):
    rank: int
    size: int


@dataclass(slots=True)
class Call:
    collective: Collective
    device: int | None = None  # the CUDA device's number, or None for the host
    dtype: DType = DType.NONE
    op: Op = Op.NONE
    root: int = 0  # or the peer; of a dispatch, whether it is in fp8
    count: int = 0
    digest: int = 0
    row: int = 0  # the shape of one, where the call splits or joins rows
    source: View | None = None
    target: View | None = None
    # In bytes, for each rank: how the source is cut, and how the target is joined. A call that
    # does neither has its one length in `sends`.
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    result: Any = None
    tag: int = 0
    codec: int = 0
    is_matched: bool = False  # a GPU message to which the peer has answered
    # What to run instead of the engine's own algorithms. `on_host` is given the call's number.
    on_host: Callable[[int], None] | None = None
    on_gpu: Procedure | None = None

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


def note_signature(collective: Collective, peer: int, tag: int) -> bytes:
    """Of a message that the client sends or receives for itself."""
    return _SIGNATURE.pack(tag, 0, 0, 0, collective, Device.CPU, 0, 0, peer, 0, 0)


@functools.lru_cache(256)
def digest(*details: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(details).encode(), digest_size=8).digest())


def barrier(who: Who, device: object) -> Call:
    return Call(Collective.BARRIER, _checks.device(device))


def all_reduce(who: Who, x: object, op: object, out: object, codec: object = None) -> Call:
    call = _whole(Collective.ALL_REDUCE, source := _arrays.view(x), op)
    call.source = source
    call.target, call.result = _in_place_or_out(source, x, out)
    if codec is not None:
        code = _codec.code(_codec.parse(codec))
        _codec.check_reduction(source, op)
        if who.size > 1:  # or else nothing travels
            call.codec = call.digest = code  # a call with a digest is never given a recipe
            call.on_gpu = encoded_all_reduce.procedure(source, call.target, call.op, code)
    return call


def reduce(who: Who, x: object, op: object, root: object, out: object) -> Call:
    call = _whole(Collective.REDUCE, source := _arrays.view(x), op)
    call.source, call.root = source, _checks.rank("root", root, who.size)
    if who.rank == call.root:
        call.target, call.result = _in_place_or_out(source, x, out)
    return call


def broadcast(who: Who, x: object, root: object) -> Call:
    call = _whole(Collective.BROADCAST, view := _arrays.view(x))
    call.root, call.result = _checks.rank("root", root, who.size), x
    if who.rank == call.root:
        call.source = view
    else:
        call.target = _checks.writable(view, "x")
    return call


def all_gather(who: Who, x: object, out: object, counts: object) -> Call:
    return _join(Collective.ALL_GATHER, who, x, out, counts, True)


def gather(who: Who, x: object, root: object, out: object) -> Call:
    root = _checks.rank("root", root, who.size)
    call = _join(Collective.GATHER, who, x, out, None, who.rank == root)
    call.root = root
    return call


def reduce_scatter(who: Who, x: object, op: object, out: object, counts: object) -> Call:
    source = _arrays.view(x)
    rows = _checks.cut("counts", counts, source, who.size)
    return _split(_start(Collective.REDUCE_SCATTER, source, op), who, source, out, rows)


def scatter(who: Who, x: object, root: object, out: object) -> Call:
    root = _checks.rank("root", root, who.size)
    if who.rank == root or (x is not None and out is None):
        source = _arrays.view(x)
        rows = _checks.cut("", None, source, who.size)
        call = _split(_start(Collective.SCATTER, source), who, source, out, rows)
        call.source = source if who.rank == root else None
    elif out is None:
        raise ValueError("off the root, scatter needs out: it gives the shape and the type")
    else:
        target = _checks.writable(_arrays.view(out), "out")
        call = _start(Collective.SCATTER, target)
        call.count, call.sends = target.count, (target.nbytes,) * who.size
        call.row = row_code(target.shape[1:])
        call.target, call.result = target, out
    call.root = root
    return call


def all_to_all(who: Who, x: object, out: object, send_counts: object, recv_counts: object) -> Call:
    call = _start(Collective.ALL_TO_ALL, source := _arrays.view(x))
    sent = _checks.cut("send_counts", send_counts, source, who.size)
    if recv_counts is not None:
        received = _checks.counts("recv_counts", recv_counts, who.size)
    elif len(set(sent)) == 1:
        received = sent
    elif out is not None:
        received = _checks.cut("recv_counts", None, _arrays.view(out), who.size)
    else:
        raise ValueError("uneven send_counts need recv_counts")
    shape = (sum(received), *source.shape[1:])
    call.target, call.result = _checks.output(out, source, shape, 0 if sent == received else None)
    call.source, call.sends, call.receives = source, _bytes(source, sent), _bytes(source, received)
    call.row = row_code(source.shape[1:])
    return call


def message(who: Who, collective: Collective, x: object, peer: object, tag: object) -> Call:
    call = _whole(collective, view := _arrays.view(x))
    call.root, call.tag = _checks.rank("peer", peer, who.size), _checks.tag(tag)
    if collective is Collective.SEND:
        call.source = view
    else:
        call.target = _checks.writable(view, "x")
    call.result = x
    return call


def _start(collective: Collective, view: View, op: object = Op.NONE) -> Call:
    if op is not Op.NONE:
        return Call(collective, view.device, *_numbers.reduction(view.dtype, op))
    call = Call(collective, view.device, _numbers.code_of(view.dtype))
    if call.dtype is DType.OTHER:
        call.digest = digest(str(view.dtype))
    return call


def _whole(collective: Collective, view: View, op: object = Op.NONE) -> Call:
    call = _start(collective, view, op)
    call.count, call.sends = view.count, (view.nbytes,)
    return call


def _in_place_or_out(source: View, x: object, out: object) -> tuple[View, object]:
    if out is None:
        return _checks.writable(source, "x"), x
    return _checks.output(out, source, source.shape, 0)


def _join(
    collective: Collective, who: Who, x: object, out: object, counts: object, takes: bool
) -> Call:
    call = _start(collective, source := _arrays.view(x))
    own = source.shape[0] if source.shape else 1
    rows = (own,) * who.size if counts is None else _checks.counts("counts", counts, who.size)
    if rows[who.rank] != own:
        raise ValueError(f"counts gives this rank {rows[who.rank]} rows, but x has {own}")
    call.source, call.receives = source, _bytes(source, rows)
    _sign_pieces(call, source, rows)
    if takes:
        shape, before = (sum(rows), *source.shape[1:]), sum(call.receives[: who.rank])
        call.target, call.result = _checks.output(out, source, shape, -before)
    return call


def _split(call: Call, who: Who, source: View, out: object, rows: tuple[int, ...]) -> Call:
    call.source, call.sends = source, _bytes(source, rows)
    _sign_pieces(call, source, rows)
    shape, before = (rows[who.rank], *source.shape[1:]), sum(call.sends[: who.rank])
    call.target, call.result = _checks.output(out, source, shape, before)
    return call


def _bytes(view: View, rows: tuple[int, ...]) -> tuple[int, ...]:
    row_bytes = math.prod(view.shape[1:]) * view.dtype.itemsize
    return tuple(count * row_bytes for count in rows)


def _sign_pieces(call: Call, view: View, rows: tuple[int, ...]) -> None:
    """The count is that of one piece; if they are uneven, that of all, with a digest of each."""
    row, call.row = math.prod(view.shape[1:]), row_code(view.shape[1:])
    pieces = tuple(count * row for count in rows)
    if len(set(pieces)) == 1:
        call.count = pieces[0]
    else:
        call.count, call.digest = sum(pieces), digest(call.digest, pieces)
