"""Which small allocations have a handle that peers could not open yet.

The driver packs allocations of under 2 MiB into blocks. A process that still has one of them open
cannot open another that has taken some of its bytes, and closing the first would wait for the GPU.
So the owner, in whichever clique, stages the second until it has seen the first closed.
"""

import threading
from collections import defaultdict

from clique_client._gpu.export import Export, Kind, Memory

_BLOCK_BYTES = 2 << 20
_lock = threading.Lock()
# By block: how many exports of each extent and buffer id may be open somewhere.
_open: defaultdict[int, dict[tuple[int, int, int], int]] = defaultdict(dict)


def is_small(memory: Memory) -> bool:
    return memory.kind is Kind.IPC and memory.nbytes < _BLOCK_BYTES


def is_blocked(memory: Memory) -> bool:
    with _lock:
        return is_small(memory) and any(
            -memory.nbytes < memory.base - base < nbytes and buffer != memory.buffers[0]
            for base, nbytes, buffer in _open.get(memory.base // _BLOCK_BYTES, ())
        )


def count(export: Export, change: int) -> None:
    """One that is never counted down keeps its bytes from being exported again."""
    memory = export.memory
    if not is_small(memory):
        return
    with _lock:
        block, key = (
            _open[memory.base // _BLOCK_BYTES],
            (memory.base, memory.nbytes, memory.buffers[0]),
        )
        block[key] = block.get(key, 0) + change
        if not block[key]:
            del block[key]
