"""Nodes with addresses of their own, and a link between them that is slow or is cut."""

import time

import numpy as np
import psutil

import calls
import clique_client as clique
import harness
import network
import nodes
import reference
import torch_ranks
from calls import blamed, members
from harness import caught, eventually
from mix import OnHost

pytestmark = torch_ranks.needs_torch


def launcher(size):
    own = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": "1"}
    return lambda rank: own | {"RANK": str(rank), "MASTER_ADDR": "head", "MASTER_PORT": "2950"}


def listening():
    found = psutil.Process().net_connections("tcp")
    return {each.laddr.ip for each in found if each.status == psutil.CONN_LISTEN}


def test_ranks_find_their_interface_and_finish_their_last_call_over_a_slow_link(cluster, tmp_path):
    layout, count = "aabb", 300_000

    def body(rank):
        with clique.init(timeout=60) as comm:
            assert listening() == {network.ADDRESSES[layout[rank]]}
            start = time.monotonic()
            comm.barrier(), comm.barrier()
            assert time.monotonic() - start > 2 * network.DELAY
            nodes.MixAcrossNodes(comm, layout, OnHost(), layout).run(6)
            x = comm.broadcast(reference.data(rank, count))  # its root leaves with data on the way
        reference.assert_same_bits(x, reference.data(0, count))

    network.run(cluster, layout, body, tmp_path, launcher(4))


def test_cut_link_is_ridden_out_if_short_and_else_each_side_names_the_other(cluster, tmp_path):
    cut = tmp_path / "cut"

    def body(rank):
        def cut_when_all_are_ready(number):
            comm.barrier()
            (tmp_path / f"ready-{number}-{rank}").touch()
            eventually(lambda: len(list(tmp_path.glob(f"ready-{number}-*"))) == 4, 30)
            if rank == 0:
                cut.touch(), (tmp_path / f"is-cut-{number}").touch()
            eventually((tmp_path / f"is-cut-{number}").exists)

        with clique.init(timeout=60) as comm:
            cut_when_all_are_ready(0)
            work = comm.all_reduce(np.ones(100_000), async_op=True)
            if rank == 0:
                time.sleep(0.5), cut.unlink()
            assert (work.wait() == 4).all()
            cut_when_all_are_ready(1)
            comm.timeout = 0.5
            error = caught(comm.all_reduce, np.ones(100_000))
            comm.timeout = 30
            with comm.shrink() as side:
                calls.check_all(side)
                return error, members(side, rank)

    errors, sides = zip(*network.run(cluster, "aabb", body, tmp_path, launcher(4)), strict=True)
    assert blamed(errors[:2]) == (clique.CollectiveTimeoutError, 2, 3)
    assert blamed(errors[2:]) == (clique.CollectiveTimeoutError, 0, 1)
    assert sides == ([0, 1], [0, 1], [2, 3], [2, 3])


def test_node_with_the_rendezvous_address_dies_whole_and_comes_back(cluster, tmp_path):
    def body(index):
        if index == 2:
            eventually((tmp_path / "shrunk").exists, 30)
            comm = clique.init(timeout=30, rejoin=True)
        else:
            comm = clique.init(timeout=30)
            comm.barrier()
            index or harness.die()
            caught(comm.barrier)
            comm = comm.shrink()
            (tmp_path / "shrunk").touch()
            comm = nodes.grown(comm, 2)
        with comm:
            return members(comm, index), comm.joined

    results = network.run(cluster, "aba", body, tmp_path, lambda r: launcher(2)(r % 2), deaths=[0])
    assert results[1:] == [([2, 1], [0])] * 2
