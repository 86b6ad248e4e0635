"""The parts of Linux that a Python built against an old glibc lacks, as conda's is."""

import ctypes
import os

MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_ADD_SEALS, F_GET_SEALS = 1033, 1034
F_SEAL_SHRINK, F_SEAL_GROW = 2, 4

_SYS_PIDFD_OPEN = 434  # on every architecture; glibc has no function for it before 2.36
_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str, flags: int = 0) -> int:
    return _checked(_libc.memfd_create(name.encode(), flags | MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def _checked(fd: int) -> int:
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
