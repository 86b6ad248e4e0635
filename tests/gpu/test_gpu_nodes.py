"""GPU arrays on two nodes that share one GPU. NCCL runs there if each rank claims a host."""

import contextlib

import pytest

import calls
import clique_client as clique
import gpu_tools as gpu
import harness
import nodes
import norm_checks
from calls import blamed
from harness import caught
from torch_ranks import needs_torch

pytestmark = [pytest.mark.gpu, needs_torch]
LAYOUT = "aabb"


@pytest.fixture(scope="module", params=["Gloo", "NCCL"])
def carrier(request):
    def env(rank):
        own_host = {"NCCL_HOSTID": f"host-{rank}", "NCCL_IB_DISABLE": "1"}
        return own_host if request.param == "NCCL" else {}

    with gpu.placed("processes", len(LAYOUT), env) as start:
        ranks = start()
        yield request.param, lambda: ranks if ranks.sound else start()


def test_mix_of_calls_has_the_bits_of_the_documented_order(cluster, carrier):
    name, ranks = carrier

    def body(comm):
        nodes.check_special_values(comm, LAYOUT, gpu.OnGpu())
        assert f"between nodes: {name}" in comm.explain(gpu.mine(comm, 8))
        nodes.MixAcrossNodes(comm, LAYOUT, gpu.OnGpu(), LAYOUT).run(100)
        with comm.split_strided(0, 1, 3) or contextlib.nullcontext() as team:  # in rank order
            team and name == "Gloo" and norm_checks.check_mix(team, gpu, 6)
        return nodes.check_codec(comm, LAYOUT, gpu.OnGpu())

    assert len(set(cluster.run(LAYOUT, body, ranks=ranks(), timeout=30))) == 1


def test_backend_makes_every_call_and_trains_like_gloo(cluster, carrier):
    name, ranks = carrier
    if name == "NCCL":
        pytest.skip("on one GPU, NCCL takes seconds to connect each of this test's groups")

    def body():
        import torch_calls
        import torch_training

        torch_calls.check_all("cuda")
        torch_training.check_all("cuda")

    cluster.in_group(LAYOUT, body, ranks=ranks(), timeout=30)


def test_capture_is_refused_and_a_death_is_named_on_the_other_node(cluster, carrier):
    def body(comm):
        x = comm.all_reduce(gpu.mine(comm, 100_000))
        with gpu.new_stream():
            refusal = caught(gpu.capture, comm, lambda: comm.all_reduce(x))
        assert isinstance(refusal, clique.UnsupportedError)
        if comm.rank == 3:
            from clique_client._multinode.algorithms import Algorithms

            calls.before_next(Algorithms, "_combine_nodes", harness.die)
        error = caught(lambda: [comm.all_reduce(x) for _ in range(2)])
        with comm.shrink() as survivors:
            gpu.check(survivors, survivors.all_reduce(gpu.mine(survivors, 1000, "int32")))
        return error

    errors = cluster.run(LAYOUT, body, ranks=carrier[1](), timeout=30, deaths=[3])
    assert blamed(errors[:3]) == (clique.PeerLostError, 3)
