"""What a clique's ranks set up once they have found each other's GPUs."""

import contextlib
import ctypes
import struct

from clique_client._arrays import View
from clique_client._bootstrap.session import Session
from clique_client._calls.codec_options import Counts
from clique_client._gpu import peer_access
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.launch_context import LaunchContext, read_tally
from clique_client._gpu.outcome import Outcome, Progress
from clique_client._gpu.plan import ROUND_BYTES, Algorithm, Barrier, GpuInfo, Placement
from clique_client._gpu.sharing import Sharing
from clique_client._gpu.workspace import Workspaces
from clique_client._runtime.base import Capability, Runtime
from clique_kernels import _host, shapes
from clique_kernels._host import GpuQueue
from clique_kernels.launch import DeviceComm, Kernels
from clique_proto.layout import Collective, RankBlock, rank_offset

_GPU_INFO = struct.Struct("16sIIQ")
_PROBE = struct.Struct("Q64s")
_WORKSPACES = 0  # as a region, whose ids are otherwise the numbers of later calls


class Executor:
    def __init__(
        self,
        session: Session,
        runtime: Runtime,
        queue: GpuQueue,
        sharing: Sharing,
        control: int,
        counters: GpuCounters,
        cleanup: contextlib.ExitStack,
        allows_peer_access: bool,
    ) -> None:
        """Part of the clique's first GPU collective. What it acquires goes on `cleanup`."""
        self._session = session
        self._runtime = runtime
        self._queue = queue
        self._sharing = sharing
        self._control = control
        self._common = runtime.common_kernels()
        event = runtime.create_event()
        cleanup.callback(runtime.destroy_event, event)
        own_info = _GPU_INFO.pack(
            runtime.uuid, runtime.capabilities, runtime.multiprocessors, event
        )
        gpus = [_GPU_INFO.unpack(info) for info in session.exchange(own_info)]
        self._placement = placement = Placement(
            tuple(
                GpuInfo(process, gpu, Capability(capabilities), multiprocessors)
                for process, (gpu, capabilities, multiprocessors, _) in zip(
                    session.processes, gpus, strict=True
                )
            )
        )
        self._spaces = spaces = Workspaces(session, runtime, placement)
        cleanup.callback(spaces.close)
        spaces.create(None if allows_peer_access or placement.one_gpu else peer_access.TURNED_OFF)
        self.fallback = spaces.fallback
        if spaces.fallback:
            counters.shared_bytes, counters.host_fallback = spaces.stride, 1
            if session.rank == 0:
                peer_access.warn_of_fallback(spaces.fallback)
        else:
            counters.device_bytes += spaces.stride
        sharing.add_region(_WORKSPACES, spaces.base, spaces.stride, None)
        answers = 0
        if len(placement.groups) > 1:
            answers = sharing.answers()
            if spaces.fallback or self._ipc_complaint(cleanup):
                sharing.exports.stop_using_ipc()
        round_bytes = spaces.staging_bytes if spaces.fallback else ROUND_BYTES
        queue.set_up(
            placement.table,
            self._comm(0, 0).pack(),
            answers,
            (spaces.staging(session.rank), spaces.staging_bytes, round_bytes),
            bool(spaces.fallback),
            Capability.GATES in runtime.capabilities,
            Capability.DEPENDENT_LAUNCH in runtime.capabilities,
            [info[3] for info in gpus],
            self._common.functions,
        )

    def launch_context(
        self, kernels: Kernels, seq: int, captured: bool, stream: int, held: list[object]
    ) -> LaunchContext:
        spins = self._placement.barrier(captured)[0] is Barrier.SPIN
        place = (self._session, self._runtime, self._spaces, self._queue, spins)
        comm = self._comm(seq, _host.tag(self._session.member.signature()))
        return LaunchContext(*place, kernels, comm, stream, captured, held)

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
        last = _host.seq(own.logged - 1) if own.logged else 0
        return Outcome.read(ranks, session.rank, placement.barrier(False)[0], stranded, last)

    def fill(self, view: View, pattern: bytes, stream: int) -> None:
        """Repeat the pattern over the array's elements, and wait."""
        width = min(view.nbytes, self._spaces.staging_bytes)
        staging = self._spaces.staging(self._session.rank)
        repeated = ctypes.create_string_buffer(pattern * -(-width // len(pattern)))
        self._runtime.copy(staging, ctypes.addressof(repeated), width, stream)
        for start in range(0, view.nbytes, width):
            nbytes = min(view.nbytes - start, width)
            self._common.strided(view.address, view.axes(), start, nbytes, staging, True, stream)
        self._runtime.synchronize_stream(stream)

    def encoded(self) -> Counts:
        own = self._spaces.base + self._session.rank * self._spaces.stride
        return read_tally(self._runtime, own)

    def explain(self, collective: Collective, view: View) -> str:
        size, limits = self._session.size, self._placement.limits
        from_each = collective in (Collective.ALL_GATHER, Collective.GATHER, Collective.ALL_TO_ALL)
        algorithm = self._placement.algorithm(collective, view.nbytes * (size if from_each else 1))
        barrier, reason = self._placement.barrier(False)
        text = f"{barrier.value}, because {reason}"
        if barrier is Barrier.SPIN and collective is Collective.ALL_REDUCE:
            text += (
                f"; {algorithm.value} (push is for up to {limits.push} B, "
                f"one-shot {limits.one_shot} B, and two-shot in one kernel {limits.two_shot} B)"
            )
        if collective is Collective.ALL_REDUCE_NORM and view.nbytes and view.shape:
            rows = view.count // view.shape[-1]
            if self._placement.table.fuses(rows, view.nbytes // rows, False):
                return f"{text}; a push and the norm in one kernel"
            text += "; an all-reduce, and then the norm in a kernel of its own"
        if self.fallback:
            return f"{text}; staged through host memory ({self.fallback})"
        if algorithm in (Algorithm.TWO_SHOT, Algorithm.MOVE) and view.nbytes:
            own = next(each for each in self._placement.groups if self._session.rank in each)
            why = self._sharing.why_staged(
                view, len(own) < size if barrier is Barrier.SPIN else 0 not in own
            )
            text += f"; staged, because {why}" if why else "; on the array itself, with no copy"
        return text

    def _ipc_complaint(self, cleanup: contextlib.ExitStack) -> str | None:
        """Handles do not open between containers, for instance. A call could not find that out and
        stage its array, since it is queued before the peers try."""
        session, placement = self._session, self._placement
        probe = peer_access.Probe(self._runtime, cleanup)
        offers = session.exchange(_PROBE.pack(*probe.offer))
        works = session.rank == 0 or placement.barrier(False)[0] is Barrier.SPIN
        own = session.processes[session.rank]
        complaints = (
            probe.complaint(peer, _PROBE.unpack(offers[peer]), session.processes[peer] == own)
            for peer, *others in placement.groups
            if works and session.rank not in (peer, *others)
        )
        return session.first_complaint(next(filter(None, complaints), None))

    def _comm(self, seq: int, tag: int) -> DeviceComm:
        session, spaces = self._session, self._spaces
        one_gpu = self._placement.one_gpu and not self.fallback
        place = (self._control, spaces.base, spaces.stride)
        return DeviceComm(*place, session.rank, session.size, seq, one_gpu, tag)
