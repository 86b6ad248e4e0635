"""The torch.distributed backend, with 4 ranks on one GPU."""

import functools

import pytest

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


def test_cpu_and_cuda_calls_are_separate_sequences(ranks):
    def body():
        import threading

        import torch
        import torch.distributed as dist

        def sums(device):
            for round in range(30):
                dist.all_reduce(x := torch.full((3,), dist.get_rank() + round, device=device))
                found.append(x.tolist() == [6 + 4 * round] * 3)

        found, (first, second) = [], ["cpu", "cuda"][:: 1 if dist.get_rank() % 2 else -1]
        (thread := threading.Thread(target=sums, args=[first])).start()
        thread.join(0.1)
        sums(second)
        thread.join()
        return found

    assert in_group(4, body, ranks=ranks, timeout=20) == [[True] * 60] * 4


def test_mixed_groups_options_and_failing_callbacks(ranks):
    def body():
        import torch
        import torch.distributed as dist

        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=False)
        mixed = dist.new_group(backend="cpu:gloo,cuda:clique", pg_options=options)
        for group, priority in [(dist.group.WORLD, -1), (mixed, 0)]:
            future = dist.all_reduce(torch.ones(1).cuda(), group=group, async_op=True).get_future()
            dist.all_reduce(x := torch.ones(1), group=group)
            assert future.wait()[0].item() == x.item() == 4
            assert group._member.on_gpu.side.stream.priority == priority
        with pytest.raises(RuntimeError, match="division"):
            future.then(lambda _: 1 / 0).wait()
        future.add_done_callback(lambda done: x.add_(done.value()[0].cpu()))
        alone, _ = dist.new_subgroups(1, backend="cpu:clique,cuda:nccl")
        dist.all_reduce(y := torch.ones(1).cuda(), group=alone)
        assert type(alone._get_backend(y.device)) is dist.ProcessGroupNCCL
        return x.item(), y.item(), mixed._comm.stats()["gpu_calls"]

    assert in_group(4, body, ranks=ranks, timeout=20) == [(8, 1, 1)] * 4


def test_the_profiler_puts_no_later_kernel_under_a_call(ranks):
    def body():
        import torch
        import torch.distributed as dist

        dist.all_reduce(x := torch.ones(4, device="cuda"))
        x.neg_(), dist.barrier()
        with torch.profiler.profile() as profile:
            dist.all_reduce(x)
            torch.cuda.synchronize()
            x.neg_()
            torch.cuda.synchronize()
        on_gpu = [event for event in profile.events() if event.device_type.name == "CUDA"]
        (later,) = (event.time_range.start for event in on_gpu if "neg" in event.name)
        return [event.time_range.end <= later for event in on_gpu if "clique:" in event.name]

    found = in_group(4, body, ranks=ranks, timeout=20)
    assert found[0] == [True] and all(map(all, found))


def test_torchs_events_are_changed_only_when_asked_and_still_order_streams(ranks):
    def body(is_asked):
        import torch
        import torch.distributed as dist

        side, x = torch.cuda.Stream(), torch.ones(1 << 20, device="cuda")
        for round in range(1, 4):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(5_000_000 * dist.get_rank())
                dist.all_reduce(x)
                (event := torch.cuda.Event()).record()
            event.wait()
            assert x.eq(4**round).all()
        torch.cuda._sleep(5_000_000 * dist.get_rank())
        futures = [dist.all_reduce(y, async_op=True).get_future() for y in (x + 1, x + 2)]
        assert [y[-1].item() for (y,) in torch.futures.wait_all(futures)] == [260, 264]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            side.wait_stream(torch.cuda.current_stream())
            x.neg_()
            torch.cuda.current_stream().wait_stream(side)
        graph.replay()
        return x[0].item(), hasattr(event, "_marker") == (is_asked and kind == "processes")

    kind = ranks.kind
    for setting in ("", "nccl"):
        options = {"ranks": ranks, "env": lambda _, setting=setting: {"CLIQUE_REPLACE": setting}}
        assert in_group(4, functools.partial(body, bool(setting)), **options) == [(-64, True)] * 4
