"""Memory of which every rank allocates a part, and maps all the parts in one range."""

import contextlib
from collections.abc import Callable

from clique_client._bootstrap.session import Session
from clique_client._core.errors import UnsupportedError
from clique_client._runtime.base import DeviceError, MappableMemory


def map_side_by_side(
    session: Session,
    memory: MappableMemory,
    stride: int,
    cleanup: contextlib.ExitStack,
    prepare: Callable[[int], None] = lambda base: None,
) -> int | str:
    """The range's start, or on all ranks what went wrong on one. Part of a call.

    Each rank has run `prepare` before any returns.
    """
    own = complaint = None
    base = 0
    try:
        own = memory.allocate_shareable(stride)
    except (DeviceError, UnsupportedError) as error:
        complaint = str(error)
    with session.trade(own) as fetch:
        try:
            if not complaint:
                base = memory.reserve(session.size * stride)
                cleanup.callback(memory.unreserve, base, session.size * stride)
                for rank in range(session.size):
                    if (fd := fetch(rank)) is not None:
                        memory.map(base + rank * stride, stride, fd)
                        cleanup.callback(memory.unmap, base + rank * stride, stride)
                prepare(base)
        except DeviceError as error:
            complaint = str(error)
        return session.first_complaint(complaint) or base
