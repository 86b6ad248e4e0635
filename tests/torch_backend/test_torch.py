"""The torch.distributed backend on one node's CPU."""

import os
import subprocess
import sys
import textwrap
from datetime import timedelta

import pytest

import clique_client as clique
import harness
from torch_ranks import case, in_group, needs_torch, run

pytestmark = needs_torch


def imports():
    import torch
    import torch.distributed as dist

    return torch, dist


def test_every_call_gives_the_right_result():
    in_group(4, case("torch_calls", "check_all", "cpu"))


def test_parallel_training_gives_the_losses_of_gloo_and_of_one_process():
    in_group(4, case("torch_training", "check_all", "cpu"))


def test_async_call_returns_before_its_peer_arrives_and_ends_by_itself(tmp_path):
    def body():
        torch, dist = imports()
        if dist.get_rank() == 1:
            harness.eventually((tmp_path / "returned").exists)
        work = dist.all_reduce(x := torch.tensor([dist.get_rank() + 1.0]), async_op=True)
        if dist.get_rank() == 0:
            assert not work.is_completed() and not work.get_future().done()
            (tmp_path / "returned").touch()
        harness.eventually(work.is_completed)
        assert work.is_success()
        return x.item()

    assert in_group(2, body) == [3, 3]


def test_death_fails_calls_futures_and_ddp_with_the_rank_named():
    def body():
        torch, dist = imports()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        if dist.get_rank() == 1:
            harness.die()
        with pytest.raises(RuntimeError, match="rank 1 died"):
            loss.backward()
        work = dist.all_reduce(torch.ones(2), async_op=True)
        with pytest.raises(RuntimeError, match="rank 1 died"):
            work.get_future().wait()
        assert isinstance(work.exception(), clique.PeerLostError)
        return harness.caught(dist.barrier).ranks

    assert in_group(3, body, deaths=[1])[::2] == [[1], [1]]


def test_recv_from_any_source_tells_the_senders_rank_in_the_world():
    def body():
        torch, dist = imports()
        rank, group, found = dist.get_rank(), dist.new_group([1, 2, 3]), []
        if rank > 1:
            dist.send(torch.tensor([10.0 * rank]), 1, group, tag=5)
        for _ in range(2 * (rank == 1)):
            found.append((dist.recv(x := torch.zeros(1), None, group, tag=5), x.item()))
        return sorted(found)

    assert in_group(4, body)[1] == [(2, 20), (3, 30)]


def test_mismatch_names_both_calls():
    def body():
        torch, dist = imports()
        return harness.caught(dist.all_reduce, torch.ones(2 + dist.get_rank()))

    for error in in_group(2, body):
        assert isinstance(error, clique.MismatchError)
        assert all(text in str(error) for text in ("rank 0", "rank 1", "2 x float", "3 x float"))


def test_call_that_one_rank_refuses_is_not_paired_with_its_next():
    def body():
        torch, dist = imports()
        outs = [torch.ones(1), torch.ones(1)]
        if dist.get_rank() == 0:
            assert isinstance(harness.caught(dist.all_gather, outs[:1], outs[0]), ValueError)
        return harness.caught(dist.all_gather, outs, torch.ones(1))

    assert all(isinstance(error, clique.MismatchError) for error in in_group(2, body))


@pytest.mark.parametrize("kind", ["group", "call", "wait", "recv", "monitored"])
def test_every_kind_of_timeout_names_the_late_rank(kind, tmp_path):
    def body():
        torch, dist = imports()
        short, x = timedelta(seconds=0.2), torch.ones(1)
        options = dist.AllreduceOptions()
        options.timeout = short
        calls = {
            "group": lambda: (dist.group.WORLD.set_timeout(short), dist.all_reduce(x)),
            "call": lambda: dist.group.WORLD.allreduce([x], options).wait(),
            "wait": lambda: dist.all_reduce(x, async_op=True).wait(short),
            "recv": lambda: dist.irecv(x, 1).wait(short),
            "monitored": lambda: dist.group.WORLD.monitored_barrier(timedelta(0)),
        }
        if dist.get_rank() == 1:
            harness.eventually((tmp_path / "raised").exists)
        error = harness.caught(calls[kind] if dist.get_rank() == 0 else dist.barrier)
        (tmp_path / "raised").touch()
        return type(error), error.ranks

    assert in_group(2, body) == [(clique.CollectiveTimeoutError, [1])] * 2


def test_init_names_a_rank_that_never_comes(tmp_path):
    def body(rank):
        _, dist = imports()
        store, short = dist.FileStore(str(tmp_path / "store"), 3), timedelta(seconds=0.2)
        return harness.caught(dist.init_process_group, "clique", None, short, 2, rank, store)

    (error,) = run(1, body)
    assert isinstance(error, clique.CollectiveTimeoutError) and error.ranks == [1]


def test_init_again_in_a_store_with_old_keys_leaks_nothing(tmp_path):
    def body(rank):
        import threading
        import time

        torch, dist = imports()
        store, held = dist.FileStore(str(tmp_path / "store"), 2), []
        for round in range(4):
            time.sleep(0.05 * (rank == round % 2))  # each in turn finds only the old keys
            dist.init_process_group("clique", store=store, rank=rank, world_size=2)
            dist.all_reduce(x := torch.tensor([rank + round]), async_op=True)
            dist.destroy_process_group()  # it waits for the call
            assert x.item() == 1 + 2 * round
            harness.eventually(lambda: threading.active_count() == 1)
            held.append([name for name in harness.holdings() if "clique" in name])
        return held

    assert run(2, body) == [[[]] * 4] * 2


def test_torchrun_restarts_a_job_that_imports_nothing_of_ours(tmp_path):
    job = """
        import os, sys, torch, torch.distributed as dist

        assert not {"clique_client", "clique_kernels", "grpc"} & set(sys.modules)
        dist.init_process_group("clique")
        attempt, x = os.environ["TORCHELASTIC_RESTART_COUNT"], torch.tensor(dist.get_rank() + 1)
        if attempt == "0" and dist.get_rank() == 1:
            os._exit(1)
        dist.all_reduce(x, async_op=True)  # exiting waits for it
        dist.all_reduce(x, async_op=True).get_future().then(
            lambda done: os.write(1, f"attempt {attempt}: {done.value()[0]}\\n".encode())
        )
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(job))
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *flags, tmp_path / "job.py"],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert (done.returncode, done.stdout) == (0, "attempt 1: 6\n" * 2), done.stderr


def test_entry_point_cannot_fail():
    done = harness.script("""
        import sys
        sys.modules["torch"] = None
        import _clique_autoload
        _clique_autoload.register()
        print(sorted({"clique_client", "numpy", "grpc"} & set(sys.modules)))
    """)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr


def test_overlapping_timeouts_of_single_calls_leave_the_usual_one():
    def body(rank):
        import clique_client as clique
        from clique_client._torch.work import timing_out_after

        with clique.init(clique.unique_id(), rank=0, size=1, timeout=50) as comm:
            blocks, seen = [timing_out_after(comm, seconds) for seconds in (3, 7)], []
            for block in blocks:
                block.__enter__()
            for block in blocks:
                block.__exit__(None, None, None)
                seen.append(comm.timeout)
            return seen

    assert run(1, body) == [[7, 50]]
