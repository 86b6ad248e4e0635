"""Random inputs whose sum every library must get exactly, and each collective's result."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from rig.collectives import BFLOAT16, ROOT, partner

# Whole numbers this small add exactly in float32, in whatever order a library adds them.
_LIMIT = 1 << 16
# Likewise for all ranks' values together, with room to add up eight copies of their sum.
_BFLOAT16_LIMIT = 32
_WINDOWS = 251
# Keeps every window aligned like a fresh allocation.
_STEP = 64
_SLACK = _WINDOWS * _STEP


class Data:
    """One long random array. Each rank's input is a window on it, a step further along each round.

    So every rank knows all inputs, for the memory of one.
    """

    def __init__(self, library: Any, pool: Any, rank: int, size: int) -> None:
        self._library, self._pool, self._rank, self._size = library, pool, rank, size
        self._offset = 0
        length = len(pool) - (size - 1) * _SLACK
        self._total: Any = sum(pool[peer * _SLACK :][:length] for peer in range(size))

    def of(self, collective: str) -> "Data":
        return self._bfloat16 if collective == BFLOAT16 else self

    @functools.cached_property
    def _bfloat16(self) -> "Data":
        limit = max(_BFLOAT16_LIMIT // self._size, 1)
        halves = [self._pool % (2 * limit) - limit, self._pool // 512 % (2 * limit) - limit]
        pool = self._library.concatenate(halves)
        pool = pool.astype(ml_dtypes.bfloat16) if self._library is np else pool.bfloat16()
        return Data(self._library, pool, self._rank, self._size)

    def advance(self, count: int) -> Any:
        """This rank's input for a new round."""
        self._offset = (self._offset + _STEP) % _SLACK
        return self._input(self._rank, count)

    def expected(self, count: int, collective: str = "all_reduce") -> Any:
        """This rank's result in the latest round, for inputs of `count` elements, or `None`."""
        rank, size = self._rank, self._size
        own_piece = slice(rank * (count // size), (rank + 1) * (count // size))
        total = self._total[self._offset : self._offset + count]
        inputs = [self._input(peer, count) for peer in range(size)]
        match collective:
            case "floor":
                return None
            case "reduce" | "gather" if rank != ROOT:
                return None
            case "all_reduce" | "all_reduce_bf16" | "reduce":
                return total
            case "reduce_scatter":
                return total[own_piece]
            case "broadcast":
                return inputs[ROOT]
            case "scatter":
                return inputs[ROOT][own_piece]
            case "all_gather" | "gather":
                return self._library.concatenate(inputs)
            case "all_to_all":
                return self._library.concatenate([each[own_piece] for each in inputs])
        peer = partner(rank, size)
        return None if peer is None else inputs[peer]

    def _input(self, rank: int, count: int) -> Any:
        start = rank * _SLACK + self._offset
        return self._pool[start : start + count]


def host_data(rank: int, size: int, longest: int) -> Data:
    """NumPy data for messages of up to `longest` elements."""
    pool = np.random.default_rng(0).integers(-_LIMIT, _LIMIT, longest + size * _SLACK, np.int32)
    return Data(np, pool.astype(np.float32), rank, size)


def gpu_data(rank: int, size: int, longest: int) -> Data:
    """The same as torch tensors, made on the GPU."""
    import torch

    generator = torch.Generator("cuda").manual_seed(0)
    shape = (longest + size * _SLACK,)
    pool = torch.randint(-_LIMIT, _LIMIT, shape, generator=generator, device="cuda")
    return Data(torch, pool.float(), rank, size)
