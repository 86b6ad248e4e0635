"""The torch.distributed backend, with 4 ranks on one GPU."""

import clique_client as clique
import harness
from gpu_tools import on
from torch_ranks import case, in_group, needs_torch

pytestmark = [*on(("processes", 4), ("mps", 4)), needs_torch]
_CYCLES_A_SECOND = 2_000_000_000


def test_every_call_gives_the_right_result(ranks):
    in_group(4, case("torch_calls", "check_all", "cuda"), ranks=ranks, timeout=20, seconds=90)


def test_parallel_training_gives_the_losses_of_gloo_and_of_one_process(ranks):
    in_group(4, case("torch_training", "check_all", "cuda"), ranks=ranks, timeout=30, seconds=90)


def test_async_call_overlaps_compute_and_its_memory_is_not_reused(ranks):
    def body():
        import torch
        import torch.distributed as dist

        rank, count = dist.get_rank(), 1 << 20

        def overlap(cycles):
            outs = [torch.empty(count, device="cuda") for _ in range(4)]
            if rank == 1:
                torch.cuda._sleep(cycles)
            x = torch.full((count,), rank + 1.0, device="cuda")
            work = dist.all_gather(outs, x, async_op=True)
            del x, outs[0]  # the allocator would hand these to the next tensors
            others = [torch.full((count,), -1.0, device="cuda") for _ in range(4)]
            torch.cuda.current_stream().synchronize()
            pending = not work.is_completed()
            future = work.get_future().then(lambda done: done.value()[1] + done.value()[3])
            del work
            with torch.cuda.stream(torch.cuda.Stream()):
                assert future.wait().eq(6).all()
            assert all(other.eq(-1).all() for other in others)
            return pending

        overlap(1)  # loading a kernel or allocating may wait for the GPU
        dist.barrier()
        return overlap(_CYCLES_A_SECOND // 2)

    pending = in_group(4, body, ranks=ranks, timeout=20)
    assert [pending[rank] for rank in (0, 2, 3)] == [True] * 3


def test_mismatch_names_both_calls(ranks):
    def body():
        import torch
        import torch.distributed as dist

        x = torch.ones(2 + (dist.get_rank() == 3), device="cuda")
        return harness.caught(lambda: (dist.all_reduce(x, async_op=True).wait(), dist.barrier()))

    for error in in_group(4, body, ranks=ranks, timeout=20):
        assert isinstance(error, clique.MismatchError) and "rank 3" in str(error)
