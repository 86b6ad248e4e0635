"""The daemon's side of a control block.

It uses `pread` and `pwrite`, never a mapping: a member can truncate the block, and a mapping
would then raise SIGBUS in the daemon.
"""

import contextlib
import ctypes
import fcntl
import os
import secrets
import sys
from collections.abc import Iterable
from pathlib import Path

import posix_ipc

from clique_proto import layout, linux
from clique_proto.layout import Failure, Header, RankBlock, Report, Slot, State
from clique_proto.lease import mask_of

_FUTEX_OWNER_DIED = 1 << 30
_SHM = Path("/dev/shm")

# The words of a rank of which one is set while it waits, as a mask over the span that holds them.
_WAIT_WORDS = (RankBlock.waiting_since_ns, RankBlock.arrive, RankBlock.p2p_wait, RankBlock.spun_ms)
_WAIT_START = min(word.offset for word in _WAIT_WORDS)
_WAIT_BYTES = max(word.offset + word.size for word in _WAIT_WORDS) - _WAIT_START
_WAIT_MASK = sum(((1 << 8 * w.size) - 1) << 8 * (w.offset - _WAIT_START) for w in _WAIT_WORDS)


def why_no_room() -> str | None:
    """What would keep a small clique from getting its block now."""
    try:
        fd = os.open(_SHM, os.O_PATH)
    except OSError as error:
        return f"the daemon cannot open {_SHM}: {error.strerror}"
    room = os.statvfs(fd)
    os.close(fd)
    if not os.access(_SHM, os.W_OK):
        return f"the daemon cannot write to {_SHM}"
    # A tmpfs without a limit reports no blocks at all.
    if room.f_blocks and room.f_bavail * room.f_frsize < layout.block_bytes(2):
        return f"the daemon's {_SHM} is full"
    return None


def remove_leftovers() -> None:
    """A daemon that is killed between creating a block and unlinking it leaves an empty name."""
    for path in _SHM.glob("clique-" + "[0-9a-f]" * 16):
        with contextlib.suppress(OSError):
            found = path.lstat()
            if found.st_uid == os.geteuid() and not found.st_size:
                path.unlink()


def could_be_block(fd: int, size: int) -> bool:
    """Whether it is shared memory of the right length, from which reads can never fail."""
    try:
        # First, as it asks no file system: one that a user serves could keep us waiting for ever.
        fcntl.fcntl(fd, linux.F_GET_SEALS)
    except OSError:
        return False
    mode = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    return mode == os.O_RDWR and os.fstat(fd).st_size == layout.block_bytes(size)


class ControlBlock:
    def __init__(self, fd: int, size: int) -> None:
        """Takes over the descriptor."""
        self.fd = fd
        self.size = size

    @classmethod
    def create(cls, size: int) -> "ControlBlock":
        nbytes = layout.block_bytes(size)
        fd = None
        try:
            memory = posix_ipc.SharedMemory(f"/clique-{secrets.token_hex(8)}", posix_ipc.O_CREX)
            fd = memory.fd
            with contextlib.suppress(posix_ipc.ExistentialError):  # taken for a leftover
                memory.unlink()
            # Taking the pages now makes a full /dev/shm an error here, not a SIGBUS in a rank.
            os.posix_fallocate(fd, 0, nbytes)
        except (OSError, MemoryError, posix_ipc.Error) as error:
            if fd is not None:
                os.close(fd)
            raise OSError(
                f"{size} ranks need {nbytes} bytes of the daemon's /dev/shm: {error}"
            ) from error
        block = cls(fd, size)
        block._store(Header.version.offset, layout.VERSION)
        block._store(Header.size.offset, size)
        return block

    def mark_dead(self, rank: int) -> bool:
        """Record that a rank is gone. Returns whether it died, as opposed to leaving."""
        state_offset = layout.rank_offset(rank) + RankBlock.state.offset
        state = self._load(state_offset)
        if state == State.ACTIVE:
            self._fail(rank)
            self._store(state_offset, State.DEAD)
        elif state == State.CLOSING:
            self._store(state_offset, State.LEFT)
        return state in (State.ACTIVE, State.DEAD)

    def state(self, rank: int) -> int:
        """The kernel marks a rank's life word before anybody has marked it dead."""
        start = layout.rank_offset(rank)
        state = self._load(start + RankBlock.state.offset)
        if state == State.ACTIVE and self._load(start + RankBlock.life.offset) & _FUTEX_OWNER_DIED:
            return State.DEAD
        return state

    def is_untouched(self, rank: int) -> bool:
        """Whether no process has ever worked as this rank."""
        life = self._load(layout.rank_offset(rank) + RankBlock.life.offset)
        return not life and self.state(rank) == State.ACTIVE

    def failure_report(self) -> Report | None:
        """The report that the ranks go by, or will. None while the clique is sound."""
        if not self._load(Header.halt.offset):
            return None
        offsets = [Header.daemon_report.offset]
        for rank in range(self.size):
            for report in (RankBlock.host_report, RankBlock.device_report):
                offsets.append(layout.rank_offset(rank) + report.offset)
        if chosen := self._load(Header.failure_report.offset):
            offsets = offsets[chosen - 1 : chosen]
        for offset in offsets:
            if self._load(offset + Report.kind.offset):
                return Report.from_buffer_copy(self._read(offset, ctypes.sizeof(Report)))
        return Report()

    def timed_out(self) -> tuple[int, ...]:
        """The ranks that a timeout has named, and that cannot go on."""
        report = self.failure_report()
        return layout.ranks_in(report.ranks) if report and report.kind == Failure.TIMEOUT else ()

    def is_quiet(self) -> bool:
        """Whether the clique is sound and no rank waits. Cheap: it is asked of every clique."""
        start, stride = layout.rank_offset(0) + _WAIT_START, ctypes.sizeof(RankBlock)
        for offset in range(start, start + self.size * stride, stride):
            if int.from_bytes(os.pread(self.fd, _WAIT_BYTES, offset), "little") & _WAIT_MASK:
                return False
        return not self._load(Header.halt.offset)

    def ranks(self) -> list[RankBlock]:
        nbytes = ctypes.sizeof(RankBlock)
        offsets = map(layout.rank_offset, range(self.size))
        return [RankBlock.from_buffer_copy(self._read(offset, nbytes)) for offset in offsets]

    def rounds(self) -> int:
        return self._load(Header.rounds.offset, Header.rounds.size)

    def survivors(self) -> list[int]:
        """Who has regrouped, or nobody while that is undecided."""
        mask = self._load(Header.survivors.offset, Header.survivors.size)
        return [rank for rank in layout.ranks_in(mask) if rank < self.size]

    def record_survivors(self, ranks: list[int]) -> None:
        self._store(Header.survivors.offset, mask_of(ranks), Header.survivors.size)

    def newcomers(self) -> int:
        """The places that are waited for; once there are survivors, those that go with them."""
        return self._load(Header.newcomers.offset, Header.newcomers.size)

    def record_newcomers(self, places: Iterable[int]) -> None:
        self._store(Header.newcomers.offset, mask_of(places), Header.newcomers.size)

    def step(self, rank: int) -> int:
        first = layout.rank_offset(rank) + RankBlock.slots.offset + Slot.step.offset
        return max(self._load(at, Slot.step.size) for at in (first, first + ctypes.sizeof(Slot)))

    def close(self) -> None:
        os.close(self.fd)

    def _fail(self, lost_rank: int) -> None:
        if not self._load(Header.halt.offset):
            report = Header.daemon_report.offset
            os.pwrite(self.fd, bytes(Report(ranks=1 << lost_rank)), report)
            self._store(report + Report.kind.offset, Failure.LOST)
            self._store(Header.halt.offset, 1)

    def _read(self, offset: int, nbytes: int) -> bytes:
        """What a member has cut off reads as zeros."""
        return os.pread(self.fd, nbytes, offset).ljust(nbytes, b"\0")

    def _load(self, offset: int, nbytes: int = 4) -> int:
        return int.from_bytes(self._read(offset, nbytes), sys.byteorder)

    def _store(self, offset: int, value: int, nbytes: int = 4) -> None:
        os.pwrite(self.fd, value.to_bytes(nbytes, sys.byteorder), offset)
