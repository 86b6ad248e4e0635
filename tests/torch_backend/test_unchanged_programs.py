"""Programs that were written for Gloo or NCCL."""

import os
import subprocess
import sys
import textwrap

import pytest

from torch_ranks import ENV, in_group, needs_torch

pytestmark = needs_torch


def gradient(model, rank):
    import torch

    model.zero_grad()
    model(torch.full((1, 2), 2.0 + 2 * rank)).sum().backward()
    return next(model.parameters()).grad.tolist()


def test_ddp_may_be_compiled_and_have_uneven_inputs():
    def body():
        import torch
        import torch.distributed as dist

        rank = dist.get_rank()
        compiled, uneven = (
            torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
            for _ in range(2)
        )
        compiled = torch.compile(compiled, backend="eager")
        first = [gradient(compiled, rank) for _ in range(3)]
        with uneven.join(divide_by_initial_world_size=False):
            return first, [gradient(uneven, rank) for _ in range(2 + rank)]

    assert in_group(2, body, timeout=20)[1] == ([[[3, 3]]] * 3, [[[3, 3]]] * 2 + [[[4, 4]]])


def test_compiled_code_may_make_any_call():
    def body():
        import torch
        import torch.distributed as dist
        from torch.distributed import _functional_collectives as functional

        group, rank = dist.group.WORLD, dist.get_rank()

        def step(x):
            x = x * 2
            dist.broadcast(x, 1)
            work = dist.all_reduce(x := x + rank, async_op=True)
            work.wait()
            work.is_completed()
            x = dist.all_reduce(x + 1, async_op=True).get_future().wait()[0]
            dist.barrier()
            dist.send(x + 1, 1) if rank == 0 else dist.recv(x, 0)
            group.allreduce([x]).wait()
            return x + 1

        def whole(x):
            return functional.broadcast(functional.all_reduce(x, "sum", group) + rank, 1, group)

        x = torch.full((2,), rank + 1.0)
        steps = [step, torch.compile(step, backend="eager")]
        steps.append(torch.compile(whole, backend="aot_eager", fullgraph=True))
        return [each(x)[0].item() for each in steps]

    assert in_group(2, body) == [[42, 42, 4]] * 2


def test_sparse_tensors_add_up_like_dense_ones():
    def body():
        import torch
        import torch.distributed as dist

        def values(rank, round):
            seed = torch.Generator().manual_seed(10 * round + rank)
            x = torch.randint(-9, 9, (6, 5, 2), generator=seed).float()
            return x * (torch.rand(6, 5, 1, generator=seed) < 0.2 * ((rank + round) % 3))

        for round in range(6):
            dist.all_reduce(x := values(dist.get_rank(), round).to_sparse(1 + round % 3))
            assert torch.equal(x.to_dense(), sum(values(rank, round) for rank in range(3)))
        with pytest.raises(ValueError, match="differ in shape"):
            dist.all_reduce(torch.ones(2 + dist.get_rank()).to_sparse())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(5, 1, sparse=True))
        model(torch.tensor([dist.get_rank(), 3])).sum().backward()
        return (3 * model.module.weight.grad.to_dense()).flatten().round().tolist()

    assert in_group(3, body) == [[1, 1, 1, 3, 0]] * 3


def test_functional_results_meta_tensors_the_profiler_and_sequence_numbers():
    def body():
        import torch
        import torch.distributed as dist
        from torch.distributed import _functional_collectives as functional

        group = dist.group.WORLD
        piece = functional.all_reduce(torch.ones(4), "sum", group)[2:]
        before = group._get_sequence_number_for_group()
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(piece)
            dist.all_reduce(torch.empty(3, device="meta"))
            dist.all_gather(pieces := [torch.empty(2), torch.empty(2)], piece)
        events = [(e.name, e.input_shapes) for e in profile.events() if "clique:" in e.name]
        return torch.cat(pieces).tolist(), events, group._get_sequence_number_for_group() - before

    events = [("clique:all_reduce", [[2]]), ("clique:all_gather", [[2]])]
    assert in_group(2, body) == [([4] * 4, events, 3)] * 2


def test_a_split_group_has_the_ranks_that_ask_for_it():
    def body():
        import torch
        import torch.distributed as dist

        rank, sums = dist.get_rank(), []
        for parts in ([[0, 2], [1]], [[1, 2]]):
            ranks = next((part for part in parts if rank in part), parts[0])
            if (group := dist.group.WORLD.split_group(ranks)) is not None:
                group.allreduce([x := torch.tensor([10**rank])]).wait()
                sums.append((group.rank(), x.item()))
                group.shutdown()
        return sums

    assert in_group(3, body) == [[(0, 101)], [(0, 10), (0, 110)], [(1, 101), (1, 110)]]


JOB = """
    import datetime, torch, torch.distributed as dist

    dist.init_process_group()
    groups = {name: dist.new_group(backend=name) for name in BACKENDS}
    for name, group in {None: dist.group.WORLD, **groups}.items():
        dist.all_reduce(x := torch.tensor([dist.get_rank() + 1]), group=group)
        assert x.item() == 3 and name in (None, dist.get_backend(group))
        if dist.get_rank() == 0:
            backend = group._get_backend(torch.device("cpu"))
            print(name, type(backend).__module__.startswith("clique"))
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    dist.monitored_barrier(groups["gloo"], datetime.timedelta(seconds=30))
    dist.destroy_process_group()
"""


def run_job(backends, *flags, setting=""):
    command = [sys.executable, "-m", "clique_client", "run", "-n", "2", *flags, "--"]
    source = textwrap.dedent(JOB).replace("BACKENDS", repr(backends))
    env = {**os.environ, **ENV, "CLIQUE_REPLACE": setting, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [*command, sys.executable, "-c", source],
        env=env,
        capture_output=True,
        text=True,
        timeout=100,
    )


def test_replaced_groups_are_cliques_under_the_names_that_were_asked_for():
    done = run_job(["gloo", "nccl", "cpu:gloo,cuda:nccl"], "--share-gpus")
    assert done.stdout == "None True\ngloo True\nnccl True\ncpu:gloo,cuda:nccl True\n", done.stderr
    assert done.stderr.count("Clique replaces gloo,nccl") == 1 and done.returncode == 0


def test_a_backend_that_is_not_named_is_not_replaced():
    done = run_job(["gloo", "nccl", "cuda:nccl,cpu:gloo"], "--replace", setting="nccl")
    lines = ["None True", "gloo False", "nccl True", "cuda:nccl,cpu:gloo False"]
    assert (done.returncode, done.stdout.splitlines()) == (0, lines), done.stderr


def test_an_unknown_backend_is_an_error():
    done = run_job([], setting="nccl,mpi")
    assert done.returncode == 1 and "CLIQUE_REPLACE must be nccl, gloo or nccl,gloo" in done.stderr
