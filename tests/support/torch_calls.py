"""Checks of torch.distributed's calls, which every rank of the default group makes."""

import contextlib
import warnings
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

import clique_client as clique
import harness
from torch_ranks import every


class Ranks:
    """Data that depends on the rank, and whose sums are exact in any order."""

    def __init__(self, device, async_op):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.all = range(self.size)
        self.device, self.async_op = device, async_op

    def of(self, rank, *shape, dtype=torch.float32):
        random = torch.Generator().manual_seed(rank * 1000 + sum(shape))
        return torch.randint(1, 60, shape, generator=random).to(self.device, dtype)

    def mine(self, *shape, **options):
        return self.of(self.rank, *shape, **options)

    def stacked(self, *shape, **options):
        return torch.stack([self.of(rank, *shape, **options) for rank in self.all])

    def blank(self, *shape):
        return torch.full(shape, torch.nan, device=self.device)

    def call(self, function, *arguments, **options):
        handle = function(*arguments, **options, async_op=self.async_op)
        if self.async_op:
            handle.wait()


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def reductions(r):
    for op, fold in [
        (ReduceOp.SUM, torch.sum),
        (ReduceOp.AVG, torch.mean),
        (ReduceOp.PRODUCT, torch.prod),
        (ReduceOp.MIN, torch.amin),
        (ReduceOp.MAX, torch.amax),
    ]:
        r.call(dist.all_reduce, x := r.mine(5, 7), op)
        same(x, fold(r.stacked(5, 7), 0))
    for op, name in [(ReduceOp.BAND, "and"), (ReduceOp.BOR, "or"), (ReduceOp.BXOR, "xor")]:
        want, *others = r.stacked(9, dtype=torch.int32)
        for other in others:
            want = getattr(torch, f"bitwise_{name}")(want, other)
        r.call(dist.all_reduce, x := r.mine(9, dtype=torch.int32), op)
        same(x, want)
    for dtype in (torch.bfloat16, torch.int64, torch.complex64):
        r.call(dist.all_reduce, x := r.mine(300_001, dtype=dtype))
        same(x, r.stacked(300_001).sum(0).to(dtype))
    r.call(dist.reduce, x := r.mine(6), r.size - 1, ReduceOp.MAX)
    same(x, r.stacked(6).amax(0) if r.rank == r.size - 1 else r.mine(6))


def premultiplied_sums(r):
    op = dist._make_nccl_premul_sum(0.5)
    r.call(dist.all_reduce, x := r.mine(4), op)
    same(x, r.stacked(4).sum(0) / 2)
    r.call(dist.reduce_scatter_tensor, out := r.blank(3), x := r.mine(r.size, 3), op)
    same((out, x), (r.stacked(r.size, 3).sum(0)[r.rank] / 2, r.mine(r.size, 3)))


def awkward_tensors(r):
    r.call(dist.all_reduce, (x := r.mine(4, 6))[:, ::2])
    want = r.mine(4, 6)
    want[:, ::2] = r.stacked(4, 6).sum(0)[:, ::2]
    same(x, want)
    r.call(dist.all_reduce, x := r.mine())
    same(x, r.stacked().sum(0))
    r.call(dist.all_reduce, r.mine(0, 3))
    r.call(dist.all_gather_into_tensor, (out := r.blank(3, 2 * r.size)).T, r.mine(3, 2).T)
    same(out, torch.cat(list(r.stacked(3, 2)), 1))
    leaves = [r.blank(2).requires_grad_() for _ in r.all]
    r.call(dist.all_gather, leaves, r.mine(2).requires_grad_())
    same(torch.stack(leaves).detach(), r.stacked(2))
    with torch.inference_mode():
        r.call(dist.all_gather, outs := [r.blank(2) for _ in r.all], r.mine(2))
    same(torch.stack(outs), r.stacked(2))


def gathers(r):
    r.call(dist.broadcast, x := r.mine(3, 3), 1)
    same(x, r.of(1, 3, 3))
    r.call(dist.all_gather, outs := [r.blank(p, 2) for p in r.all], r.mine(r.rank, 2))
    same(outs, [r.of(p, p, 2) for p in r.all])
    for shape in [(r.size, 2, 3), (r.size * 2, 3)]:
        r.call(dist.all_gather_into_tensor, out := r.blank(*shape), r.mine(2, 3))
        same(out, r.stacked(2, 3).view(shape))
    (out := r.blank(r.size, 5))[r.rank] = r.mine(5)
    r.call(dist.all_gather_into_tensor, out, out[r.rank])
    same(out, r.stacked(5))
    outs = [r.blank(2, 2) for _ in r.all] if r.rank == 1 else None
    r.call(dist.gather, r.mine(2, 2), outs, 1)
    same(outs, list(r.stacked(2, 2)) if r.rank == 1 else None)


def scatters(r):
    r.call(dist.scatter, out := r.blank(2, 2), list(r.stacked(2, 2)) if r.rank == 1 else None, 1)
    same(out, r.mine(2, 2))
    r.call(dist.reduce_scatter, out := r.blank(r.rank + 1), [r.mine(p + 1) for p in r.all])
    same(out, r.stacked(r.rank + 1).sum(0))
    r.call(dist.reduce_scatter_tensor, out := r.blank(2, 3), r.mine(r.size, 2, 3), ReduceOp.MIN)
    same(out, r.stacked(r.size, 2, 3).amin(0)[r.rank])


def exchanges(r):
    r.call(dist.all_to_all_single, out := r.blank(r.size, 3), r.mine(r.size, 3))
    same(out, r.stacked(r.size, 3)[:, r.rank])
    rows = [[(sender + 2 * taker) % 3 for taker in r.all] for sender in r.all]
    given = [r.of(r.rank * r.size + p, rows[r.rank][p], 2) for p in r.all]
    taken = [r.of(p * r.size + r.rank, rows[p][r.rank], 2) for p in r.all]
    r.call(dist.all_to_all, outs := [r.blank(*x.shape) for x in taken], given)
    same(outs, taken)
    out = r.blank(sum(map(len, taken)), 2)
    r.call(dist.all_to_all_single, out, torch.cat(given), list(map(len, taken)), rows[r.rank])
    same(out, torch.cat(taken))
    r.call(dist.barrier)


def lists_that_share_memory(r):
    """Seeded: outputs and inputs lie anywhere in one tensor, and the results are as if apart."""
    for round in range(12):
        order = torch.Generator().manual_seed(round * r.size + r.rank)
        memory = [r.of(rank + round, 4 * r.size) for rank in r.all]
        starts = [[(round * (p + 1) + rank) % (3 * r.size) for p in r.all] for rank in r.all]
        places = torch.randperm(r.size, generator=order).tolist() if round % 2 else r.all
        if round == 0:
            starts = [[3 * p for p in r.all]] * r.size
        own = memory[r.rank].clone()
        outs = [own[3 * place :][:3] for place in places]
        given = [own[start:][:3] for start in starts[r.rank]]
        if round % 3 == 2:
            r.call(dist.all_gather, outs, given[0])
        else:
            r.call(dist.all_to_all, outs, given)
        piece = 0 if round % 3 == 2 else r.rank
        same(outs, [memory[p][starts[p][piece] :][:3] for p in r.all])


def short_forms(r):
    group = dist.group.WORLD
    group.allreduce(x := r.mine(3), ReduceOp.MAX).wait()
    same(x, r.stacked(3).amax(0))
    group.reduce(x := r.mine(3), 0, op=ReduceOp.MIN).wait()
    group.broadcast(x, root=0, timeout=timedelta(seconds=30)).wait()
    same(x, r.stacked(3).amin(0))
    group.allgather(outs := [r.blank(2) for _ in r.all], r.mine(2)).wait()
    same(outs, list(r.stacked(2)))
    options, works = dist.BroadcastOptions(), []
    for options.rootRank, out in enumerate(outs := [r.mine(2) for _ in r.all]):
        works.append(group.broadcast([out], options))
    group.barrier(timedelta(seconds=30)).wait()
    same([work.result()[0] for work in works], list(r.stacked(2)))
    with pytest.raises(TypeError, match="BroadcastOptions, or root, timeout"):
        group.broadcast(x, rank=0)


def works_that_only_cpp_keeps(r):
    c10d, xs = torch._C._distributed_c10d, [r.mine(n) for n in range(1, 40)]
    for x in xs:
        c10d._register_work(x, dist.all_reduce(x, async_op=True))
    boxed = dist.broadcast(y := r.mine(2), 1, async_op=True).boxed()
    same([functional.wait_tensor(x) for x in xs], [r.stacked(len(x)).sum(0) for x in xs])
    same(dist.Work.unbox(boxed).result(), [r.of(1, 2)])
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(y, async_op=True)
        dist.all_reduce(r.mine(2), async_op=True).wait()
        assert c10d._get_work_registry_size() == 1
        same(functional.wait_tensor(y), r.size * r.of(1, 2))
    gone = weakref.ref(xs[0])
    del xs, x
    for _ in range(60):
        functional.all_reduce(y, "max", dist.group.WORLD).wait()
    assert gone() is None


def built_in_hooks(r):
    for hook in (dist.BuiltinCommHookType.FP16_COMPRESS, dist.BuiltinCommHookType.ALLREDUCE):
        linear = torch.nn.Linear(2, 1, bias=False, device=r.device)
        model = torch.nn.parallel.DistributedDataParallel(linear)
        model._register_builtin_comm_hook(hook)
        with model.join():
            for _ in range(1 + (r.rank > 0)):
                model.zero_grad()
                model(r.size * r.mine(2)).backward()
        if r.rank:
            same(linear.weight.grad[0], r.stacked(2)[1:].sum(0))


def half_buckets_are_pending_for_any_stream(r):
    """As in DDP's mixed precision, a hook waits on another stream for a future that C++ has got."""

    def hook(_, bucket):
        if r.rank == 0:
            future = model.reducer._run_allreduce_hook(bucket)
            dist.barrier(others)  # which the others wait for, so the call cannot have ended
        else:
            dist.barrier(others)
            future = model.reducer._run_allreduce_hook(bucket)
        with torch.cuda.stream(torch.cuda.Stream()) if x.is_cuda else contextlib.nullcontext():
            future.wait()
            seen.append(bucket.buffer().cpu().clone())
        return future.then(lambda done: done.value()[0])

    x, seen, others = r.mine(2).half(), [], dist.new_group(backend="gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, False).to(x))
    model.register_comm_hook(None, hook)
    model(x).backward()
    same(seen, [r.stacked(2).sum(0).half().cpu()])
    dist.destroy_process_group(others)


def coalesced(r):
    r.call(dist.all_reduce_coalesced, xs := [r.mine(3, 2).T, r.mine(), r.mine(5)])
    same(xs, [r.stacked(3, 2).sum(0).T, r.stacked().sum(0), r.stacked(5).sum(0)])
    outs = [[r.blank(2), r.blank(3)] for _ in r.all]
    r.call(dist.all_gather_coalesced, outs, [r.mine(2), r.mine(3)])
    same(outs, [[r.of(p, 2), r.of(p, 3)] for p in r.all])
    for device in (None, torch.device(r.device)):
        gathered, sums = [r.blank(r.size, n) for n in (2, 3)], [r.blank(n) for n in (2, 3)]
        with dist._coalescing_manager(device=device, async_ops=r.async_op) as first:
            for out in gathered:
                dist.all_gather_into_tensor(out, r.mine(out.shape[1]))
        with dist._coalescing_manager(device=device, async_ops=r.async_op) as second:
            for out in sums:
                dist.reduce_scatter_tensor(out, r.mine(r.size, len(out)))
        first.wait()
        second.wait()
        same(gathered, [r.stacked(n) for n in (2, 3)])
        same(sums, [r.stacked(r.size, n).sum(0)[r.rank] for n in (2, 3)])


def functional_collectives(r):
    group, everything = dist.group.WORLD, r.stacked(r.size, 3)
    same(functional.all_reduce(r.mine(r.size, 3), "avg", group) + 0, everything.mean(0))
    same(functional.broadcast(r.mine(r.size, 3), 1, group) + 0, everything[1])
    same(
        functional.all_to_all_single(r.mine(r.size, 3), None, None, group) + 0,
        everything[:, r.rank],
    )
    ops = torch.ops._c10d_functional
    gathered = ops.all_gather_into_tensor(r.mine(r.size, 3), r.size, group.group_name)
    same(ops.wait_tensor(gathered), everything.flatten(0, 1))
    scattered = ops.reduce_scatter_tensor(r.mine(r.size, 3), "sum", r.size, group.group_name)
    same(ops.wait_tensor(scattered)[0], everything.sum(0)[r.rank])
    # How DTensor goes from one sharded axis to another on the GPU.
    moved = torch.ops._dtensor.shard_dim_alltoall(r.mine(2, r.size), 0, 1, group.group_name)
    same(moved, r.stacked(2, r.size).flatten(0, 1)[:, r.rank : r.rank + 1])


def messages(r):
    after, before = (r.rank + 1) % r.size, (r.rank - 1) % r.size
    long, short = r.blank(200_000), r.blank(2)
    batch = [
        dist.P2POp(dist.isend, r.mine(200_000), after, tag=1),
        dist.P2POp(dist.isend, r.mine(2), after, tag=2),
        dist.P2POp(dist.irecv, short, before, tag=2),
        dist.P2POp(dist.irecv, long, before, tag=1),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same((long, short), (r.of(before, 200_000), r.of(before, 2)))

    work = dist.irecv(x := r.blank(3), before)
    assert not work.is_completed()
    dist.barrier()
    dist.send(r.mine(3), after)
    harness.eventually(work.is_completed)
    same(work.get_future().wait(), [r.of(before, 3)])
    if r.rank == 0:
        dist.send(x, r.size - 1)
    elif r.rank == r.size - 1:
        assert dist.recv(x, 0) == 0
        same(x, r.mine(3))


def objects(r):
    dist.all_gather_object(names := [None] * r.size, {"rank": "r" * r.rank})
    assert names == [{"rank": "r" * p} for p in r.all]
    dist.broadcast_object_list(things := [r.rank, str(r.rank)], 1, device=torch.device(r.device))
    assert things == [1, "1"]
    dist.gather_object(r.rank, ranks := [None] * r.size if r.rank == 0 else None)
    assert ranks == (list(r.all) if r.rank == 0 else None)
    dist.scatter_object_list(own := [None], [[p] * p for p in r.all] if r.rank == 0 else None)
    assert own == [[r.rank] * r.rank]
    if r.rank == 0:
        dist.send_object_list(["letter"], r.size - 1)
    elif r.rank == r.size - 1:
        dist.recv_object_list(own, 0)
        assert own == ["letter"]


def futures(r):
    """Callbacks run with nobody waiting, and may themselves make a call and wait for it."""

    def again(future):
        (total,) = future.value()
        return dist.all_reduce(total * 2, async_op=True).get_future().wait()[0]

    chained = [
        dist.all_reduce(r.mine(n), async_op=True).get_future().then(again) for n in range(1, 9)
    ]
    dist.broadcast(x := r.mine(2), 0)
    same(x, r.of(0, 2))
    for n, future in enumerate(chained, 1):
        harness.eventually(future.done)
        same(future.wait(), r.stacked(n).sum(0) * 2 * r.size)


def new_groups(r):
    pairs = [[0, r.size - 1], [0, 1], [1]]
    for ranks, group in [(ranks, dist.new_group(ranks)) for ranks in pairs]:
        if r.rank in ranks:
            assert dist.get_backend(group) == group.name() == "clique"
            dist.all_reduce(x := r.mine(4), group=group)
            same(x, r.stacked(4)[ranks].sum(0))
            dist.destroy_process_group(group)


def refusals(r):
    """When every rank has refused a call, all go on."""
    x, whole = r.mine(3), r.mine(3).long()
    for error, text, function, *arguments in [
        (TypeError, "does not take op 'avg'", dist.all_reduce, whole, ReduceOp.AVG),
        (TypeError, "sparse", dist.reduce, x.cpu().to_sparse(), 0),
        (ValueError, "times the input's 3", dist.all_gather_into_tensor, r.blank(5), x),
        (ValueError, "times the output's 3", dist.reduce_scatter_tensor, x, r.blank(5)),
        (ValueError, "a tensor for each", dist.all_gather, [x], x),
        (ValueError, "add up to", dist.all_to_all_single, x, x, [2] * r.size, [2] * r.size),
    ]:
        with pytest.raises(error, match=text):
            r.call(function, *arguments)
    with pytest.raises(clique.UnsupportedError, match="pg_options"):
        dist.new_group(pg_options=object())
    r.call(dist.all_reduce, x)
    same(x, r.stacked(3).sum(0))


def check_all(device):
    if device == "cuda":
        torch.cuda.set_device(0)
    warnings.simplefilter("ignore", FutureWarning)  # the names that every release has are old
    collectives = [reductions, premultiplied_sums, awkward_tensors, gathers, scatters, exchanges]
    for async_op in (False, True):
        every([*collectives, lists_that_share_memory, coalesced, refusals], Ranks(device, async_op))
    others = [functional_collectives, messages, objects, futures, new_groups, short_forms]
    others += [works_that_only_cpp_keeps, built_in_hooks, half_buckets_are_pending_for_any_stream]
    every(others, Ranks(device, False))
