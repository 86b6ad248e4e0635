"""Checks of the driver, CuPy and the GPUs: a program that prints a line of JSON for each."""

import dataclasses
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from clique_client._cli.doctor.finding import Finding
from clique_client._cli.doctor.trial import sums_exactly
from clique_client._cli.gpus import Driver, find_driver
from clique_client._core.errors import DaemonError

_OLDEST_DRIVER = 12000
_EXCLUSIVE_PROCESS = 3  # CU_COMPUTEMODE_EXCLUSIVE_PROCESS
_PCI_ADDRESS = re.compile(r"[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_THROUGH_THE_CPU = "PCIe through the CPU"
_WORDS = 1 << 16
_ADD_INDEX = """
extern "C" __global__ void add_index(unsigned* words) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  words[index] += index;
}
"""


def findings() -> Iterator[Finding]:
    driver = find_driver()
    yield (verdict := judge_driver(driver))
    if driver is None or verdict.outcome != "ok":
        return
    extra = f"cuda{min(driver.version // 1000, 13)}"
    remedy = f"install Clique with its extra [{extra}], and keep no other CuPy"
    try:
        import cupy
        from cuda.bindings import driver as bindings

        _value(bindings.cuInit(0))
        runtime, count = cupy.cuda.runtime.runtimeGetVersion(), cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError)
        yield Finding("CuPy", "warning" if missing else "failed", _gist(error), remedy)
        return
    yield Finding("CuPy", "ok", f"{cupy.__version__}, for CUDA {_version(runtime)}")
    for device in range(count):
        yield _device(cupy, device, remedy)
    yield _peer_access(cupy, count)
    yield _mps(bindings, count)


def judge_driver(driver: Driver | None) -> Finding:
    if driver is None:
        remedy = "for GPU arrays, install the NVIDIA driver, or start the container with GPUs"
        return Finding("driver", "absent", "no NVIDIA driver: host arrays only", remedy)
    if driver.error:
        remedy = "run nvidia-smi; after an upgrade of the driver, reload its modules or reboot"
        return Finding("driver", "failed", f"it does not start (CUDA error {driver.error})", remedy)
    if not driver.gpus:
        remedy = "check CUDA_VISIBLE_DEVICES, and this user's access to /dev/nvidia*"
        return Finding("driver", "absent", "no GPU is visible: host arrays only", remedy)
    detail = f"CUDA {_version(driver.version)}, {driver.gpus} GPU{'s' * (driver.gpus != 1)}"
    if driver.version < _OLDEST_DRIVER:
        return Finding("driver", "failed", detail, "install a driver for CUDA 12 or later")
    return Finding("driver", "ok", detail)


def _device(cupy: Any, device: int, reinstall: str) -> Finding:
    def to_device(array: Any) -> Any:
        cupy.cuda.Device(device).use()
        return cupy.asarray(array)

    check = f"cuda:{device}"
    try:
        name = cupy.cuda.runtime.getDeviceProperties(device)["name"].decode()
        if sums_exactly(to_device, cupy.asnumpy):
            return Finding(check, "ok", f"{name}: the kernels load, and a sum was exact")
    except DaemonError:
        return Finding(check, "warning", "not tried, for want of a daemon", "mend the daemon first")
    except Exception as error:
        remedy = f"see in nvidia-smi whether the GPU is full or exclusive; if not, {reinstall}"
        return Finding(check, "failed", _gist(error), remedy)
    return Finding(check, "failed", f"{name}: a sum was wrong", "check the GPU for ECC errors")


def _peer_access(cupy: Any, count: int) -> Finding:
    pairs = list(itertools.permutations(range(count), 2))
    if not pairs:
        return Finding("peer access", "absent", "there is one GPU, so none is needed")
    claimed = [pair for pair in pairs if cupy.cuda.runtime.deviceCanAccessPeer(*pair)]
    if broken := [pair for pair in claimed if not reaches(cupy, *pair)]:
        detail = f"the driver claims it, but it does not work: {_arrows(broken)}"
        remedy = "turn off PCIe ACS, or put the IOMMU in pass-through mode (iommu=pt)"
        return Finding("peer access", "failed", detail, remedy)
    if lacking := [pair for pair in pairs if pair not in claimed]:
        remedy = "give a job GPUs that `nvidia-smi topo -p2p r` shows as OK with each other"
        return Finding("peer access", "warning", f"none for {_arrows(lacking)}", remedy)
    links: dict[str, list[tuple[int, int]]] = {}
    for pair in itertools.combinations(range(count), 2):
        links.setdefault(_link(cupy, *pair), []).append(pair)
    detail = f"all {count} GPUs read and write each other's memory: "
    detail += "; ".join(f"{link} for {_arrows(pairs)}" for link, pairs in links.items())
    if _THROUGH_THE_CPU in links:
        remedy = "some CPUs are slow at it: compare `clique bench` with CLIQUE_PEER_ACCESS=0"
        return Finding("peer access", "warning", detail, remedy)
    return Finding("peer access", "ok", detail)


def _link(cupy: Any, *devices: int) -> str:
    from cuda.bindings import driver as bindings

    atomics = bindings.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    if _value(bindings.cuDeviceGetP2PAttribute(atomics, *devices)):  # which PCIe lacks
        return "NVLink"
    names = (cupy.cuda.Device(device).pci_bus_id.lower() for device in devices)
    return pcie_link(*(Path("/sys/bus/pci/devices", name).resolve() for name in names))


def pcie_link(first: Path, second: Path) -> str:
    """Of two devices' paths in sysfs. Behind one switch they share a root port."""
    shared = Path(os.path.commonpath([first, second]))
    return "a PCIe switch" if _PCI_ADDRESS.fullmatch(shared.name) else _THROUGH_THE_CPU


def reaches(cupy: Any, device: int, owner: int) -> bool:
    """Whether a kernel on one GPU really reads and writes the other's memory."""
    start = np.arange(_WORDS, dtype=np.uint32)
    try:
        with cupy.cuda.Device(owner):
            words = cupy.asarray(start * 7)
            cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.Device(device):
            if device != owner:
                _enable_peer(cupy, owner)
            kernel = cupy.RawKernel(_ADD_INDEX, "add_index")
            kernel((_WORDS // 256,), (256,), (np.uint64(words.data.ptr),))
            cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.Device(owner):
            return np.array_equal(words.get(), start * 8)
    except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError):
        return False


def _enable_peer(cupy: Any, owner: int) -> None:
    try:
        cupy.cuda.runtime.deviceEnablePeerAccess(owner)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if "PeerAccessAlreadyEnabled" not in str(error):
            raise


def _mps(bindings: Any, count: int) -> Finding:
    def attribute(name: str, device: int) -> int:
        code = getattr(bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        status, value = bindings.cuDeviceGetAttribute(code, _value(bindings.cuDeviceGet(device)))
        return 0 if int(status) else int(value)  # an older driver does not know every attribute

    if attribute("MPS_ENABLED", 0):
        return Finding("MPS", "ok", "in use: processes that share a GPU run at the same time")
    remedy = "start jobs with `clique run --mps`"
    installed = shutil.which("nvidia-cuda-mps-control")
    if not installed:
        remedy = f"install nvidia-cuda-mps-control, which comes with the driver, and {remedy}"
    if any(attribute("COMPUTE_MODE", device) == _EXCLUSIVE_PROCESS for device in range(count)):
        detail = "not in use, and a GPU is in exclusive mode: two processes cannot share it"
        return Finding("MPS", "warning", detail, remedy)
    state = "installed but not in use" if installed else "not installed"
    return Finding("MPS", "absent", f"{state}: processes that share a GPU take turns", remedy)


def _value(returned: tuple[Any, ...]) -> Any:
    if int(returned[0]):
        raise RuntimeError(f"the driver returned {returned[0]!r}")
    return returned[-1]


def _gist(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _arrows(pairs: list[tuple[int, int]]) -> str:
    return ", ".join(f"{device} to {owner}" for device, owner in pairs)


if __name__ == "__main__":
    for found in findings():
        print(json.dumps(dataclasses.asdict(found)), flush=True)
