"""NumPy or CuPy, for the benchmarks that have no peer and so need no torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import clique_client as clique


class Arrays:
    """Moves values to and from the device under test, which for CUDA is GPU 0."""

    def __init__(self, device: str) -> None:
        self._cupy: Any = None
        if device == "cuda":
            import cupy

            self._cupy = cupy

    def new(self, values: NDArray[np.float32]) -> Any:
        """A copy of the values on the device."""
        array = (self._cupy or np).empty(len(values), np.float32)
        self.write(array, values)
        return array

    def write(self, array: Any, values: NDArray[np.float32]) -> None:
        """Overwrite a contiguous array, and wait until that is done."""
        if self._cupy is None:
            np.copyto(array, values)
        else:
            array.set(values)
            self._cupy.cuda.get_current_stream().synchronize()

    def read(self, array: Any) -> NDArray[np.float32]:
        """The values of a contiguous array."""
        values: NDArray[np.float32] = array if self._cupy is None else array.get()
        return values

    def finish(self, comm: clique.Communicator) -> None:
        """Wait for queued calls, and raise what failed. A host call is done when it returns."""
        if self._cupy is not None:
            comm.synchronize()

    def gpu_bytes_in_use(self) -> int:
        """What the driver says that all processes hold on the GPU."""
        if self._cupy is None:
            return 0
        free, total = self._cupy.cuda.runtime.memGetInfo()
        return int(total - free)
