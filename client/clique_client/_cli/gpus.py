"""Whether this machine can run GPU ranks, found without importing CuPy or making a context."""

import ctypes
import importlib.util

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


def why_no_gpu() -> str | None:
    """What stands between this process and a GPU, or `None` if nothing does."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    count = ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        return f"the NVIDIA driver does not start (CUDA error {status})"
    if count.value == 0:
        return "no GPU is visible"
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed; install clique-daemon[cuda12] or clique-daemon[cuda13]"
    return None
