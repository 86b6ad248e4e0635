"""Queues a collective's kernels, on a clique whose ranks have found each other's GPUs."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable

from clique_client._arrays import View
from clique_client._calls import Call
from clique_client._codec import Counts
from clique_client._gpu import meetings, recipes
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.exposure import Exposure
from clique_client._gpu.handles import Handles
from clique_client._gpu.outcome import InPlace, Outcome, Progress
from clique_client._gpu.plan import Algorithm, Meet, Placement, Route, Seat
from clique_client._gpu.stage import Stage, read_tally
from clique_client._gpu.transfers import End, Schedule, schedule
from clique_client._gpu.workspace import Workspaces
from clique_client._runtime.base import Capability, Runtime
from clique_client._session import Session
from clique_kernels import shapes
from clique_kernels._host import Form, GpuRecipe, RecipeBook
from clique_kernels.launch import Kernels, Meeting, Move, batches
from clique_proto.layout import Collective, RankBlock, rank_offset

_SEAT = struct.Struct("16sIIQ")


# If a recipe has begun the call: the lengths agreed, and the declarations, as far as it got.
Heard = tuple[list[int], bytes | None]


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
        self._runtime = runtime
        self._has_encoded = False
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
        heard: Heard,
    ) -> None:
        session, meeting = self._session, self._meeting(ticket)
        agreed, declarations = heard
        self._counters.bytes += max(sum(call.sends), sum(call.receives))
        if call.on_gpu:
            self._has_encoded |= bool(call.codec)
            spins = self._placement.meet(captured)[0] is Meet.SPIN
            place = (session, self._runtime, self._spaces, self._rendezvous[captured], spins)
            held += InPlace.of(call, ticket, True)
            return call.on_gpu.run(Stage(*place, kernels, meeting, stream, captured, held))
        lengths = call.receives or call.sends
        if call.collective is Collective.ALL_TO_ALL:
            lengths = tuple(agreed or session.member.agree(call.sends, call.receives))
        plan = schedule(call.collective, session.size, call.root, lengths)
        route = self._route(call.collective, plan.nbytes, captured)
        rendezvous = self._rendezvous[captured]
        if not plan.transfers:
            session.member.exchange(b"")
            rendezvous.enter(meeting, stream)
            if route.meet is not Meet.SPIN:
                rendezvous.leave(meeting, stream)
        elif route.algorithm in (Algorithm.PUSH, Algorithm.ONE_SHOT):
            held += InPlace.of(call, ticket, False)
            self._run_local(route.algorithm, call, kernels, meeting, stream)
        else:
            works = session.rank < self._workers(route)
            arrays = self._exposure.trade(*self._exposed(call), works, held, declarations)
            held += InPlace.of(call, ticket, not all(arrays[index] for index in plan.arrays))
            self._run_direct(route, rendezvous, plan, call, arrays, kernels, meeting, stream)

    def write_recipe(
        self, call: Call, kernels: Kernels, form: Form, book: RecipeBook
    ) -> GpuRecipe | None:
        """What `run` queues when the pieces are even, no array is staged and no ranks are threads
        that meet on the host."""
        rank, size, placement = self._session.rank, self._session.size, self._placement
        if len(placement.groups) < size or self._exposed(call) != (call.source, call.target):
            return None
        agreed = call.sends * size if call.collective is Collective.ALL_TO_ALL else ()
        plan = schedule(call.collective, size, call.root, agreed or call.receives or call.sends)
        if not plan.transfers:
            return None
        route = self._route(call.collective, plan.nbytes, False)
        script, meeting = recipes.Script(self._common), self._meeting(recipes.TICKET)
        kernels = script.noting(kernels)
        # Another stream can wait for a kernel's announcement only if it can wait at a gate.
        signals = route.meet is Meet.SPIN and Capability.GATES in placement.seats[rank].capabilities
        if route.algorithm in (Algorithm.PUSH, Algorithm.ONE_SHOT):
            source, target = recipes.array(rank, 0), recipes.array(rank, 1)
            self._launch_local(route.algorithm, kernels, meeting, source, target, plan.nbytes, 0)
            return GpuRecipe(book, form, script.actions, (), (), signals)
        moves = self._moves(
            route,
            plan,
            0,
            plan.longest,
            lambda end, side: recipes.array(end.rank, side) + end.offset,
        )
        rendezvous = meetings.on_the_device(script, placement, rank, False)
        self._launch_moves(route, rendezvous, plan, moves, kernels, meeting, 0)
        return GpuRecipe(book, form, script.actions, sorted(plan.arrays), agreed, signals)

    def outcome(self, stream: int) -> Outcome:
        """After a failure, when this rank's streams have run what they were given."""
        session, spaces, placement = self._session, self._spaces, self._placement
        # First: rank 0 shuts this gate only after it has noted the call as begun.
        own = RankBlock.from_buffer(session.control, rank_offset(session.rank))
        stranded = bool(own.arrive.passed)
        ranks = [Progress() for _ in range(session.size)]
        for rank, progress in enumerate(ranks):
            words = spaces.base + rank * spaces.stride + shapes.OUTCOME_OFFSET
            self._runtime.copy(ctypes.addressof(progress), words, ctypes.sizeof(progress), stream)
        return Outcome.read(ranks, session.rank, placement.meet(False)[0], stranded)

    def fill(self, view: View, pattern: bytes, stream: int) -> None:
        """Repeat the pattern over the array's elements, and wait."""
        width = min(view.nbytes, self._spaces.staging_bytes)
        staging = self._spaces.staging(self._session.rank)
        repeated = ctypes.create_string_buffer(pattern * -(-width // len(pattern)))
        self._runtime.copy(staging, ctypes.addressof(repeated), width, stream)
        for start in range(0, view.nbytes, width):
            self._copy(view, start, min(view.nbytes - start, width), staging, True, stream)
        self._runtime.synchronize_stream(stream)

    def encoded(self) -> Counts | None:
        own = self._spaces.base + self._session.rank * self._spaces.stride
        return read_tally(self._runtime, own) if self._has_encoded else None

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
        self._launch_local(algorithm, kernels, meeting, read, write, nbytes, stream)
        if target.strides is not None:
            self._copy(target, 0, nbytes, staging, True, stream)
        self._counters.staged_calls += staging in (read, write)

    def _run_direct(
        self,
        route: Route,
        rendezvous: meetings.Rendezvous,
        plan: Schedule,
        call: Call,
        arrays: list[int],
        kernels: Kernels,
        meeting: Meeting,
        stream: int,
    ) -> None:
        """Peers work on these arrays. One that they cannot reach goes through its owner's
        staging, and then the call goes in rounds: a stretch of every transfer in each."""
        rank, spaces = meeting.rank, self._spaces
        views = (call.source, call.target)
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
            moves = self._moves(route, plan, start, width, functools.partial(locate, start=start))
            self._launch_moves(route, rendezvous, plan, moves, kernels, meeting, stream)
            if 1 in staged:
                stage(1, start)

    def _moves(
        self,
        route: Route,
        plan: Schedule,
        start: int,
        width: int,
        locate: Callable[[End, int], int],
    ) -> list[Move]:
        work = plan.work(self._session.rank, self._workers(route), start, width)
        return [
            Move(
                [locate(end, 0) + offset for end in transfer.sources],
                [locate(end, 1) + offset for end in transfer.targets],
                length,
            )
            for transfer, offset, length in work
        ]

    def _launch_local(
        self,
        algorithm: Algorithm,
        kernels: Kernels,
        meeting: Meeting,
        source: int,
        target: int,
        nbytes: int,
        stream: int,
    ) -> None:
        blocks = self._placement.blocks(algorithm, nbytes)
        kernels.local(algorithm.name.lower(), blocks, meeting, source, target, nbytes, stream)

    def _launch_moves(
        self,
        route: Route,
        rendezvous: meetings.Rendezvous,
        plan: Schedule,
        moves: list[Move],
        kernels: Kernels,
        meeting: Meeting,
        stream: int,
    ) -> None:
        grid = functools.partial(self._placement.blocks, route.algorithm)
        if route.algorithm is Algorithm.TWO_SHOT:
            kernels.moves("two_shot", grid(plan.nbytes // meeting.size), meeting, moves, stream)
            return
        rendezvous.enter(meeting, stream)
        if route.meet is Meet.SPIN:  # the last kernel leaves, which saves a launch
            for batch in (groups := batches(moves) or [[]]):
                blocks = self._placement.meeting_blocks(sum(move.nbytes for move in batch))
                kernels.moves("move", blocks, meeting, batch, stream, batch is groups[-1])
            return
        for batch in batches(moves):
            kernels.moves("move", sum(grid(move.nbytes) for move in batch), meeting, batch, stream)
        rendezvous.leave(meeting, stream)

    def _meeting(self, ticket: int) -> Meeting:
        session, spaces = self._session, self._spaces
        one_gpu = self._placement.one_gpu and not self.fallback
        place = (self._control, spaces.base, spaces.stride)
        return Meeting(*place, session.rank, session.size, ticket, one_gpu)

    def _workers(self, route: Route) -> int:
        return self._session.size if route.meet is Meet.SPIN else 1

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
