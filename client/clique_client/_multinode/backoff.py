"""Waiting for what can only be polled."""

import time
from collections.abc import Iterator

from clique_client._calls.failure_report import name_ranks
from clique_client._core.errors import CollectiveTimeoutError

_LONGEST_NAP = 0.05


def backoff(seconds: float) -> Iterator[None]:
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < seconds:
        time.sleep(min(waited / 8 + 1e-4, _LONGEST_NAP))
        yield


def absent(ranks: list[int], timeout: float, detail: str = "") -> CollectiveTimeoutError:
    text = f"the clique did not form: {name_ranks(ranks)} did not arrive in {timeout:.3g} s"
    return CollectiveTimeoutError(f"{text}: {detail}" if detail else text, ranks)
