"""A real all-reduce, which is the only proof that all of its parts work."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import clique_client as clique

_COUNT = 100_000
_SECONDS = 60


def sums_exactly(to_device: Callable[[Any], Any], to_host: Callable[[Any], Any]) -> bool:
    """Two threads of this process are the ranks."""
    name, ramp = clique.unique_id(), np.arange(_COUNT, dtype=np.float32)

    def member(rank: int) -> bool:
        x = to_device(ramp + rank)
        with clique.init(name, rank=rank, size=2, timeout=_SECONDS) as comm:
            comm.all_reduce(x)
            comm.synchronize()
            return np.array_equal(to_host(x), 2 * ramp + 1)

    with ThreadPoolExecutor(2) as pool:
        return all(list(pool.map(member, range(2))))
