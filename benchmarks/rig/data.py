"""Random inputs whose sum every library must get exactly."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Whole numbers this small add exactly in float32, in whatever order a library adds them.
_LIMIT = 1 << 16
_WINDOWS = 251
# Keeps every window aligned like a fresh allocation.
_STEP = 64
_SLACK = _WINDOWS * _STEP


@dataclasses.dataclass
class Data:
    """One long random array a rank. Each round's input is a window on it, a step further along."""

    own: Any
    total: Any
    _offset: int = 0

    def advance(self, count: int) -> Any:
        """This rank's input for a new round."""
        self._offset = (self._offset + _STEP) % _SLACK
        return self.own[self._offset : self._offset + count]

    def expected(self, count: int) -> Any:
        """The sum of all ranks' inputs in the latest round."""
        return self.total[self._offset : self._offset + count]


def host_data(rank: int, size: int, longest: int) -> Data:
    """NumPy data for messages of up to `longest` elements."""

    def values(seed: int) -> NDArray[np.float32]:
        generator = np.random.default_rng(seed)
        return generator.integers(-_LIMIT, _LIMIT, longest + _SLACK, np.int32).astype(np.float32)

    return _gather(values, rank, size)


def gpu_data(rank: int, size: int, longest: int) -> Data:
    """The same as torch tensors, made on the GPU."""
    import torch

    def values(seed: int) -> Any:
        generator = torch.Generator("cuda").manual_seed(seed)
        shape = (longest + _SLACK,)
        return torch.randint(-_LIMIT, _LIMIT, shape, generator=generator, device="cuda").float()

    return _gather(values, rank, size)


def _gather(values: Callable[[int], Any], rank: int, size: int) -> Data:
    total = values(0)
    for other in range(1, size):
        total += values(other)
    return Data(values(rank), total)
