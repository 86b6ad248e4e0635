"""torch's two ways to get GPU memory."""

import gc
from collections.abc import Iterator

import torch

import clique_client as clique


def each_allocator(comm: clique.Communicator, device: str = "cuda") -> Iterator[str]:
    """Gives each one's name while it is in force. What was made under one must be dropped."""
    if device == "cpu":
        yield "the host's memory"
        return
    for is_expandable, name in enumerate(["the default allocator", "expandable segments"]):
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{bool(is_expandable)}")
        release(comm)
        yield name


def release(comm: clique.Communicator) -> None:
    gc.collect()
    torch.cuda.synchronize()
    comm.barrier()
    torch.cuda.empty_cache()
