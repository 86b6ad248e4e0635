"""What the torch backend holds, and torch's allocators."""

import pytest

import gpu_tools as gpu
from torch_ranks import in_group, needs_torch

pytestmark = [pytest.mark.gpu, needs_torch]
MIB = 1 << 20


@pytest.fixture(
    scope="module", params=["processes", "mps", "processes expandable", "mps expandable"]
)
def ranks(request):
    kind, _, expandable = request.param.partition(" ")
    env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{bool(expandable)}"}
    with gpu.placed(kind, 2, lambda _: env) as start:
        yield start()


@pytest.mark.parametrize("async_op", [False, True])
def test_a_host_that_runs_ahead_holds_no_more_memory(ranks, async_op):
    def body():
        import torch
        import torch.distributed as dist

        x = torch.full((4 * MIB,), dist.get_rank() + 1.0, device="cuda")
        total = torch.zeros((), device="cuda")

        def layer():
            out = torch.empty(8 * MIB, device="cuda")
            if work := dist.all_gather_into_tensor(out, x, async_op=async_op):
                work.wait()
            total.add_(out[0] + out[-1])

        layer(), torch.cuda._sleep(1), torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats(), torch.cuda._sleep(200_000_000)
        for _ in range(40):
            layer()
        return torch.cuda.max_memory_reserved(), total.item()

    for peak, total in in_group(2, body, ranks=ranks, timeout=20):
        assert peak < 128 * MIB and total == 41 * 3


def test_memory_comes_to_be_used_in_place_also_after_the_cache_is_emptied(ranks):
    def body():
        import torch
        import torch.distributed as dist

        comm, rank = dist.group.WORLD._comm, dist.get_rank()
        for count in (MIB // 4 + 1, 60 * MIB + 3, 70 * MIB):
            for _ in range(500):
                x = torch.arange(count, device="cuda", dtype=torch.int32) + rank
                before = comm.stats()["staged_calls"]
                dist.all_reduce(x)
                assert torch.equal(x, 2 * torch.arange(count, device="cuda", dtype=torch.int32) + 1)
                dist.all_reduce(staged := torch.tensor(comm.stats()["staged_calls"] - before))
                if not staged:
                    break
            assert not staged
            dist.send(x, 0) if rank else dist.recv(y := torch.empty_like(x), 1)
            assert rank or torch.equal(x, y)
            x = y = None
            torch.cuda.synchronize(), dist.barrier(), torch.cuda.empty_cache()

    in_group(2, body, ranks=ranks, timeout=20)


def test_compiled_code_with_collectives_runs_in_cuda_graphs(ranks):
    def body():
        import torch
        import torch.distributed as dist
        from torch._dynamo.utils import counters
        from torch.distributed import _functional_collectives as functional

        @torch.compile(mode="reduce-overhead", fullgraph=True)
        def step(x):
            return functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1

        for turn in range(6):
            x = torch.full((MIB,), float(turn + dist.get_rank()), device="cuda")
            assert step(x).eq(4 * turn + 3).all()
        assert not counters["inductor"]["cudagraph_skips"]
        captured = dist.group.WORLD._comm.stats()["captured_calls"]
        torch._dynamo.reset()
        return captured

    assert all(in_group(2, body, ranks=ranks, timeout=60, seconds=90))


def test_an_input_that_a_failure_has_torn_is_marked_through_a_dropped_view(ranks):
    def body():
        import threading

        import torch
        import torch.distributed as dist

        import clique_client as clique

        x, comm = torch.ones(160 * MIB, device="cuda"), dist.group.WORLD._comm
        dist.all_reduce(x[1:], dist.ReduceOp.MAX), x.isnan().all(), x.min(), x.max(), dist.barrier()
        if dist.get_rank():
            threading.Timer(0.02, comm.abort).start()
        with pytest.raises(clique.AbortedError) as raised:
            while True:
                dist.all_reduce(x[1:], dist.ReduceOp.MAX)
        assert bool(x[1:].isnan().all()) == ("begun to overwrite" in str(raised.value))
        assert x[0] == 1

    in_group(2, body, ranks=ranks, timeout=20)
