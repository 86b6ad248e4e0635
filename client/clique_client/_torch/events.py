"""Makes torch's own waits for CUDA events give up the time slice, where ranks share a GPU.

FSDP orders its streams by events. A stream that waits for one keeps the GPU, for 2 ms, from the
peer that the event is waiting for. So each event gets a marker, which is waited for first.
`wait_all` waits for its futures' events in C++, so it too waits for their markers first. This
changes torch, and so is done only under CLIQUE_REPLACE.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from clique_client._runtime import cuda_driver
from clique_client._torch.streams import StreamFuture
from clique_client._torch.untraced import untraced
from clique_kernels._host import Marker

markers: dict[int, Callable[[int], Marker]] = {}  # for the one device whose events get them


def yield_in_waits(device: int) -> None:
    if not markers:
        markers[device] = cuda_driver().runtime(device).native().mark
        _change_events()
        _change_wait_all()


def _change_wait_all() -> None:
    wait_all = torch.futures.wait_all

    @functools.wraps(wait_all)
    def yield_and_wait_all(futures: list[Any]) -> Any:
        for future in futures:
            if isinstance(future, StreamFuture):
                future.wait()
        return wait_all(futures)

    torch.futures.wait_all = untraced(yield_and_wait_all)


def _change_events() -> None:
    event_type, current = torch.cuda.Event, torch.cuda.current_stream
    record, wait = event_type.record, event_type.wait

    def can_mark(stream: Any) -> bool:
        return (
            isinstance(stream, torch.cuda.Stream)
            and stream.device_index in markers
            and not torch.cuda.is_current_stream_capturing()
        )

    def record_and_mark(event: Any, stream: Any = None) -> None:
        record(event, stream := current() if stream is None else stream)
        event._marker = can_mark(stream) and markers[stream.device_index](stream.cuda_stream)

    def yield_and_wait(event: Any, stream: Any = None) -> None:
        stream = current() if stream is None else stream
        if (marker := getattr(event, "_marker", None)) and can_mark(stream):
            marker.hold(stream.cuda_stream)
        wait(event, stream)

    event_type.record, event_type.wait = untraced(record_and_mark), untraced(yield_and_wait)
