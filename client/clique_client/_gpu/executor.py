"""Queues a call's kernels, on a clique whose ranks have found each other's GPUs."""

import contextlib
import functools
import struct

from clique_client._arrays import View
from clique_client._calls import Call
from clique_client._gpu import meetings
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.exposure import Exposure
from clique_client._gpu.plan import Algorithm, Meet, Placement, Route, Seat, share
from clique_client._gpu.workspace import Workspaces
from clique_client._runtime.cuda import CudaRuntime
from clique_client._session import Session, address_of
from clique_kernels.launch import Kernels, Meeting, Move

_SEAT = struct.Struct("16s?IQ")


class Executor:
    def __init__(
        self,
        session: Session,
        runtime: CudaRuntime,
        counters: GpuCounters,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """Part of the clique's first GPU call. What it acquires goes on `cleanup`."""
        self._session = session
        self._counters = counters
        self._common = runtime.common_kernels()
        event = runtime.create_event()
        cleanup.callback(runtime.destroy_event, event)
        own_seat = _SEAT.pack(runtime.uuid, runtime.mps, runtime.multiprocessors, event)
        seats = [_SEAT.unpack(seat) for seat in session.exchange(own_seat)]
        self._placement = placement = Placement(
            tuple(Seat(p, *seat[:3]) for p, seat in zip(session.processes, seats, strict=True))
        )
        self._route = functools.lru_cache(256)(placement.route)

        self._control = runtime.pin(address_of(session.control), len(session.control))
        cleanup.callback(runtime.unpin, address_of(session.control))
        self._spaces = spaces = Workspaces(session, runtime, placement)
        cleanup.callback(spaces.close)
        spaces.create()
        if spaces.fallback:
            counters.shared_bytes, counters.host_fallback = spaces.stride, 1
        else:
            counters.device_bytes = spaces.stride
        self.exposure = Exposure(session, runtime, placement, counters, bool(spaces.fallback))
        cleanup.callback(self.exposure.close)
        events = [seat[3] for seat in seats]
        self._rendezvous = {
            captured: meetings.choose(session, runtime, placement, events, captured)
            for captured in (False, True)
        }

    def run(
        self,
        call: Call,
        kernels: Kernels,
        ticket: int,
        captured: bool,
        stream: int,
        held: list[object],
    ) -> None:
        session, spaces = self._session, self._spaces
        meeting = Meeting(
            self._control, spaces.base, spaces.stride, session.rank, session.size, ticket
        )
        source, target = call.source, call.target
        nbytes = source.nbytes if source else 0
        self._counters.bytes += nbytes
        route = self._route(nbytes, captured)
        if not (source and target and nbytes):
            session.member.exchange(b"")
            self._rendezvous[captured].enter(meeting, stream)
            if route.meet is not Meet.SPIN:
                self._rendezvous[captured].leave(meeting, stream)
        elif route.algorithm in (Algorithm.PUSH, Algorithm.ONE_SHOT):
            self._run_local(route.algorithm, kernels, meeting, source, target, stream)
        else:
            self._run_direct(route, kernels, meeting, source, target, captured, stream, held)

    def explain(self, view: View) -> str:
        route, limits = self._route(view.nbytes, False), self._placement.limits
        text = f"{route.meet.value}, because {route.reason}"
        if route.meet is Meet.SPIN:
            text += (
                f"; {route.algorithm.value} (push is for up to {limits.push} B, "
                f"one-shot {limits.one_shot} B, and two-shot in one kernel {limits.two_shot} B)"
            )
        if route.algorithm in (Algorithm.TWO_SHOT, Algorithm.MOVE) and view.nbytes:
            why = self.exposure.why_staged(view)
            text += f"; staged, because {why}" if why else "; on the array itself, with no copy"
        if self._spaces.fallback:
            text += f"; through host memory ({self._spaces.fallback})"
        return text

    def _run_local(
        self,
        algorithm: Algorithm,
        kernels: Kernels,
        meeting: Meeting,
        source: View,
        target: View,
        stream: int,
    ) -> None:
        """The data travels through the workspaces, so no peer needs to reach these arrays."""
        self._session.member.exchange(b"")
        nbytes, staging = source.nbytes, self._spaces.staging(meeting.rank)
        read, write = source.address, target.address
        if source.strides is not None:
            self._copy(source, 0, nbytes, read := staging, False, stream)
        if target.strides is not None:
            write = staging
        blocks = self._placement.blocks(algorithm, nbytes)
        kernels.local(algorithm.name.lower(), blocks, meeting, read, write, nbytes, stream)
        if target.strides is not None:
            self._copy(target, 0, nbytes, staging, True, stream)
        self._counters.staged_calls += staging in (read, write)

    def _run_direct(
        self,
        route: Route,
        kernels: Kernels,
        meeting: Meeting,
        source: View,
        target: View,
        captured: bool,
        stream: int,
        held: list[object],
    ) -> None:
        """Peers work on these arrays. One that they cannot reach goes through its owner's
        staging, and then the whole call goes in rounds of that size."""
        rank, size, spaces = meeting.rank, meeting.size, self._spaces
        workers = size if route.meet is Meet.SPIN else 1
        arrays = self.exposure.trade((source, target), rank < workers, held)
        stage_source, stage_target = not arrays[2 * rank], not arrays[2 * rank + 1]
        self._counters.staged_calls += stage_source or stage_target
        window = source.nbytes if all(arrays) else spaces.staging_bytes
        for start in range(0, source.nbytes, window):
            nbytes = min(window, source.nbytes - start)
            if stage_source:
                self._copy(source, start, nbytes, spaces.staging(rank), False, stream)
            offset, length = share(nbytes, rank, workers)
            pointers = [
                (array + start if array else spaces.staging(index // 2)) + offset
                for index, array in enumerate(arrays)
            ]
            moves = [Move(pointers[::2], pointers[1::2], length)] if length else []
            blocks = self._placement.blocks(route.algorithm, share(nbytes, 0, workers)[1])
            if route.algorithm is Algorithm.TWO_SHOT:
                kernels.moves("two_shot", blocks, meeting, moves, stream)
            else:
                self._rendezvous[captured].enter(meeting, stream)
                if moves:
                    kernels.moves("move", blocks, meeting, moves, stream)
                self._rendezvous[captured].leave(meeting, stream)
            if stage_target:
                self._copy(target, start, nbytes, spaces.staging(rank), True, stream)

    def _copy(
        self, view: View, start: int, nbytes: int, staging: int, unpack: bool, stream: int
    ) -> None:
        self._common.strided(view.address, view.axes(), start, nbytes, staging, unpack, stream)
