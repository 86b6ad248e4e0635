"""`from_process_group` and `torch_ops` on the GPU."""

import pytest

from gpu_tools import on
from torch_ranks import case, in_group, needs_torch

pytestmark = [*on(("processes", 3), ("mps", 3)), needs_torch]


@pytest.mark.parametrize(
    "check",
    [
        "pass_opcheck",
        "keep_every_call_in_order",
        "use_their_own_communicator_and_write_their_inputs",
        "hold_no_tensor",
        "replay_in_a_graph",
        "replay_in_the_compilers_graphs",
    ],
)
def test_operators(ranks, check):
    in_group(3, case("torch_op_checks", "in_the_world", [check], "cuda"), ranks=ranks, seconds=90)


def test_any_group_gives_a_communicator_that_outlives_it(ranks):
    check = case("torch_op_checks", "groups_give_communicators", "cuda")
    assert in_group(3, check, ranks=ranks) == [4, 2, 4]
