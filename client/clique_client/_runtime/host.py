"""Host memory that processes share."""

import ctypes
import errno
import fcntl
import mmap
import os

from clique_client._core.limits import explained
from clique_client._runtime.base import DeviceError, MappableMemory
from clique_proto import linux

_MAP_FIXED = 0x10
_POPULATE_WRITE = 23
_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_size_t,) * 2 + (ctypes.c_int,) * 3 + (ctypes.c_long,)
_libc.munmap.argtypes = (ctypes.c_size_t,) * 2
_libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


class HostMemory(MappableMemory):
    def allocate_shareable(self, nbytes: int) -> int:
        try:
            return sealed_memfd(nbytes)
        except OSError as error:
            raise DeviceError(
                f"cannot make {nbytes} B of shared memory: {explained(error)}"
            ) from error

    def reserve(self, nbytes: int) -> int:
        return _map(0, nbytes, 0, _PRIVATE)

    def unreserve(self, address: int, nbytes: int) -> None:
        _libc.munmap(address, nbytes)

    def map(self, address: int, nbytes: int, fd: int) -> None:
        _map(address, nbytes, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd)

    def unmap(self, address: int, nbytes: int) -> None:
        _map(address, nbytes, 0, _PRIVATE | _MAP_FIXED)

    def populate(self, address: int, nbytes: int) -> None:
        """Takes the pages now, near this thread's core. Linux before 5.14 waits for their use."""
        if _libc.madvise(address, nbytes, _POPULATE_WRITE) and ctypes.get_errno() != errno.EINVAL:
            raise DeviceError(f"cannot take {nbytes} B: {os.strerror(ctypes.get_errno())}")


def sealed_memfd(nbytes: int) -> int:
    """It takes no room in /dev/shm, and no rank can shrink it under the others' mappings."""
    fd = linux.memfd_create("clique", linux.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, nbytes)
        fcntl.fcntl(fd, linux.F_ADD_SEALS, linux.F_SEAL_SHRINK | linux.F_SEAL_GROW)
    except BaseException:
        os.close(fd)
        raise
    return fd


def map_shared(fd: int, nbytes: int) -> mmap.mmap:
    """Borrows the descriptor. Given it directly, `mmap` would keep a copy open."""
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    HOST.map(address_of(memory), nbytes, fd)
    return memory


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _map(address: int, nbytes: int, protection: int, flags: int, fd: int = -1) -> int:
    mapped: int = _libc.mmap(address, nbytes, protection, flags, fd, 0)
    if mapped == -1:
        error = OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        raise DeviceError(f"cannot map {nbytes} B: {explained(error)}")
    return mapped


HOST = HostMemory()
