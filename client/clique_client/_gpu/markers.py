"""Orders a stream after whoever may still be writing an array."""

from clique_client._runtime.base import Runtime


def follow_producer(runtime: Runtime, stream: int, producer: int | None) -> None:
    if producer is not None and producer != stream:
        runtime.native().mark(producer).hold(stream)
