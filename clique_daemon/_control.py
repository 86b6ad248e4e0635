"""The daemon's side of a control block.

It uses `pread` and `pwrite`, never a mapping: a member can truncate the block, and a mapping
would then raise SIGBUS in the daemon.
"""

import os
import secrets
import sys

import posix_ipc

from clique_proto import layout
from clique_proto.layout import Failure, Gate, Header, RankBlock, Report, State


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

    def _load(self, offset: int) -> int:
        return int.from_bytes(os.pread(self.fd, 4, offset), sys.byteorder)

    def _store(self, offset: int, value: int) -> None:
        os.pwrite(self.fd, value.to_bytes(4, sys.byteorder), offset)
