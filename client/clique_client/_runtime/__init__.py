"""Device runtimes. Every driver call is in one of these modules."""

import functools
from typing import TYPE_CHECKING

from clique_client._core.errors import UnsupportedError

if TYPE_CHECKING:
    from clique_client._runtime.cuda import CudaDriver


@functools.cache
def cuda_driver() -> "CudaDriver":
    """Loads CuPy and the driver, which the host path never does."""
    try:
        from clique_client._runtime.cuda import CudaDriver
    except ImportError as error:
        raise UnsupportedError(
            f"GPU arrays need the extra cuda12 or cuda13 of clique-daemon: {error}"
        ) from error
    return CudaDriver()
