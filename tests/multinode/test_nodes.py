"""Cliques whose ranks have different daemons: forming them, and their calls."""

import os
import signal
import socket
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import calls
import clique_client as clique
import harness
import nodes
import norm_checks
import reference
import torch_ranks
from calls import blamed
from clique_client._bootstrap.launcher import StoreAddress, find_place, free_port
from clique_client._multinode.topology import Topology
from harness import caught, eventually
from mix import OnHost
from nodes import check_sound

pytestmark = torch_ranks.needs_torch


@given(st.text("abcd", min_size=1, max_size=12), st.integers(0, 100_000))
def test_pieces_cover_an_array_and_every_node_handles_them_in_order(labels, count):
    topology = Topology(labels)
    pieces = [piece for piece in topology.spread(count) if piece.length]
    assert [0, *(p.stop for p in pieces)] == [*(p.start for p in pieces), count]
    for node, ranks in enumerate(topology.nodes):
        assert [piece for own in topology.by_local_rank(pieces, node) for piece in own] == pieces
        assert all(topology.agent(rank, node) == rank for rank in ranks)


@pytest.mark.parametrize("layout", ["aabb", "abaab", "abc"])
def test_mix_of_calls_and_teams_has_the_bits_of_the_documented_order(cluster, layout):
    def body(comm):
        nodes.MixAcrossNodes(comm, layout, OnHost(), layout).run(250)
        nodes.check_special_values(comm, layout, OnHost())
        return nodes.check_codec(comm, layout, OnHost())

    assert len(set(cluster.run(layout, body))) == 1


def test_bits_do_not_depend_on_the_size_and_only_pieces_cross(cluster):
    def body(comm):
        count = 4_300_000  # more than one round
        x, before = reference.data(comm.rank, count), comm.stats()
        whole = comm.all_reduce(x.copy())
        sent = comm.stats()["network_bytes"] - before["network_bytes"]
        assert 0.499 < sent / x.nbytes < 0.501
        reference.assert_same_bits(comm.all_reduce(x[-77:].copy()), whole[-77:])
        reference.assert_same_bits(comm.all_gather(comm.reduce_scatter(x[:1000])), whole[:1000])
        assert "2 nodes (2, 2 ranks); between nodes: Gloo" in comm.explain(x)
        return comm.stats()["calls"] - before["calls"], comm.stats()["nodes"]

    assert cluster.run("aabb", body) == [(4, 2)] * 4


def test_norm_follows_the_sum(cluster):
    cluster.run("aab", lambda comm: norm_checks.check_mix(comm, norm_checks.OnHost, 30))


def test_symmetric_memory_reaches_only_the_own_node(cluster):
    def body(comm):
        x, y = comm.empty(4, "int32"), comm.empty(4, "int32")
        x[:] = comm.rank
        comm.barrier()
        for rank, node in enumerate("abab"):
            if node == "abab"[comm.rank]:
                assert (comm.peer(x, rank) == rank).all()
            else:
                with pytest.raises(clique.UnsupportedError, match=f"rank {rank} is on another"):
                    comm.peer(x, rank)
        assert isinstance(caught(comm.empty, 1 << 50, "uint8"), MemoryError)
        with pytest.raises(clique.UnsupportedError, match="one node"):
            clique.ExpertExchange(comm, num_experts=4, hidden=128, max_tokens=4, top_k=1)
        comm.free(comm.empty(1, "int8"))
        return caught(comm.free, x if comm.rank % 2 else y)

    assert blamed(cluster.run("abab", body)) == (clique.MismatchError,)


def test_backend_makes_every_call_and_trains_like_gloo(cluster):
    def body():
        import torch.distributed as dist

        import torch_calls
        import torch_training

        assert dist.group.WORLD._comm.stats()["nodes"] == 2
        torch_calls.check_all("cpu")
        torch_training.check_all("cpu")

    cluster.in_group("aabb", body)


def test_group_that_replaces_gloo_still_crosses_nodes_on_the_real_one(cluster, tmp_path):
    def body(rank):
        import torch
        import torch.distributed as dist

        from _clique_autoload.replace import replace_backends

        replace_backends("gloo")
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        dist.all_reduce(x := torch.ones(3))
        link = dist.group.WORLD._comm._dispatcher._link
        assert type(link._group) is dist.ProcessGroupGloo and link.bytes_sent > x.nbytes
        dist.destroy_process_group()
        return x.tolist()

    assert torch_ranks.run(2, body, env=cluster.env("ab")) == [[2, 2, 2]] * 2


@pytest.mark.parametrize("served", [False, True])
def test_init_meets_where_the_launcher_says_again_and_again(cluster, served):
    port = free_port("127.0.0.1")
    launcher = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    launcher["TORCHELASTIC_USE_AGENT_STORE"] = str(served)

    def env(rank):
        own = {"RANK": str(rank), "LOCAL_WORLD_SIZE": "221"[rank]}
        return launcher | own | cluster.env("aab")(rank)

    def body(rank):
        import torch.distributed as dist

        if served and rank == 0:  # as by torchrun
            fd = socket.create_server(("127.0.0.1", port)).detach()
            options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": fd}
            body.store = dist.TCPStore("127.0.0.1", port, **options)
        held = []
        for _ in range(3):
            with clique.init(timeout=60) as comm:
                check_sound(comm)
                assert (comm.rank, comm.stats()["nodes"]) == (rank, 2)
            del comm
            eventually(lambda: threading.active_count() == 1)
            held.append([name for name in harness.holdings() if "clique" in name])
        return held

    assert torch_ranks.run(3, body, env=env) == [[[]] * 3] * 3


def test_only_a_job_that_may_be_spread_needs_a_store():
    def store_address(size=None, **variables):
        env = {"RANK": "0", "WORLD_SIZE": "100", "MASTER_PORT": "7", **variables}
        return find_place("job", None, size, env).store_address

    assert store_address(MASTER_ADDR="head", LOCAL_WORLD_SIZE="4") == StoreAddress(
        "head", 7, "job", False
    )
    assert store_address(100, MASTER_ADDR="head") == StoreAddress("head", 7, "job", False)
    assert store_address(4, MASTER_ADDR="head", LOCAL_WORLD_SIZE="4") is None
    assert store_address(MASTER_ADDR="head", WORLD_SIZE="4", LOCAL_WORLD_SIZE="4") is None
    assert store_address(MASTER_ADDR="localhost", WORLD_SIZE="4") is None
    with pytest.raises(ValueError, match="other nodes can reach"):
        clique.unique_id(host="0.0.0.0")
    with pytest.raises(TypeError, match="host must be a string"):
        clique.unique_id(host=1)


def test_id_with_an_address_serves_one_node_too(cluster):
    assert cluster.run("aa", lambda comm: "nodes" in comm.stats()) == [False, False]


@pytest.mark.parametrize("present", [0, 1])
def test_init_names_the_rank_that_never_comes(present):
    name = clique.unique_id(host="127.0.0.1")
    errors = torch_ranks.run(
        1, lambda _: caught(clique.init, name, rank=present, size=2, timeout=0.3)
    )
    assert blamed(errors) == (clique.CollectiveTimeoutError, 1 - present)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_init_keeps_its_timeout_if_the_store_goes_just_as_it_is_reached(how, tmp_path):
    name = nodes.unique_id()

    def body(rank):
        import torch.distributed as dist

        if rank == 0:
            (tmp_path / "pid").write_text(str(os.getpid()))
            return clique.init(name, rank=0, size=2)
        pid = int(
            eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        )
        calls.before_next(dist, "TCPStore", lambda: os.kill(pid, how))
        start, error = time.monotonic(), caught(clique.init, name, rank=1, size=2, timeout=1)
        how == signal.SIGKILL or os.kill(pid, signal.SIGKILL)
        return error, time.monotonic() - start

    error, seconds = torch_ranks.run(2, body, deaths=[0])[1]
    assert blamed([error]) == (clique.CollectiveTimeoutError, 0) and seconds < 15


def test_node_without_a_daemon_fails_every_rank_with_the_cause(tmp_path):
    name = clique.unique_id(host="127.0.0.1")
    errors = torch_ranks.run(
        2,
        lambda rank: caught(clique.init, name, rank=rank, size=2, timeout=60),
        env=lambda rank: {"CLIQUE_DIR": str(tmp_path)} if rank else {},
    )
    assert blamed(errors) == (clique.DaemonError,)
    assert all(f"no daemon answers in {tmp_path}" in str(error) for error in errors)
