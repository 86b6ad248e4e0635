"""The life of a communicator's GPU side: its calls, its background upkeep and its end."""

import contextlib
import dataclasses
import threading
import time
import weakref
from collections.abc import Callable

from clique_client._arrays import View
from clique_client._bootstrap.session import Session
from clique_client._bootstrap.side_by_side import map_side_by_side
from clique_client._bootstrap.symmetric_heap import Region, SymmetricHeap, out_of_memory
from clique_client._calls.call import Call
from clique_client._calls.codec_options import Counts
from clique_client._core import process_state
from clique_client._core.errors import CliqueError, DaemonError, UnsupportedError
from clique_client._core.threads import in_a_thread, start_thread
from clique_client._gpu import frees, peer_access
from clique_client._gpu.aftermath import Aftermath, check_torn
from clique_client._gpu.callers import calling
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.executor import Executor
from clique_client._gpu.inflight import Inflight, InflightOp
from clique_client._gpu.markers import follow_producer
from clique_client._gpu.outcome import InPlace
from clique_client._gpu.p2p import GpuP2p
from clique_client._gpu.pinning import pin
from clique_client._gpu.sharing import Sharing
from clique_client._runtime.base import Capture, Runtime
from clique_client._runtime.host import address_of
from clique_client._shm.engine import HostEngine
from clique_kernels import compiler
from clique_kernels._host import Finishing, GpuQueue, Halted, Marker, awake_seconds, seq
from clique_proto.layout import Collective, DType, Op, Signature

_TICK_SECONDS = 0.2
_CLOSING_TICK_SECONDS = 0.02


class GpuEngine:
    def __init__(
        self,
        session: Session,
        runtime: Runtime,
        heap: SymmetricHeap,
        host: HostEngine,
    ) -> None:
        self._cleanup = contextlib.ExitStack()
        try:
            self._start(session, runtime, heap, host)
        except BaseException:
            with runtime.selected():
                self._cleanup.close()
            raise
        self._reclaimer = start_thread(self._tend, "clique-reclaimer")

    def _start(
        self, session: Session, runtime: Runtime, heap: SymmetricHeap, host: HostEngine
    ) -> None:
        self._allows_peer_access = peer_access.is_allowed()
        self.device = runtime.device
        self._has_encoded = False
        self._session = session
        self._member = session.member
        self._runtime = runtime
        self._p2p_tables = host.p2p_tables
        self._counters = GpuCounters()
        self._executor: Executor | None = None
        self.p2p: GpuP2p | None = None
        self._lost_a_message = False
        self._lock = threading.Lock()
        with runtime.selected():
            self._control = pin(
                runtime, address_of(session.control), len(session.control), self._cleanup
            )
        self._inflight = Inflight(runtime, session, self._control)
        self._cleanup.callback(self._inflight.close)
        tables, sweep = host.ipc_tables, self._inflight.sweep_calls
        self._sharing = sharing = Sharing(session, runtime, heap, tables, self._counters, sweep)
        self._cleanup.callback(sharing.close)
        # A thread's call can end on the host while another thread's kernel has its arrays.
        has_threads = len(set(session.processes)) < session.size
        self.queue = GpuQueue(
            session.member,
            self._inflight.queued,
            sharing.directory,
            sharing.exports,
            session.holds_arrays or has_threads,
            has_threads,
            session.own_process,
        )
        self._among_threads = session.own_process.bit_count() > 1
        frees.at_rest[self] = self._is_at_rest
        self._cleanup.callback(frees.at_rest.pop, self)
        if self._among_threads:
            frees.graphs_among_threads[self] = self._has_graphs
            self._cleanup.callback(frees.graphs_among_threads.pop, self)
        self._cleanup.enter_context(calling(self.queue))
        self._on_closed: Callable[[], None] | None = None
        self._exiting = False
        # A cycle would keep a closed communicator's shared memory mapped until a full collection.
        me = weakref.proxy(self)
        self.aftermath = Aftermath(
            session,
            runtime,
            self.queue,
            self._inflight,
            lambda: me._executor,
            lambda: me._acknowledge(),
        )
        session.member.watch_device()
        session.usage.gpu[:] = runtime.uuid

    def load(self, dtype: int, op: int) -> dict[str, int]:
        """This and the next six are for `gpu/gpu_queue.cpp`, which queues most collectives."""
        return self._runtime.kernels(DType(dtype), Op(op)).functions

    def load_norm(self, dtype: int) -> tuple[int, ...]:
        return tuple(self._runtime.load(compiler.norm(DType(dtype))).functions.values())

    def set_up(self) -> Executor:
        if self._executor is None:
            self._executor = Executor(
                self._session,
                self._runtime,
                self.queue,
                self._sharing,
                self._control,
                self._counters,
                self._cleanup,
                self._allows_peer_access,
            )
        return self._executor

    def staging(self, nbytes: int) -> tuple[int, object]:
        return self._sharing.staging.take(nbytes, bool(self.set_up().fallback))

    def map_host_staging(self) -> None:
        """That peers have just made. No kernel may wait for it: pinning host memory is held up by
        any thread that waits for the GPU in a free, or to load a kernel."""
        self._session.exchange(b"")
        deadline = awake_seconds() + self._session.timeout
        while self._sharing.imports.is_awaited():
            self._session.check()
            if awake_seconds() > deadline:
                raise DaemonError("a peer's staging could not be fetched from the daemon")
            time.sleep(1e-4)

    def open_graph(self, stream: int) -> Callable[[InflightOp], None]:
        """Start a captured call. The result ends it."""
        inflight, capture = self._inflight, self._runtime.capture(stream)
        entry = inflight.open(stream, capture)
        return lambda op: inflight.commit(entry.add(op), stream, capture)

    def follow(self, stream: int, producer: int) -> None:
        follow_producer(self._runtime, stream, producer)

    def run(self, number: int, call: Call, stream: int) -> None:
        """Queue a collective that brings its own kernels."""
        with self._runtime.selected():
            capture = self._runtime.capture(stream)
            self._member.begin(call.signature(number, capture is not None))
            try:
                self._run(call, number, stream, capture)
            except Halted:
                # Peers hold this rank's arrays until they acknowledge a failure, so it needs one.
                self._member.abort("closed in the middle of a call")
                raise

    def mark(self, stream: int) -> Marker:
        return self._runtime.native().mark(stream)

    def forget_region(self, region: int) -> None:
        """Part of the call that frees it, which may be of a region on the host."""
        sent = bool(self.p2p and self.p2p.queue.may_be_linked_later(region))
        if region in self._sharing.regions and (keep := self._sharing.drop_region(region, sent)):
            self._inflight.add_to_graphs(keep)

    def start_p2p(self) -> GpuP2p:
        with self._lock:
            self.p2p = self.p2p or GpuP2p(
                self._session,
                self._runtime,
                self.queue,
                self._sharing,
                self._control,
                self._p2p_tables,
                self._cleanup,
                self._allows_peer_access,
                self._all_are_reachable,
            )
            return self.p2p

    def wait_for_messages(self, which: Finishing = Finishing.ALL) -> None:
        if p2p := self.p2p:
            p2p.wait(which)

    def has_unmatched_messages(self) -> bool:
        return bool((p2p := self.p2p) and p2p.queue.unmatched())

    def has_lost_any_message(self) -> bool:
        return bool((p2p := self.p2p) and p2p.queue.has_lost_one(True))

    def has_failed_calls(self) -> bool:
        self.wait_for_messages()
        return self._has_lost_a_message() or self.aftermath.has_failed_calls()

    def allocate(self, number: int, nbytes: int) -> Region | CliqueError:
        """Symmetric memory. Part of a call."""
        runtime = self._runtime
        with runtime.selected(), contextlib.ExitStack() as cleanup:
            if fallback := self.set_up().fallback:
                return UnsupportedError(f"symmetric GPU memory needs peer access: {fallback}")
            stride = -(-max(nbytes, 1) // runtime.granularity()) * runtime.granularity()
            base = map_side_by_side(self._session, runtime, stride, cleanup)
            if isinstance(base, str):
                return out_of_memory(nbytes, base)
            lifetime = frees.Lifetime(runtime, cleanup.pop_all())
            self._sharing.add_region(number, base, stride, lifetime)
            return Region(number, runtime.device, base, stride, lifetime)

    def synchronize(self, messages: Finishing = Finishing.MATCHED) -> None:
        with self._runtime.selected():
            self._inflight.wait()
        self.wait_for_messages(messages)
        # Replays are on streams that only the caller knows. With other ranks in this context, a
        # wait for all of it could include their next replay, which waits for this rank's.
        if self._has_graphs() and not self._among_threads:
            in_a_thread(self._synchronize_device, "clique-wait").result()  # Ctrl-C can end this

    def explain(self, collective: Collective, view: View) -> str | None:
        with self._runtime.selected():
            if collective in (Collective.SEND, Collective.RECV):
                why = self._sharing.why_staged(view, len(set(self._session.processes)) > 1)
                how = f"staged, because {why}" if why else "on the array itself"
                return f"the kernel of the later rank copies; {how}"
            return self._executor.explain(collective, view) if self._executor else None

    def counters(self) -> GpuCounters:
        counters, queued, sharing = self._counters, self.queue, self._sharing
        opened, closed = sharing.imports.opened, sharing.imports.closed
        return dataclasses.replace(
            counters,
            bytes=counters.bytes + queued.bytes,
            gpu_calls=queued.calls,
            captured_calls=queued.captured_calls,
            staged_calls=queued.staged_calls,
            symmetric_calls=queued.symmetric_calls,
            export_hits=counters.export_hits + sharing.directory.export_hits,
            exports=len(sharing.exports),
            imports=opened - closed,
            imports_opened=opened,
            imports_closed=closed,
            shared_bytes=counters.shared_bytes + sharing.staging_bytes(on_host=True),
            device_bytes=counters.device_bytes + sharing.staging_bytes(on_host=False),
        )

    def encoded(self) -> Counts | None:
        return self._executor.encoded() if self._executor and self._has_encoded else None

    def check_torn(self, call: Call, stream: int, async_op: bool) -> None:
        check_torn(self._runtime, call, stream, async_op)

    def signature_of(self, tag: int) -> Signature | None:
        found = self.queue.find_call(tag) or self._inflight.signature_of(tag)
        return Signature.from_buffer_copy(found) if found else None

    def close(self, on_closed: Callable[[], None]) -> None:
        """Returns at once. Everything is freed when no call, graph or peer uses it any more."""
        self._on_closed = on_closed
        self._sharing.tables.wake_reclaimers(1 << self._session.rank)

    def drain_at_exit(self) -> None:
        """The process's end would take queued work with it. Every wait in that work is bounded."""
        try:
            while self.queue.waits_for_a_peer():  # the driver's wait would ignore Ctrl-C
                time.sleep(1e-3)
            self.wait_for_messages()
        except KeyboardInterrupt:
            self._member.abort("interrupted at exit, with a queued call")
        try:
            if self.busy():
                with contextlib.suppress(CliqueError):
                    self._synchronize_device()
        finally:
            self._exiting = True
            self._sharing.tables.wake_reclaimers(1 << self._session.rank)
            self._reclaimer.join()
            self._sharing.imports.stop()

    def busy(self) -> bool:
        """Whether any work of this rank's may still be on the GPU."""
        return bool(self._inflight.queued or self._inflight.graphs or self._has_messages())

    def _has_messages(self) -> bool:
        return bool(self.p2p and self.p2p.queue)

    def _has_graphs(self) -> bool:
        return bool(self._inflight.graphs or (self.p2p and self.p2p.queue.graphs))

    def _run(self, call: Call, number: int, stream: int, capture: Capture | None) -> None:
        assert call.on_gpu
        kernels = self._runtime.load(call.on_gpu.program)  # before any peer can be waiting
        executor, inflight, own = self.set_up(), self._inflight, seq(number)
        entry = inflight.open(stream, capture)
        try:
            entry.calls[own] = self._member.signature()
            for view in filter(None, (call.source, call.target)):
                entry.held.append(view.owner)
                follow_producer(self._runtime, stream, None if capture else view.producer)
            if call.source and call.source is call.target:
                entry.held.append(InPlace(own, call.result, call.source.address, [], True, True))
            self._has_encoded |= bool(call.codec)
            call.on_gpu.run(
                executor.launch_context(kernels, own, capture is not None, stream, entry.held)
            )
        except BaseException:
            self.queue.raised_in = own
            raise
        finally:
            inflight.commit(entry, stream, capture)
        self._counters.bytes += sum(call.sends)
        self.queue.calls += 1
        self.queue.captured_calls += capture is not None

    def _synchronize_device(self) -> None:
        with self._runtime.selected():
            self._runtime.synchronize()

    def _tend(self) -> None:
        """The reclaimer thread does what may wait for the GPU or the daemon, or is due when no call
        is made."""
        sharing, turn, pause, due = self._sharing, frees.Turn(), _TICK_SECONDS, 0.0
        with self._runtime.selected():
            while not self._exiting:
                sharing.tables.sleep(pause)
                on_closed, idle = self._on_closed, self._member.idle()
                pause = _CLOSING_TICK_SECONDS if on_closed else _TICK_SECONDS
                with contextlib.suppress(Halted):
                    sharing.pass_descriptors(self._check_descriptors_are_wanted)
                if on_closed or time.monotonic() >= due:
                    due = time.monotonic() + _TICK_SECONDS / 2
                    self._sweep(bool(on_closed))
                is_over = on_closed and idle and self._inflight.settled()
                is_over = is_over and not self._has_messages()
                if not (is_over or sharing.imports.can_close_any()):
                    continue
                with turn.take() as allowed:
                    if not allowed:
                        pause = frees.RETRY_SECONDS
                    elif not is_over:
                        sharing.imports.close_withdrawn()
                    else:
                        self.aftermath.conclude()
                        self._lost_a_message = self._has_lost_a_message()
                        self._cleanup.close()
                if allowed and is_over and on_closed:
                    self._executor = self.p2p = self._on_closed = None
                    process_state.join_at_exit()
                    return on_closed()

    def _sweep(self, closing: bool) -> None:
        # The arrays are kept until the failure is raised, which may have to mark them.
        if self._acknowledge() and (closing or self.aftermath.is_dealt_with):
            self._inflight.lift_quarantine()
        self._sharing.sweep()
        self._publish_usage()

    def _check_descriptors_are_wanted(self) -> None:
        if self._exiting or self._member.halted() or (self._on_closed and not self.busy()):
            raise Halted

    def _is_at_rest(self) -> bool:
        """Or has failed, so that its work ends by itself. Any thread may ask."""
        with self._runtime.selected():
            return self._member.halted() or (
                self._inflight.has_finished(self.queue.eager_calls)
                and not (self.p2p and self.p2p.queue.holds_a_stream())
            )

    def _has_lost_a_message(self) -> bool:
        return self._lost_a_message or bool(self.p2p and self.p2p.queue.has_lost_one(False))

    def _all_are_reachable(self) -> bool:
        return bool(self._executor and self._sharing.exports.uses_ipc)

    def _acknowledge(self) -> bool:
        """Sweeps. Returns whether the clique has failed, and no rank's GPU work is left."""
        will_queue_no_more = self._member.halted() and self._member.idle()
        self._inflight.sweep()
        if p2p := self.p2p:
            p2p.queue.sweep(Finishing.ALL if self._on_closed else Finishing.NONE)
        if not will_queue_no_more or self._inflight.queued:
            return False
        self._member.acknowledge()
        return self._member.all_acknowledged()

    def _publish_usage(self) -> None:
        counters = self.counters()
        for name in ("device_bytes", "export_hits", "export_misses"):
            setattr(self._session.usage, name, getattr(counters, name))
