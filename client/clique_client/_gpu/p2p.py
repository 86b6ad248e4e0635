"""send and recv between GPUs.

The two ranks match on the host, and each then queues its part on a side stream: the sender opens a
gate, and the receiver copies from the sender's array and opens a gate in return. A wait at a gate
is queued only after the peer has said that its opening is queued, behind nothing that a late rank
holds up. So no order of posting can deadlock, whichever streams share a hardware queue.

An array that cannot be shared goes in rounds through its sender's staging. If the receiver cannot
reach the sender's GPU, the rounds go through the sender's window in host memory.
"""

import contextlib
import ctypes
import itertools
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from clique_client._arrays import View
from clique_client._bootstrap.session import Session
from clique_client._calls.call import Call, note_signature
from clique_client._gpu import callers
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.inflight import Inflight
from clique_client._gpu.markers import mark_after
from clique_client._gpu.peer_access import Probe, warn_of_fallback
from clique_client._gpu.sharing import Sharing
from clique_client._runtime.base import Capture, DeviceError, Runtime
from clique_client._shm.p2p_progress import P2pOp
from clique_client._shm.plan import WINDOW_BYTES
from clique_kernels import shapes
from clique_kernels._host import Marker, add_reasons_to_wait
from clique_kernels.launch import DeviceComm, Diverted, Kernels
from clique_proto import layout
from clique_proto.layout import Collective, P2pGates, RankBlock, rank_offset

# A serial number, the GPU, the declared memory, whether that is staging, and the `Probe`'s offer.
_OFFER = struct.Struct("Q16s3Q?Q64s")
_UNREACHABLE = (0, 0, 0)
_STAGING_BYTES = 32 << 20
_Offer = ctypes.c_char * _OFFER.size
_Flag = ctypes.c_char * 1
_FLAGS = [_Flag.from_buffer_copy(bytes([flag])) for flag in (False, True)]


class _SideStream:
    def __init__(self, runtime: Runtime) -> None:
        self.handle = runtime.create_stream()
        weakref.finalize(self, runtime.destroy_stream, self.handle).atexit = False


@dataclass
class _Transfer:
    call: Call
    view: View
    signature: bytes
    ready: Marker  # the caller's stream has reached the call
    stream: int
    capture: Capture | None
    held: list[object]
    gate_tag: int = 0  # once it has work on the stream
    heard: "ctypes.Array[ctypes.c_char]" = field(default_factory=_Flag)


class GpuP2p:
    """Needs no collective set-up, since only two ranks take part."""

    def __init__(
        self,
        session: Session,
        runtime: Runtime,
        sharing: Sharing,
        inflight: Inflight,
        control: int,
        windows: Sequence[int],
        counters: GpuCounters,
        cleanup: contextlib.ExitStack,
        peer_access_is_allowed: bool,
    ) -> None:
        self._session = session
        self._runtime = runtime
        self._sharing = sharing
        self._inflight = inflight
        self._control = control
        self._windows = windows
        self._staging = 0  # made when it is first needed
        self._lock = threading.Lock()
        self._pinned: dict[int, int] = {}
        self._counters = counters
        self._cleanup = cleanup
        self._probe = Probe(runtime, peer_access_is_allowed, cleanup)
        self._kernels = Diverted(runtime.common_kernels(), runtime.native().launch)
        self._eager_stream = _SideStream(runtime)
        self._graph_streams = weakref.WeakValueDictionary[int, _SideStream]()
        self._serials = itertools.count()
        self._senders: deque[int] = deque()  # the first has the gates, the staging and the window
        self._words = runtime.allocate(shapes.WORDS_BYTES)
        cleanup.callback(runtime.free, self._words)
        runtime.fill(self._words, 0, shapes.WORDS_BYTES // 4, self._eager_stream.handle)
        runtime.synchronize_stream(self._eager_stream.handle)

    def p2p_op(self, call: Call, stream: int) -> P2pOp:
        """Its result is a function that orders a stream after the transfer."""
        runtime, view = self._runtime, call.source or call.target
        assert view
        with runtime.selected():
            capture = runtime.capture(stream)
            side = self._side_stream(capture)
            ready = mark_after(runtime, stream, None if capture else view.producer)
        signature = call.signature(call.tag, bool(capture))
        transfer = _Transfer(call, view, signature, ready, side.handle, capture, [view.owner, side])
        add_reasons_to_wait(1)  # until the progress thread has launched it all
        try:
            yield from (self._send if call.source else self._receive)(transfer)
        finally:
            add_reasons_to_wait(-1)
            if transfer.gate_tag:
                with runtime.selected():
                    entry = self._inflight.open(side.handle, capture)
                    entry.held += transfer.held
                    entry.calls[transfer.gate_tag] = signature
                    self._inflight.commit(entry, side.handle, capture)
        return runtime.native().mark(side.handle).hold

    def _send(self, transfer: _Transfer) -> P2pOp:
        session, runtime = self._session, self._runtime
        view, stream = transfer.view, transfer.stream
        peer, serial = transfer.call.root, next(self._serials)
        with runtime.selected():
            declared, staged = self._declare(transfer)
        offer = _Offer()
        _OFFER.pack_into(offer, 0, serial, runtime.uuid, *declared, staged, *self._probe.offer)
        yield self._post(transfer.signature, offer)
        yield self._hear(peer, _reply_tag(serial), transfer)
        (reached,), transfer.call.is_matched = transfer.heard.raw, True
        direct = reached and not staged

        yield from self._await_earlier_calls(transfer)
        self._senders.append(serial)
        if len(self._senders) > 1:
            yield self._hear(session.rank, _turn_tag(serial), transfer)
        self._start(transfer, direct, _gate_tag(serial, peer, True))
        for start, nbytes in _rounds(view.nbytes, reached, staged):
            with runtime.selected():
                if not direct:
                    packed = self._staging if reached else self._window(session.rank)
                    _copy(self._kernels, view, start, nbytes, packed, False, stream)
                gate = self._gates(peer, session.rank) + P2pGates.ready.offset
                runtime.native().write_word(stream, gate, _gate_tag(serial, session.rank, False))
            yield self._tell(peer, _ready_tag(serial))
            yield self._hear(peer, _reply_tag(serial), transfer)
            with runtime.selected():
                gate = self._gates(session.rank, peer) + P2pGates.done.offset
                self._wait(stream, gate, _gate_tag(serial, peer, True))
                runtime.native().write_word(stream, gate, 0)
        self._senders.popleft()
        if self._senders:
            yield self._tell(session.rank, _turn_tag(self._senders[0]))

    def _receive(self, transfer: _Transfer) -> P2pOp:
        session, runtime, view, stream = (
            self._session,
            self._runtime,
            transfer.view,
            transfer.stream,
        )
        peer = transfer.call.root
        yield self._post(transfer.signature, offer := _Offer())
        transfer.call.is_matched = True
        serial, source, staged = self._accept(peer, offer.raw, transfer.held)
        yield from self._await_earlier_calls(transfer)
        yield self._tell(peer, _reply_tag(serial), bool(source))

        gate_tag = _gate_tag(serial, peer, False)
        comm = DeviceComm(
            self._control, self._words, 0, session.rank, session.size, gate_tag, tag=gate_tag
        )
        launches: list[tuple[int, int, int, bytes, int]] = []
        kernels = Diverted(self._kernels, lambda *launch: launches.append(launch))
        for start, nbytes in _rounds(view.nbytes, source, staged):
            # The launches are made ready while the sender is still at work.
            kernels.accept(comm, peer, stream)
            _copy(kernels, view, start, nbytes, source or self._window(peer), True, stream)
            if not start:
                self._start(transfer, source and not staged, gate_tag)
            yield self._hear(peer, _ready_tag(serial), transfer)
            with runtime.selected():
                self._wait(
                    stream, self._gates(session.rank, peer) + P2pGates.ready.offset, gate_tag
                )
                while launches:
                    runtime.native().launch(*launches.pop(0))
                runtime.native().write_word(
                    stream, self._gates(peer, session.rank) + P2pGates.done.offset, 1
                )
            yield self._tell(peer, _reply_tag(serial))

    def _await_earlier_calls(self, transfer: _Transfer) -> P2pOp:
        """Until the caller's stream has reached the message, or peers have made all that it may be
        waiting in. A note to itself lets the rank's other messages go on meanwhile."""
        rank, start = self._session.rank, time.monotonic()
        while not transfer.capture and callers.wait_for_peers() and not transfer.ready.done():
            time.sleep(min((time.monotonic() - start) / 16, 1e-3))
            yield self._tell(rank, tag := _turn_tag(next(self._serials)))
            yield self._hear(rank, tag, transfer)

    def _start(self, transfer: _Transfer, direct: int, gate_tag: int) -> None:
        transfer.gate_tag = gate_tag
        transfer.ready.hold(transfer.stream)
        with self._runtime.selected():
            self._inflight.open(transfer.stream, transfer.capture)
        self._counters.bytes += transfer.view.nbytes
        self._counters.staged_calls += not direct and transfer.view.nbytes > 0

    def _declare(self, transfer: _Transfer) -> tuple[tuple[int, int, int], bool]:
        """What the receiver is to read, and whether that is staging."""
        view, sharing, peer = transfer.view, self._sharing, transfer.call.root
        how = (peer, self._is_in_another_context(peer), bool(transfer.capture), transfer.held)

        def declare(address: int, nbytes: int, array: object) -> tuple[int, int, int] | None:
            return sharing.directory.declare(sharing.exports, address, nbytes, array, *how)

        if not view.nbytes:
            return _UNREACHABLE, False
        if view.strides is None and (declared := declare(view.address, view.nbytes, view.owner)):
            return declared, False
        with self._lock, contextlib.suppress(DeviceError):  # with no room, the window will do
            if not self._staging:
                self._staging = self._runtime.allocate(_STAGING_BYTES)
                self._cleanup.callback(self._runtime.free, self._staging)
                self._counters.device_bytes += _STAGING_BYTES
        declared = declare(self._staging, _STAGING_BYTES, None) if self._staging else None
        return declared or _UNREACHABLE, True

    def _accept(self, peer: int, offer: bytes, held: list[object]) -> tuple[int, int, bool]:
        """The serial number; this rank's address for the data, or 0; and whether it is staged."""
        serial, gpu, locator, name, region, staged, word, handle = _OFFER.unpack(offer)
        processes, sharing = self._session.processes, self._sharing
        same_process = processes[peer] == processes[self._session.rank]
        with self._runtime.selected():
            if gpu != self._runtime.uuid and (
                complaint := self._probe.complaint(peer, (word, handle), same_process)
            ):
                warn_of_fallback(complaint)
                locator = 0
            if region:
                held.append(keep := sharing.regions.get(region))
                locator *= keep is not None
            return serial, locator and sharing.imports.address_of(peer, locator, name, held), staged

    def _is_in_another_context(self, peer: int) -> bool:
        """A thread that has used no GPU yet may be about to use another."""
        session = self._session
        gpu = bytes(RankBlock.from_buffer(session.control, rank_offset(peer)).usage.gpu)
        return (
            gpu != self._runtime.uuid or session.processes[peer] != session.processes[session.rank]
        )

    def _side_stream(self, capture: Capture | None) -> _SideStream:
        if capture is None:
            return self._eager_stream
        known = self._graph_streams.get(capture.id)
        return known or self._graph_streams.setdefault(capture.id, _SideStream(self._runtime))

    def _window(self, rank: int) -> int:
        if rank not in self._pinned:
            with self._runtime.selected():
                self._pinned[rank] = self._runtime.pin(self._windows[rank], WINDOW_BYTES)
            self._cleanup.callback(self._runtime.unpin, self._windows[rank])
        return self._pinned[rank]

    def _gates(self, waiter: int, opener: int) -> int:
        gates = self._control + rank_offset(waiter) + RankBlock.p2p_gates.offset
        return gates + opener * ctypes.sizeof(P2pGates)

    def _wait(self, stream: int, gate: int, gate_tag: int) -> None:
        """The watchdog times the wait, by the tag that the stream shows meanwhile."""
        shown = self._control + rank_offset(self._session.rank) + RankBlock.p2p_wait.offset
        self._runtime.native().write_word(stream, shown, gate_tag)
        self._runtime.native().wait_for_any_bit(stream, gate)
        self._runtime.native().write_word(stream, shown, 0)

    def _post(self, signature: bytes, buffer: "ctypes.Array[ctypes.c_char]") -> int:
        return self._session.member.post(signature, ctypes.addressof(buffer), len(buffer))

    def _tell(self, peer: int, tag: int, flag: bool = True) -> int:
        return self._post(note_signature(Collective.SEND, peer, tag), _FLAGS[flag])

    def _hear(self, peer: int, tag: int, transfer: _Transfer) -> int:
        return self._post(note_signature(Collective.RECV, peer, tag), transfer.heard)


def _copy(
    kernels: Kernels, view: View, start: int, nbytes: int, packed: int, unpack: bool, stream: int
) -> None:
    if nbytes:
        kernels.strided(view.address, view.axes(), start, nbytes, packed, unpack, stream)


def _rounds(nbytes: int, reached: int, staged: bool) -> list[tuple[int, int]]:
    if (reached and not staged) or not nbytes:
        return [(0, nbytes)]
    width = _STAGING_BYTES if reached else WINDOW_BYTES
    return [(at, min(nbytes - at, width)) for at in range(0, nbytes, width)]


def _gate_tag(serial: int, peer: int, sending: bool) -> int:
    low = serial * 2 * layout.P2P_SENDING + sending * layout.P2P_SENDING + peer
    return low % layout.P2P_TAG_BIT | layout.P2P_TAG_BIT


# Users' tags are never negative.
def _ready_tag(serial: int) -> int:
    return -1 - 3 * serial


def _reply_tag(serial: int) -> int:
    return -2 - 3 * serial


def _turn_tag(serial: int) -> int:
    return -3 - 3 * serial
