"""The GPU's share of `Communicator.stats`."""

from dataclasses import dataclass


@dataclass(slots=True)
class GpuCounters:
    bytes: int = 0
    gpu_calls: int = 0
    captured_calls: int = 0
    staged_calls: int = 0
    symmetric_calls: int = 0
    export_hits: int = 0
    export_misses: int = 0
    exports: int = 0
    imports: int = 0
    imports_opened: int = 0
    imports_closed: int = 0
    shared_bytes: int = 0
    device_bytes: int = 0
    host_fallback: int = 0
