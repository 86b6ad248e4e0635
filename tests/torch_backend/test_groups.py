"""Making, tuning, shrinking and reconfiguring process groups."""

import json
import pickle
import threading
from datetime import timedelta
from unittest import mock

import pytest

import clique_client as clique
import harness
from torch_ranks import case, in_group, needs_torch, needs_torch_2_14, run

pytestmark = needs_torch


def total(group=None):
    import torch
    import torch.distributed as dist

    work = dist.all_reduce(x := torch.tensor([10 ** dist.get_rank()]), group=group, async_op=True)
    harness.eventually(work.is_completed)
    work.wait()
    return x.item()


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:clique", "cuda:clique,cpu:gloo"])
def test_mixed_group_gives_cpu_tensors_to_gloo(backend):
    def body():
        import torch
        import torch.distributed as dist

        group, x, rank = dist.new_group(backend=backend), torch.ones(2), dist.get_rank()
        calls = group._comm.stats()["calls"]
        with torch.profiler.profile() as profile:
            dist.all_reduce(x, group=group)
            dist.send(x, 1, group) if rank == 0 else dist.recv(x, None, group)
            dist.barrier(group)
        dist.monitored_barrier(group) if torch.__version__ >= "2.14" else None
        model = torch.nn.Linear(1, 1, bias=False)
        parallel = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        parallel(torch.tensor([2.0 * rank])).backward()
        part = group.split_group([rank], group_name=f"part {rank}")
        assert type(part._get_backend(torch.device("cpu"))) is dist.ProcessGroupGloo
        assert group._get_backend(torch.device("cuda")).name() == "clique"
        assert group._comm.stats()["calls"] == calls
        names = {event.name for event in profile.events()}
        return x.tolist(), model.weight.grad.item(), names >= {"gloo:all_reduce", "gloo:barrier"}

    assert in_group(2, body) == [([2, 2], 1, True)] * 2


def test_a_thread_may_make_cpu_calls_while_another_makes_the_gpus():
    """Barriers are among a GPU's calls, and only they can be made without one."""

    def body():
        import torch
        import torch.distributed as dist

        with mock.patch("torch.cuda.device_count", return_value=dist.get_rank()):
            group = dist.new_group()
        x = torch.ones(1)
        calls = [lambda: dist.barrier(group), lambda: dist.all_reduce(x, group=group)]
        first, second = calls[:: 1 if dist.get_rank() else -1]
        (thread := threading.Thread(target=first)).start()
        thread.join(0.1)
        second()
        thread.join()
        return x.item()

    assert in_group(2, body, timeout=10) == [2, 2]


@pytest.mark.parametrize("way", ["options", "_set_pg_timeout", "monitored_barrier"])
def test_timeout_applies_however_it_is_given(way, tmp_path):
    def body():
        import torch
        import torch.distributed as dist

        group, short, call = dist.group.WORLD, timedelta(seconds=0.3), dist.barrier
        if way == "options":
            options = torch._C._distributed_c10d.Backend.Options("nccl", timedelta(seconds=41))
            assert dist.new_group(pg_options=options)._comm.timeout == 41
            group = dist.new_group(pg_options=options, timeout=timedelta(seconds=42))
            assert group._comm.timeout == 42
            group.set_timeout(short)
        elif way == "_set_pg_timeout":
            dist.distributed_c10d._set_pg_timeout(short)
        elif dist.get_rank() == 0:
            call = lambda group: dist.monitored_barrier(group, short)  # noqa: E731
        if dist.get_rank() == 1:
            harness.eventually((tmp_path / "raised").exists)
        error = harness.caught(call, group)
        (tmp_path / "raised").touch()
        return type(error), error.ranks

    assert in_group(2, body) == [(clique.CollectiveTimeoutError, [1])] * 2


def test_the_backends_name_is_a_string_like_any_other():
    def body():
        import torch
        import torch.distributed as dist

        name = dist.get_backend()
        assert name != "gloo" and not (name != "clique") and {name} == {"clique"}  # noqa: SIM202
        assert json.dumps(name) == '"clique"' and pickle.dumps(name).count(b"_clique") == 0
        pick = lambda x: x + (dist.get_backend() != "gloo")  # noqa: E731
        return torch.compile(pick, backend="eager")(torch.ones(())).item()

    assert in_group(1, body) == [2]


@needs_torch_2_14
def test_torchs_operators_reach_a_real_backend():
    def body():
        import torch
        import torch.distributed as dist

        group, x = dist.group.WORLD, torch.tensor([dist.get_rank() + 1.0])
        assert isinstance(group.get_backend(x.device), torch._C._distributed_c10d.Backend)
        dist.Work.unbox(torch.ops.c10d.broadcast_([x], group.boxed(), 1, 0)[1]).wait()
        dist.gather_single(x + dist.get_rank(), out := torch.zeros(2), dst=0)
        return x.item(), out.tolist()

    assert in_group(2, body) == [(2, [2, 3]), (2, [0, 0])]


@pytest.mark.parametrize("dies", [False, True])
def test_shrink_group_leaves_a_rank_out_and_training_goes_on(dies, tmp_path):
    def body():
        import torch
        import torch.distributed as dist

        c10d, rank = dist.distributed_c10d, dist.get_rank()
        step = c10d._create_shrunk_process_group
        if rank == 1:
            return harness.die() if dies else harness.eventually((tmp_path / "done").exists, 60)
        if dies:
            assert harness.caught(dist.barrier).ranks == [1]
        else:
            dist.all_reduce(torch.ones(1), async_op=True)  # which only the abort ends
        dist.shrink_group([1], shrink_flags=0 if dies else c10d.SHRINK_ABORT)
        assert c10d._create_shrunk_process_group is step
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([float(rank)])).backward()
        found = dist.get_rank(), total(), total(dist.new_group()), model.module.weight.grad.item()
        (tmp_path / "done").touch()
        return found

    assert in_group(3, body, deaths=[1] * dies)[::2] == [(0, 11, 11, 1), (1, 11, 11, 1)]


@needs_torch_2_14
def test_reconfigure_drops_a_lost_rank_and_takes_a_new_one(tmp_path):
    def body(process):
        import torch.distributed as dist

        c10d, store = dist.distributed_c10d, dist.FileStore(str(tmp_path / "store"))
        options = {"rank": min(process, 2), "world_size": 3, "enable_reconfigure": True}
        dist.init_process_group("clique", store=store, **options)
        assert c10d._supports_reconfigure() and "_reconfigure" in str(harness.caught(dist.barrier))
        store.set(f"handle {process}", c10d._get_reconfigure_handle())
        handles = [store.get(f"handle {each}").decode() for each in range(4)]
        with pytest.raises(ValueError, match="handles"):
            c10d._reconfigure(0, handles[process + 1 :])
        if process < 3:
            c10d._reconfigure(1, set(handles[:3])).wait()
            assert (dist.get_rank(), total()) == (process, 111)
            if process == 2:
                harness.die()
            assert harness.caught(dist.barrier).ranks == [2]
        c10d._reconfigure(2, [handles[3], *handles[:2]]).wait()
        found = dist.get_rank(), dist.get_world_size(), total()
        dist.destroy_process_group()
        return found

    first, second, _, new = run(4, body, deaths=[2])
    assert [new, first, second] == [(rank, 3, 111) for rank in range(3)]


@pytest.mark.parametrize(
    ("variables", "outcome", "text"),
    [
        ({}, "ok", "two ranks' sum was exact"),
        ({"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, "warning", "has not loaded the backend"),
        ({"CLIQUE_REPLACE": "mpi"}, "failed", "CLIQUE_REPLACE must be"),
    ],
)
def test_doctor_checks_the_backend(variables, outcome, text, monkeypatch):
    from clique_client._cli.doctor.command import torch_findings

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (found,) = torch_findings()
    assert found.outcome == outcome and text in found.detail


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_a_destroyed_group_leaves_the_cycle_collector_nothing_of_value(cluster, layout):
    cluster.in_group(layout, case("torch_lifetimes", "check_nothing_stays"))
