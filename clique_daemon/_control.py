"""The daemon's side of a control block.

It uses `pread` and `pwrite`, never a mapping: a member can truncate the block, and a mapping
would then raise SIGBUS in the daemon.
"""

import ctypes
import os
import secrets
import sys

import posix_ipc

from clique_proto import layout
from clique_proto.layout import Failure, Gate, Header, RankBlock, Report, State

_FUTEX_OWNER_DIED = 1 << 30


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

    def bury(self, rank: int) -> bool:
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
        """The kernel marks a rank's life word before anybody has buried it."""
        start = layout.rank_offset(rank)
        state = self._load(start + RankBlock.state.offset)
        if state == State.ACTIVE and self._load(start + RankBlock.life.offset) & _FUTEX_OWNER_DIED:
            return State.DEAD
        return state

    def is_untouched(self, rank: int) -> bool:
        """Whether no process has ever worked as this rank."""
        life = self._load(layout.rank_offset(rank) + RankBlock.life.offset)
        return not life and self.state(rank) == State.ACTIVE

    def verdict(self) -> Report | None:
        """The report that the ranks go by, or will. None while the clique is sound."""
        if not self._load(Header.halt.offset):
            return None
        offsets = [Header.daemon_report.offset]
        for rank in range(self.size):
            for report in (RankBlock.host_report, RankBlock.device_report):
                offsets.append(layout.rank_offset(rank) + report.offset)
        if chosen := self._load(Header.verdict.offset):
            offsets = offsets[chosen - 1 : chosen]
        for offset in offsets:
            if self._load(offset + Report.kind.offset):
                return Report.from_buffer_copy(self._read(offset, ctypes.sizeof(Report)))
        return Report()

    def survivors(self) -> list[int]:
        """Who has regrouped, or nobody while that is undecided."""
        mask = self._load(Header.survivors.offset, Header.survivors.size)
        return [rank for rank in layout.ranks_in(mask) if rank < self.size]

    def record_survivors(self, ranks: list[int]) -> None:
        mask = sum(1 << rank for rank in ranks)
        self._store(Header.survivors.offset, mask, Header.survivors.size)

    def close(self) -> None:
        os.close(self.fd)

    def _fail(self, lost_rank: int) -> None:
        if not self._load(Header.halt.offset):
            report = Header.daemon_report.offset
            os.pwrite(self.fd, bytes(Report(ranks=1 << lost_rank)), report)
            self._store(report + Report.kind.offset, Failure.LOST)
            self._store(Header.halt.offset, 1)
        for rank in range(self.size):
            for gate in (RankBlock.arrive, RankBlock.release):
                self._store(layout.rank_offset(rank) + gate.offset + Gate.forced.offset, 1)

    def _read(self, offset: int, nbytes: int) -> bytes:
        """What a member has cut off reads as zeros."""
        return os.pread(self.fd, nbytes, offset).ljust(nbytes, b"\0")

    def _load(self, offset: int, nbytes: int = 4) -> int:
        return int.from_bytes(self._read(offset, nbytes), sys.byteorder)

    def _store(self, offset: int, value: int, nbytes: int = 4) -> None:
        os.pwrite(self.fd, value.to_bytes(nbytes, sys.byteorder), offset)
