"""Set-up and upkeep for send and recv on the GPU, which `gpu/p2p_queue.cpp` queues."""

import contextlib
import threading
import time
from collections.abc import Callable

from clique_client._bootstrap.session import Session
from clique_client._gpu import callers
from clique_client._gpu.inflight import poll_until
from clique_client._gpu.markers import follow_producer
from clique_client._gpu.peer_access import Probe
from clique_client._gpu.pinning import pin
from clique_client._gpu.routes import Route, Routes
from clique_client._gpu.sharing import Sharing
from clique_client._runtime.base import Runtime
from clique_client._shm.plan import P2P_TABLE_BYTES
from clique_kernels import _host, shapes
from clique_kernels._host import Finishing, GpuQueue, P2pQueue, awake_seconds
from clique_kernels.launch import DeviceComm


class GpuP2p:
    """Needs no collective set-up, since only two ranks take part."""

    def __init__(
        self,
        session: Session,
        runtime: Runtime,
        queue: GpuQueue,
        sharing: Sharing,
        control: int,
        tables: int,
        cleanup: contextlib.ExitStack,
        allows_peer_access: bool,
        all_are_reachable: Callable[[], bool],
    ) -> None:
        self.stage = sharing.message_staging.lease
        self._session = session
        self._runtime = runtime
        self._all_are_reachable = all_are_reachable
        stream = runtime.create_stream()
        cleanup.callback(runtime.destroy_stream, stream)
        nbytes = shapes.WORDS_BYTES + _host.TRANSFER_SCRATCH_BYTES
        cleanup.callback(runtime.free, words := runtime.allocate(nbytes))
        runtime.fill(words, 0, nbytes // 4, stream)
        runtime.synchronize_stream(stream)
        probe, answers, kernels = (
            Probe(runtime, cleanup),
            sharing.answers(),
            runtime.common_kernels(),
        )
        # Last, since a call that fails above may be made again.
        on_device = pin(runtime, tables, session.size * P2P_TABLE_BYTES, cleanup)
        self.queue = P2pQueue(
            queue,
            DeviceComm(control, words, 0, session.rank, session.size, 0).pack(),
            (tables, on_device, answers, words + shapes.WORDS_BYTES, stream),
            kernels.functions,
        )
        self._routes = Routes(session, runtime, self.queue, probe, allows_peer_access)

    def route_to(self, peer: int, blocking: bool) -> Route | None:
        """This, `stage` and the next three are for the queue."""
        return self._routes.find(peer, blocking, self._all_are_reachable())

    def is_on_a_thread(self) -> bool:
        return callers.acting_thread() is not threading.main_thread()

    def follow(self, stream: int, producer: int) -> None:
        follow_producer(self._runtime, stream, producer)

    def flag_when_destroyed(self, stream: int, address: int) -> None:
        capture = self._runtime.capture(stream)
        assert capture
        self._runtime.flag_when_destroyed(capture, address)

    def wait(self, finishing: Finishing) -> None:
        """For the eager messages made so far."""
        queue, last = self.queue, self.queue.serial
        with self._runtime.selected():
            poll_until(
                lambda: not queue.is_finishing(finishing, last), lambda: queue.sweep(finishing)
            )

    def await_matches(self) -> bool:
        """Before the rank closes, after which no peer could match them. Returns whether exit has
        dropped a send."""
        member, dropped = self._session.member, False
        first, since = 0, 0.0
        while unmatched := self.queue.unmatched():
            if unmatched != first:
                first, since = unmatched, awake_seconds()
            waited_ns = round((awake_seconds() - since) * 1e9)
            self.queue.check_unmatched(waited_ns)
            time.sleep(1e-3)
            with self._runtime.selected():
                self.queue.sweep(Finishing.NONE)
                if member.exit_grace_is_over(waited_ns):
                    dropped |= self.queue.drop_unmatched()
        return dropped
