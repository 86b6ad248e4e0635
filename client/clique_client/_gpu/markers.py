"""Orders a stream after whoever may still be writing an array."""

from clique_client._runtime.base import Runtime
from clique_kernels._host import Marker


def follow_producer(runtime: Runtime, stream: int, producer: int | None) -> None:
    if producer is not None and producer != stream:
        runtime.native().mark(producer).hold(stream)


def mark_after(runtime: Runtime, stream: int, producer: int | None) -> Marker:
    """The end of the stream, once that has been ordered after a producer's."""
    follow_producer(runtime, stream, producer)
    return runtime.native().mark(stream)
