"""Host memory that the GPU can reach."""

import contextlib

from clique_client._runtime.base import Runtime
from clique_client._runtime.host import address_of, map_shared


def pin(runtime: Runtime, address: int, nbytes: int, cleanup: contextlib.ExitStack) -> int:
    """The device's address. The undoing is noted first: were Ctrl-C to leave it out, nothing could
    ever be pinned at this address again."""
    cleanup.callback(runtime.unpin, address)
    return runtime.pin(address, nbytes)


def pin_shared(runtime: Runtime, fd: int, nbytes: int, cleanup: contextlib.ExitStack) -> int:
    """Likewise for a memfd's memory."""
    memory = map_shared(fd, nbytes)
    cleanup.callback(memory.close)
    return pin(runtime, address_of(memory), nbytes, cleanup)
