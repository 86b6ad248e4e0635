"""`from_process_group` and `torch_ops` on the host."""

import pytest

import clique_client as clique
import harness
import nodes
from torch_ranks import case, in_group, needs_torch, run

pytestmark = needs_torch


@pytest.mark.parametrize(
    "check",
    [
        "pass_opcheck",
        "keep_every_call_in_order",
        "use_their_own_communicator_and_write_their_inputs",
        "hold_no_tensor",
        "refuse_what_is_wrong",
    ],
)
def test_operators(check):
    in_group(2, case("torch_op_checks", "in_the_world", [check], "cpu"), seconds=170)


def test_any_group_gives_a_communicator_that_outlives_it():
    assert in_group(3, case("torch_op_checks", "groups_give_communicators", "cpu")) == [4, 2, 4]


def test_a_group_may_span_nodes():
    def body():
        import torch

        with clique.from_process_group() as comm:
            x, residual = torch.full((2, 4), comm.rank + 1.0), torch.ones(2, 4)
            clique.torch_ops(comm).all_reduce_norm(x, residual, torch.full((4,), 3.0), 0.0)
            return comm.stats()["nodes"], residual.unique().item(), x.unique().item()

    with nodes.started(2) as cluster:
        assert cluster.in_group("ab", body) == [(2, 4, 3)] * 2


def test_a_rank_that_does_not_call_is_named_and_a_second_try_works():
    def body():
        import torch.distributed as dist

        error = None
        if dist.get_rank() == 0:
            error = harness.caught(lambda: clique.from_process_group(timeout=0.2))
        dist.barrier()
        with clique.from_process_group() as comm:
            return comm.size, error

    (size, error), _ = in_group(2, body)
    assert size == 2 and isinstance(error, clique.CollectiveTimeoutError) and error.ranks == [1]


def test_there_must_be_a_default_group():
    (error,) = run(1, lambda _: harness.caught(clique.from_process_group))
    assert isinstance(error, ValueError) and "init_process_group" in str(error)
