"""Queues a collective's kernels, on a clique whose ranks have found each other's GPUs."""

import contextlib
import functools
import struct

from clique_client._arrays import View
from clique_client._calls import Call
from clique_client._gpu import meetings
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.exposure import Exposure
from clique_client._gpu.handles import Handles
from clique_client._gpu.plan import Algorithm, Meet, Placement, Route, Seat
from clique_client._gpu.transfers import End, Schedule, schedule
from clique_client._gpu.workspace import Workspaces
from clique_client._runtime.base import Capability, Runtime
from clique_client._session import Session
from clique_kernels.launch import Kernels, Meeting, Move, batches
from clique_proto.layout import Collective

_SEAT = struct.Struct("16sIIQ")


class Executor:
    def __init__(
        self,
        session: Session,
        runtime: Runtime,
        handles: Handles,
        control: int,
        counters: GpuCounters,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """Part of the clique's first GPU collective. What it acquires goes on `cleanup`."""
        self._session = session
        self._handles = handles
        self._control = control
        self._counters = counters
        self._common = runtime.common_kernels()
        event = runtime.create_event()
        cleanup.callback(runtime.destroy_event, event)
        own_seat = _SEAT.pack(runtime.uuid, runtime.capabilities, runtime.multiprocessors, event)
        seats = [_SEAT.unpack(seat) for seat in session.exchange(own_seat)]
        self._placement = placement = Placement(
            tuple(
                Seat(process, gpu, Capability(capabilities), multiprocessors)
                for process, (gpu, capabilities, multiprocessors, _) in zip(
                    session.processes, seats, strict=True
                )
            )
        )
        self._route = functools.lru_cache(256)(placement.route)
        self._spaces = spaces = Workspaces(session, runtime, placement)
        cleanup.callback(spaces.close)
        spaces.create()
        self.fallback = spaces.fallback
        if spaces.fallback:
            counters.shared_bytes, counters.host_fallback = spaces.stride, 1
        else:
            counters.device_bytes += spaces.stride
        self._exposure = Exposure(session, handles, placement, counters)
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
        self._counters.bytes += max(sum(call.sends), sum(call.receives))
        lengths = call.receives or call.sends
        if call.collective is Collective.ALL_TO_ALL:
            lengths = tuple(session.member.agree(call.sends, call.receives))
        plan = schedule(call.collective, session.size, call.root, lengths)
        route = self._route(call.collective, plan.nbytes, captured)
        rendezvous = self._rendezvous[captured]
        if not plan.transfers:
            session.member.exchange(b"")
            rendezvous.enter(meeting, stream)
            if route.meet is not Meet.SPIN:
                rendezvous.leave(meeting, stream)
        elif route.algorithm in (Algorithm.PUSH, Algorithm.ONE_SHOT):
            self._run_local(route.algorithm, call, kernels, meeting, stream)
        else:
            self._run_direct(route, rendezvous, plan, call, kernels, meeting, stream, held)

    def explain(self, collective: Collective, view: View) -> str:
        size, limits = self._session.size, self._placement.limits
        from_each = collective in (Collective.ALL_GATHER, Collective.GATHER, Collective.ALL_TO_ALL)
        route = self._route(collective, view.nbytes * (size if from_each else 1), False)
        text = f"{route.meet.value}, because {route.reason}"
        if route.meet is Meet.SPIN and collective is Collective.ALL_REDUCE:
            text += (
                f"; {route.algorithm.value} (push is for up to {limits.push} B, "
                f"one-shot {limits.one_shot} B, and two-shot in one kernel {limits.two_shot} B)"
            )
        if self.fallback:
            return f"{text}; staged through host memory ({self.fallback})"
        if route.algorithm in (Algorithm.TWO_SHOT, Algorithm.MOVE) and view.nbytes:
            why = self._handles.why_staged(view, self._exposure.across)
            text += f"; staged, because {why}" if why else "; on the array itself, with no copy"
        return text

    def _run_local(
        self, algorithm: Algorithm, call: Call, kernels: Kernels, meeting: Meeting, stream: int
    ) -> None:
        """The data travels through the workspaces, so no peer needs to reach these arrays."""
        source, target = call.source, call.target
        assert source and target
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
        rendezvous: meetings.Rendezvous,
        plan: Schedule,
        call: Call,
        kernels: Kernels,
        meeting: Meeting,
        stream: int,
        held: list[object],
    ) -> None:
        """Peers work on these arrays. One that they cannot reach goes through its owner's
        staging, and then the call goes in rounds: a stretch of every transfer in each."""
        rank, spaces = meeting.rank, self._spaces
        workers = meeting.size if route.meet is Meet.SPIN else 1
        views = (call.source, call.target)
        arrays = self._exposure.trade(*self._exposed(call), rank < workers, held)
        staged = [
            side
            for side in (0, 1)
            if 2 * rank + side in plan.arrays and not arrays[2 * rank + side]
        ]
        self._counters.staged_calls += bool(staged)
        half = spaces.staging_bytes // 2
        direct = all(arrays[index] for index in plan.arrays)
        width = plan.longest if direct else half // plan.pieces // 256 * 256

        def locate(end: End, side: int, start: int) -> int:
            if array := arrays[2 * end.rank + side]:
                return array + end.offset + start
            return spaces.staging(end.rank) + side * half + end.piece * width

        def stage(side: int, start: int) -> None:
            for end, nbytes in plan.ends[side].items():
                if end.rank == rank and nbytes > start and (view := views[side]):
                    length, place = min(nbytes - start, width), locate(end, side, start)
                    self._copy(view, end.offset + start, length, place, side == 1, stream)

        for start in range(0, plan.longest, width):
            if 0 in staged:
                stage(0, start)
            moves = [
                Move(
                    [locate(end, 0, start) + offset for end in transfer.sources],
                    [locate(end, 1, start) + offset for end in transfer.targets],
                    length,
                )
                for transfer, offset, length in plan.work(rank, workers, start, width)
            ]
            if route.algorithm is Algorithm.TWO_SHOT:
                blocks = self._placement.blocks(route.algorithm, plan.nbytes // workers)
                kernels.moves("two_shot", blocks, meeting, moves, stream)
            else:
                rendezvous.enter(meeting, stream)
                for batch in batches(moves):
                    blocks = sum(self._placement.blocks(route.algorithm, m.nbytes) for m in batch)
                    kernels.moves("move", blocks, meeting, batch, stream)
                rendezvous.leave(meeting, stream)
            if 1 in staged:
                stage(1, start)

    def _exposed(self, call: Call) -> tuple[View | None, View | None]:
        if self.fallback:
            return None, None
        # In place, a piece would be overwritten before its reader has had it.
        if call.collective is Collective.ALL_TO_ALL and call.source is call.target:
            return None, call.target
        return call.source, call.target

    def _copy(
        self, view: View, start: int, nbytes: int, staging: int, unpack: bool, stream: int
    ) -> None:
        self._common.strided(view.address, view.axes(), start, nbytes, staging, unpack, stream)
