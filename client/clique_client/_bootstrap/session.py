"""A rank's membership of one clique: what both engines build on."""

import contextlib
import mmap
import struct
from collections.abc import Callable, Iterator

from clique_client._bootstrap.connection import Descriptor
from clique_client._bootstrap.join import Membership
from clique_client._core.limits import explained
from clique_client._runtime.host import map_shared, sealed_memfd
from clique_kernels import _host
from clique_proto.layout import RankBlock, State, rank_offset

# Where call numbers, steps and epochs start. Nothing depends on it: tests start near a wrap.
FIRST_COUNT = 0
_NUMBER = struct.Struct("Q")


class Session:
    def __init__(
        self, membership: Membership, rank: int, timeout: float, busy_threads: int = 1
    ) -> None:
        """`busy_threads` is how many cores each rank needs for its calls."""
        self.rank = rank
        self.busy_threads = busy_threads
        self.size = len(membership.processes)
        self.clique = membership.clique
        self.processes = membership.processes
        own = self.processes[rank]
        self.own_process = sum(1 << r for r, each in enumerate(self.processes) if each == own)
        self.control = membership.control
        self.first_count = FIRST_COUNT
        self.member = _host.Member(self.control, rank, self.size, FIRST_COUNT)
        self.usage = RankBlock.from_buffer(self.control, rank_offset(rank)).usage
        self.posted = 0  # sends and receives that the extension does not count
        # False if every GPU array is a tensor that torch frees in the order of its call's stream.
        self.holds_arrays = True
        self.membership = membership
        self._lease = membership.lease
        self.set_timeout(timeout)
        try:
            self.member.watch(self.processes, {r: each.fd for r, each in membership.pidfds.items()})
        except BaseException as error:
            self.member.abort(f"it cannot start its watchdog: {explained(error)}")
            self.leave()
            raise
        finally:
            membership.pidfds.clear()

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        self.member.set_timeout(round(seconds * 1e9))

    def exchange(self, message: bytes) -> list[bytes]:
        """One step of the current call. Every rank must give a message of the same length."""
        joined, length = self.member.exchange(message), len(message)
        return [joined[rank * length : (rank + 1) * length] for rank in range(self.size)]

    def first_complaint(self, complaint: str | None) -> str | None:
        """One step, after which all ranks know whether something went wrong on any."""
        for rank, text in enumerate(self.exchange((complaint or "").encode()[:400].ljust(400))):
            if text.strip():
                return f"rank {rank}: {text.decode(errors='replace').strip()}"
        return None

    @contextlib.contextmanager
    def trade(self, fd: int | None) -> Iterator[Callable[[int], int | None]]:
        """Offer a descriptor, or none, and get a function that fetches a rank's.

        Takes over `fd`. What is fetched is open until the next fetch. The block must end
        with a step, so that no descriptor is withdrawn before all ranks have it.
        """
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as last:
            handle, own = 0, None if fd is None else Descriptor(fd)
            if own:
                handle = self._lease.offer(own, self.check)
                stack.callback(self._lease.withdraw, handle)
            handles = [_NUMBER.unpack(raw)[0] for raw in self.exchange(_NUMBER.pack(handle))]

            def fetch(rank: int) -> int | None:
                if rank == self.rank or not handles[rank]:
                    return fd if rank == self.rank else None
                last.close()
                fetched = self._lease.fetch(handles[rank], self.timeout, self.check)
                last.callback(lambda: fetched.close())
                return fetched.fd

            yield fetch

    def share_memory(self, nbytes: int) -> mmap.mmap:
        """Zeroed host memory that all ranks map. Part of the current call."""
        with self.trade(sealed_memfd(nbytes) if self.rank == 0 else None) as fetch:
            fd = fetch(0)
            assert fd is not None
            memory = map_shared(fd, nbytes)
            self.exchange(b"")
        return memory

    def check(self) -> None:
        if self.member.halted() or self.member.state(self.rank) != State.ACTIVE:
            raise _host.Halted

    def leave(self) -> None:
        self.member.advance_state(State.LEFT)
        self.member.stop_watching()
        self._lease.close()
