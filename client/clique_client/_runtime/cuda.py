"""The CUDA runtime: a thin layer over the driver, with CuPy to launch kernels."""

import ctypes
import functools
import struct
import threading
from contextlib import AbstractContextManager
from typing import Any

from cuda.bindings import driver as cu

from clique_client._core.errors import UnsupportedError
from clique_client._runtime.base import Capability, Capture, DeviceError, Driver, Runtime
from clique_kernels import _host, compiler
from clique_kernels.launch import Kernels
from clique_proto.layout import DType, Op

_Attribute = cu.CUdevice_attribute
_Pointer = cu.CUpointer_attribute
_FD = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_BUFFER_ID = [_Pointer.CU_POINTER_ATTRIBUTE_BUFFER_ID]
# CUDA 13 has given the second versions the plain names.
_ADD_EDGES = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)
_REMOVE_EDGES = getattr(cu, "cuGraphRemoveDependencies_v2", cu.cuGraphRemoveDependencies)
_CAPABILITIES = {
    Capability.GATES: ("CAN_USE_64_BIT_STREAM_MEM_OPS",),
    Capability.DESCRIPTORS: (
        "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED",
        "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED",
    ),
    Capability.CONCURRENT_PROCESSES: ("MPS_ENABLED",),
}
_ENTRY_POINTS = (
    b"cuCtxGetCurrent",
    b"cuCtxPushCurrent",
    b"cuCtxPopCurrent",
    b"cuThreadExchangeStreamCaptureMode",
    b"cuStreamIsCapturing",
    b"cuStreamGetId",
    b"cuPointerGetAttribute",
    b"cuEventCreate",
    b"cuEventDestroy",
    b"cuEventRecord",
    b"cuEventQuery",
    b"cuStreamWaitEvent",
    b"cuLaunchKernelEx",
    b"cuStreamWriteValue32",
    b"cuStreamWaitValue64",
    b"cuStreamWaitValue32",
    b"cuStreamBatchMemOp",
    b"cuIpcOpenMemHandle",
)
_ENTRY_POINTS_VERSION = 12000  # of CUDA, whose signatures `gpu/device_api.h` has
_CAPTURES_DEPENDENT_LAUNCH = 12030
_COUNTED_STREAMS = 4096
_HANDLE_BYTES = 64
_OLDEST_ARCHITECTURE = 70  # the first with a memory model


def _call(function: Any, *arguments: object) -> Any:
    """The driver call's first result."""
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def _extent(address: int) -> tuple[int, int] | None:
    status, base, nbytes = cu.cuMemGetAddressRange(address)
    return None if status else (int(base), int(nbytes))


def _descriptor(memory: Any) -> int:
    try:
        return int(_call(cu.cuMemExportToShareableHandle, memory, _FD, 0))
    finally:
        cu.cuMemRelease(memory)


def _entry_points(context: int) -> bytes:
    legacy = int(cu.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
    words = [
        int(_call(cu.cuGetProcAddress, name, _ENTRY_POINTS_VERSION, legacy) or 0)
        for name in _ENTRY_POINTS
    ]
    if not all(words):
        raise UnsupportedError("the NVIDIA driver is older than CUDA 12")
    return struct.pack(f"{len(words) + 1}Q", *words, context)


# Graphs refer to loaded kernels, so each program is loaded once and never unloaded.
_loading = threading.Lock()


@functools.cache
def _load(device: int, program: compiler.Program, architecture: int) -> Kernels:
    return Kernels(program, architecture)


class CudaDriver(Driver):
    def __init__(self) -> None:
        try:
            _call(cu.cuInit, 0)
        except (DeviceError, RuntimeError) as error:
            raise UnsupportedError(f"CUDA is not usable in this process: {error}") from error
        self._runtimes: dict[int, CudaRuntime] = {}

    def runtime(self, device: int) -> "CudaRuntime":
        if device not in self._runtimes:
            if not 0 <= device < self.device_count():
                raise ValueError(f"there is no CUDA device {device}")
            self._runtimes.setdefault(device, CudaRuntime(device))
        return self._runtimes[device]

    def device_count(self) -> int:
        return int(_call(cu.cuDeviceGetCount))

    def current_device(self) -> int:
        return int(_call(cu.cuCtxGetDevice)) if int(_call(cu.cuCtxGetCurrent)) else 0

    def device_of(self, address: int) -> int:
        if not address:
            return self.current_device()
        status, device = cu.cuPointerGetAttribute(
            _Pointer.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
        )
        if status:
            raise ValueError(f"{address:#x} is not an address in GPU memory")
        return int(device)


class CudaRuntime(Runtime):
    def __init__(self, device: int) -> None:
        self.device = device
        handle = _call(cu.cuDeviceGet, device)

        def attribute(name: str) -> int:
            status, value = cu.cuDeviceGetAttribute(
                getattr(_Attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle
            )
            return 0 if status else int(value)  # an older driver does not know the newer ones

        self.architecture = sum(
            scale * attribute(f"COMPUTE_CAPABILITY_{part}")
            for scale, part in ((10, "MAJOR"), (1, "MINOR"))
        )
        if self.architecture < _OLDEST_ARCHITECTURE:
            raise UnsupportedError(f"GPU {device} is older than compute capability 7.0")
        uuid = _call(cu.cuDeviceGetUuid, handle)
        self.uuid = ctypes.string_at(uuid.getPtr(), 16)
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.memory_bytes = int(_call(cu.cuDeviceTotalMem, handle))
        self.capabilities = Capability(0)
        for capability, names in _CAPABILITIES.items():
            if all(map(attribute, names)):
                self.capabilities |= capability
        if self.architecture >= 90 and _call(cu.cuDriverGetVersion) >= _CAPTURES_DEPENDENT_LAUNCH:
            self.capabilities |= Capability.DEPENDENT_LAUNCH
        context = int(_call(cu.cuDevicePrimaryCtxRetain, handle))
        self._native = _host.Streams(_entry_points(context), DeviceError)
        self._kernels: dict[tuple[DType, Op], Kernels] = {}
        time_sliced = Capability.CONCURRENT_PROCESSES not in self.capabilities
        if time_sliced and Capability.GATES in self.capabilities:
            with self.selected():
                words = self.allocate_pinned(4 * _COUNTED_STREAMS)
            ctypes.memset(words, 0, 4 * _COUNTED_STREAMS)
            self._native.count_markers_in(words, _COUNTED_STREAMS)

    def selected(self) -> AbstractContextManager[None]:
        return self._native.selected()

    def synchronize(self) -> None:
        _call(cu.cuCtxSynchronize)

    def drain(self) -> None:
        self.free(self.allocate(1))  # a free waits for the device, and spoils no capture

    def load(self, program: compiler.Program) -> Kernels:
        try:
            with _loading:
                return _load(self.device, program, self.architecture)
        except compiler.CompileError as error:
            raise UnsupportedError(str(error)) from error

    def common_kernels(self) -> Kernels:
        return self.load(compiler.COMMON)

    def kernels(self, dtype: DType, op: Op) -> Kernels:
        if (dtype, op) not in self._kernels:
            self._kernels[dtype, op] = self.load(compiler.reduction(dtype, op))
        return self._kernels[dtype, op]

    def native(self) -> _host.Streams:
        return self._native

    # Streams and events

    def create_stream(self) -> int:
        return int(_call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def destroy_stream(self, stream: int) -> None:
        _call(cu.cuStreamDestroy, stream)

    def synchronize_stream(self, stream: int) -> None:
        _call(cu.cuStreamSynchronize, stream)

    def create_event(self) -> int:
        return int(_call(cu.cuEventCreate, int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))

    def destroy_event(self, event: int) -> None:
        cu.cuEventDestroy(event)

    def record(self, event: int, stream: int) -> None:
        _call(cu.cuEventRecord, event, stream)

    def wait(self, stream: int, event: int) -> None:
        _call(cu.cuStreamWaitEvent, stream, event, 0)

    # Graphs

    def capture(self, stream: int) -> Capture | None:
        if not stream or not _call(cu.cuStreamIsCapturing, stream):
            return None
        status, _, number, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
        if status or not int(graph):
            raise DeviceError("the stream's capture has already failed")
        return Capture(int(number), graph)

    def wait_in_replays(self, stream: int, event: int) -> None:
        external = int(cu.CUevent_wait_flags.CU_EVENT_WAIT_EXTERNAL)
        _call(cu.cuStreamWaitEvent, stream, event, external)

    def record_in_replays(self, stream: int, event: int, earlier: Any) -> object:
        """The node is a leaf, so that no kernel waits for it."""
        status, _, _, graph, tips, *_ = cu.cuStreamGetCaptureInfo(stream)
        if status or not int(graph):
            raise DeviceError("the stream's capture has already failed")
        node, old = earlier or (_call(cu.cuGraphAddEventRecordNode, graph, None, 0, event), [])
        tips = [cu.CUgraphNode(int(tip)) for tip in tips]  # the driver's array does not last
        for change, nodes in ((_REMOVE_EDGES, old), (_ADD_EDGES, tips)):
            if nodes:
                _call(change, graph, nodes, [node] * len(nodes), None, len(nodes))
        return node, tips

    def flag_when_destroyed(self, capture: Capture, address: int) -> None:
        no_sync = int(cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        move = int(cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        marker = _call(cu.cuUserObjectCreate, address, cu.CUhostFn(_host.RAISE_FLAG), 1, no_sync)
        _call(cu.cuGraphRetainUserObject, capture.graph, marker, 1, move)

    # Memory

    def fill(self, address: int, value: int, words: int, stream: int) -> None:
        _call(cu.cuMemsetD32Async, address, value, words, stream)

    def allocate(self, nbytes: int) -> int:
        return int(_call(cu.cuMemAlloc, max(nbytes, 1)))

    def free(self, address: int) -> None:
        _call(cu.cuMemFree, address)

    def allocate_pinned(self, nbytes: int) -> int:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        return int(_call(cu.cuMemHostAlloc, max(nbytes, 1), flags))

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        _call(cu.cuMemcpyAsync, target, source, nbytes, stream)
        self.synchronize_stream(stream)

    def pin(self, address: int, nbytes: int) -> int:
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        _call(cu.cuMemHostRegister, address, nbytes, flags)
        return int(_call(cu.cuMemHostGetDevicePointer, address, 0))

    def unpin(self, address: int) -> None:
        cu.cuMemHostUnregister(address)

    # Memory that is shared by descriptor, and lives while anybody holds or maps it

    def granularity(self) -> int:
        least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        return int(_call(cu.cuMemGetAllocationGranularity, self._properties(), least))

    def allocate_shareable(self, nbytes: int) -> int:
        if Capability.DESCRIPTORS not in self.capabilities:
            raise UnsupportedError(f"GPU {self.device} cannot share memory by descriptor")
        return _descriptor(_call(cu.cuMemCreate, nbytes, self._properties(), 0))

    def reserve(self, nbytes: int) -> int:
        return int(_call(cu.cuMemAddressReserve, nbytes, 0, 0, 0))

    def unreserve(self, address: int, nbytes: int) -> None:
        cu.cuMemAddressFree(address, nbytes)

    def map(self, address: int, nbytes: int, fd: int) -> None:
        access = cu.CUmemAccessDesc()
        access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self.device
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        memory = _call(cu.cuMemImportFromShareableHandle, fd, _FD)
        try:
            _call(cu.cuMemMap, address, nbytes, 0, memory, 0)
        finally:
            cu.cuMemRelease(memory)
        try:
            _call(cu.cuMemSetAccess, address, nbytes, [access], 1)
        except DeviceError:
            self.unmap(address, nbytes)
            raise

    def unmap(self, address: int, nbytes: int) -> None:
        cu.cuMemUnmap(address, nbytes)

    def piece_at(self, address: int) -> tuple[int, int] | None:
        status, kinds = cu.cuPointerGetAttribute(
            _Pointer.CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, address
        )
        return None if status or not int(kinds) & int(_FD) else _extent(address)

    def descriptor_of(self, piece: int) -> int:
        return _descriptor(_call(cu.cuMemRetainAllocationHandle, piece))

    def _properties(self) -> Any:
        properties = cu.CUmemAllocationProp()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.device
        properties.requestedHandleTypes = _FD
        return properties

    # Other libraries' allocations, shared by IPC handle

    def buffer_id(self, address: int) -> int:
        status, values = cu.cuPointerGetAttributes(1, _BUFFER_ID, address)
        return 0 if status else int(values[0])

    def export(self, address: int) -> tuple[int, int, bytes] | None:
        status, capable = cu.cuPointerGetAttribute(
            _Pointer.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, address
        )
        if status or not capable or not (extent := _extent(address)):
            return None
        status, handle = cu.cuIpcGetMemHandle(extent[0])
        return None if status else (*extent, ctypes.string_at(handle.getPtr(), _HANDLE_BYTES))

    def open_handle(self, data: bytes) -> int:
        handle = cu.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), data, _HANDLE_BYTES)
        flags = int(cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return int(_call(cu.cuIpcOpenMemHandle, handle, flags))

    def reach_own(self, address: int) -> int:
        owner = _call(cu.cuPointerGetAttribute, _Pointer.CU_POINTER_ATTRIBUTE_CONTEXT, address)
        if int(owner) != int(_call(cu.cuCtxGetCurrent)):
            (status,) = cu.cuCtxEnablePeerAccess(owner, 0)
            if status and status != cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
                raise DeviceError(f"cuCtxEnablePeerAccess failed with {status.name}")
        return address

    def close_handle(self, address: int) -> None:
        cu.cuIpcCloseMemHandle(address)
