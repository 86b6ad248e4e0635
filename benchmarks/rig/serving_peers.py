"""vLLM's and FlashInfer's all-reduce kernels, from the flashinfer-python package."""

import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import clique_client as clique

Call = Callable[[], object]

RANKS = (2, 4, 8)
_VLLM_MOST_BLOCKS = 36
_VLLM_MOST_CAPTURES = 1 << 16
_FLASHINFER_FLAGS = 256
_NEGATIVE_ZERO = -0x8000


class Norm(NamedTuple):
    residual: Any
    new_residual: Any
    weight: Any
    eps: float


@cache
def _builder() -> Any:
    package = importlib.util.find_spec("flashinfer")
    if package is None or not package.submodule_search_locations:
        raise ImportError("flashinfer-python is not installed")
    # Only its builder is wanted. The packages' own `__init__` need cuDNN and CUTLASS.
    root = Path(package.submodule_search_locations[0])
    for name, path in {"flashinfer": root, "flashinfer.jit": root / "jit"}.items():
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    return importlib.import_module("flashinfer.jit.comm")


class Vllm:
    """Its input is `self.x`, which is registered, as in vLLM's graphs. That spares it a copy."""

    @staticmethod
    def build() -> Any:
        return _builder().gen_vllm_comm_module().build_and_load()

    def __init__(self, comm: clique.Communicator, module: Any, most_bytes: int) -> None:
        self._module = module
        self._signals, signals = _shared(comm, module.meta_size() + most_bytes, 0)
        memory, inputs = _shared(comm, most_bytes, 0)
        self.x = memory.view(torch.bfloat16)
        # Each captured call takes a row of this table, for the addresses of the ranks' inputs.
        row = torch.tensor(inputs + [0] * (8 - comm.size), device="cuda")
        self._table = row.repeat(_VLLM_MOST_CAPTURES).view(torch.uint8)
        torch.cuda.synchronize()
        self._handle = module.init_custom_ar(signals, self._table, comm.rank, True)
        module.register_buffer(self._handle, inputs)
        self._blocks = min(_VLLM_MOST_BLOCKS, _multiprocessors() // comm.size)

    def all_reduce(self, x: Any, out: Any) -> Call:
        return partial(self._module.all_reduce, self._handle, x, out, 0, 0, self._blocks)


class FlashInfer:
    """Its all-reduce, fused or not, and `add_and_norm`, its kernel for one rank alone."""

    @staticmethod
    def build() -> Any:
        source = Path(__file__).with_name("flashinfer_peer.cu")
        return _builder().gen_jit_spec("flashinfer_peer", [source]).build_and_load()

    def __init__(self, comm: clique.Communicator, module: Any, most_bytes: int) -> None:
        self._size = comm.size
        part = comm.size * most_bytes  # one-shot uses three in turn, with -0.0 for "not yet here"
        self._buffers = [
            _shared(comm, 2 * most_bytes, 0),
            _shared(comm, 4 * _FLASHINFER_FLAGS * comm.size, 0),
            _shared(comm, 3 * part, _NEGATIVE_ZERO),
        ]
        self._state = torch.tensor([0, 0, 0, part, 0], dtype=torch.int32, device="cuda")
        addresses = [address for _, everybody in self._buffers for address in everybody]
        workspace = torch.tensor([*addresses, self._state.data_ptr()], device="cuda")
        self._all_reduce = partial(module.all_reduce, workspace, comm.rank, comm.size)
        self.add_and_norm = module.add_and_norm

    def ways(self, x: Any, out: Any, norm: Norm | None) -> dict[str, Call]:
        """Each algorithm on the largest grid with which all ranks' blocks are surely resident.

        Every block has a multiprocessor to itself, and a few stay free: its spins have no time
        limit, and with none free a run between matmuls has hung.
        """
        algorithms = {"1-shot": (True, False)}
        if norm is None:  # the fused kernel reads the residual before it waits for its forerunner
            algorithms["early"] = (True, True)
        if len(x) > self._size:
            algorithms["2-shot"] = (False, False)
        operands = (x, out, *(norm or (None, None, None, 0.0)))
        ways = {}
        for name, (one_shot, early) in algorithms.items():
            call = partial(self._all_reduce, *operands, one_shot, early)
            # After an early signal the next call's blocks are resident too.
            grids = self._size * (2 if early else 1)
            room = _multiprocessors()
            for planned in range(room, 0, -1):
                blocks, threads, cluster, _ = call(planned, True)
                # A cluster needs its room in one part of the GPU.
                if 0 < grids * blocks <= (room * 3 // 4 if cluster > 1 else room - self._size):
                    ways[f"{name} {blocks}x{threads}"] = partial(call, planned, False)
                    break
        return ways


def _shared(comm: clique.Communicator, nbytes: int, fill: int) -> tuple[Any, list[int]]:
    """This rank's buffer, and the address here of every rank's."""
    array = comm.empty(nbytes // 2, "int16", device="cuda")
    tensor = torch.as_tensor(array, device="cuda").fill_(fill)
    torch.cuda.synchronize()
    comm.barrier()
    return tensor, [comm.peer(array, rank).data.ptr for rank in range(comm.size)]


def _multiprocessors() -> int:
    return int(torch.cuda.get_device_properties().multi_processor_count)
