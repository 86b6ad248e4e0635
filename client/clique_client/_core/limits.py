"""Names the limit that a process has run into."""

import contextlib
import errno
import mmap
import os
import resource
import threading
from collections.abc import Iterator

from clique_client._core.errors import CliqueError, ResourceError
from clique_kernels import _host

_MIB = 1 << 20
# What gRPC may take for a channel: descriptors, a pool of threads and a few more, and their heaps.
_GRPC_DESCRIPTORS = 24
_GRPC_THREADS = min(max(os.cpu_count() or 1, 4), 16) + 8
_GRPC_BYTES = 256 * _MIB
# Ranks that are threads would take the room that each other is looking for.
_looking = threading.Lock()
os.register_at_fork(
    before=_looking.acquire, after_in_parent=_looking.release, after_in_child=_looking.release
)


@contextlib.contextmanager
def naming_limits() -> Iterator[None]:
    """Turns the system's refusal of descriptors, threads or address space into a ResourceError."""
    try:
        yield
    except (OSError, MemoryError, RuntimeError) as error:
        raise explained(error) from error.__cause__


def explained(error: BaseException) -> BaseException:
    """The error itself, unless it comes of a limit."""
    if isinstance(error, CliqueError):
        return error
    code = getattr(error, "errno", None)
    if isinstance(error, MemoryError):
        code = errno.ENOMEM
    elif isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        code = errno.EAGAIN
    space = _limit(resource.RLIMIT_AS, _MIB)
    address_space = f"{space} MiB of address space (RLIMIT_AS, ulimit -v)"
    if code == errno.EMFILE:
        limit = f"{_limit(resource.RLIMIT_NOFILE)} descriptors (RLIMIT_NOFILE, ulimit -n)"
    elif code == errno.ENFILE:
        limit = "the system's number of open files (fs.file-max)"
    elif code == errno.EAGAIN:  # a thread, or its stack
        threads = _limit(resource.RLIMIT_NPROC)
        limits = [f"{threads} threads of this user's (RLIMIT_NPROC, ulimit -u)"] * bool(threads)
        limits += [address_space] * bool(space)
        limit = ", or ".join([*limits, "the threads of its control group (pids.max)"])
    elif code == errno.ENOMEM and space:
        limit = f"memory, which is limited to {address_space}"
    else:
        return error
    return ResourceError(f"this process has run out of {limit}: raise the limit, or close cliques")


def require_room_for_grpc() -> None:
    """gRPC aborts the process when it runs out of any of these."""
    with _looking, contextlib.ExitStack() as taken:
        for _ in range(_GRPC_DESCRIPTORS):
            taken.callback(os.close, os.eventfd(0))
        taken.enter_context(mmap.mmap(-1, _GRPC_BYTES, mmap.MAP_PRIVATE, prot=0))
        _host.try_threads(_GRPC_THREADS)


def _limit(kind: int, unit: int = 1) -> int | None:
    soft = resource.getrlimit(kind)[0]
    return None if soft == resource.RLIM_INFINITY else soft // unit
