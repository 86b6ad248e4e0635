"""A sample of torch's own tests for Gloo. `tests/support/torch_suite.py` runs them all."""

import importlib.util

import pytest

import torch_suite
from torch_ranks import needs_torch

pytestmark = [
    needs_torch,
    pytest.mark.skipif(not importlib.util.find_spec("expecttest"), reason="needs expecttest"),
]


@pytest.mark.parametrize(
    "name",
    [
        "DistributedDataParallelCPU",
        "all_gather_coalesced_with_empty",
        "all_gather_object_subgroup",
        "all_reduce_coalesced_group_sum",
        "all_reduce_sum_async",
        "broadcast_group",
        "ddp_buffer_hook_allreduce_return_future",
        "ddp_grad_div_uneven_inputs",
        "ddp_hook_parity_powerSGD",
        "ddp_profiling_torch_profiler",
        "gather_group",
        "isend_torch_profiler",
        "reduce_sum_twice",
        "scatter_complex",
        "send_recv_any_source_torch_profiler",
        "sparse_all_reduce_sum",
    ],
)
def test_clique_passes_in_gloos_place(name):
    assert torch_suite.run(f"test_{name}")
