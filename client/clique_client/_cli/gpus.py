"""Whether this machine can run GPU ranks, found without importing CuPy or making a context."""

import ctypes
import importlib.util
from typing import NamedTuple

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


class Driver(NamedTuple):
    error: int  # CUDA's code, if it does not start
    version: int
    gpus: int


def find_driver() -> Driver | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, count = ctypes.c_int(0), ctypes.c_int(0)
    library.cuDriverGetVersion(ctypes.byref(version))
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    return Driver(0 if status == _NO_DEVICE else status, version.value, count.value)


def why_no_gpu() -> str | None:
    """What stands between this process and a GPU, or `None` if nothing does."""
    driver = find_driver()
    if driver is None:
        return "no NVIDIA driver is installed"
    if driver.error:
        return f"the NVIDIA driver does not start (CUDA error {driver.error})"
    if not driver.gpus:
        return "no GPU is visible"
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed; install Clique with its extra cuda12 or cuda13"
    return None
