"""A script for NCCL and a GPU a rank, with more ranks than GPUs."""

import os
import subprocess
import sys

import pytest

import torch_frameworks
from torch_ranks import ENV, needs_torch

pytestmark = [pytest.mark.gpu, needs_torch]

JOB = """
import os, sys, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group(sys.argv[1], device_id=device)
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
model = fully_shard(torch.nn.Linear(4, 4, bias=False, device=device), mesh=mesh)
model(torch.full((1, 4), float(dist.get_rank()), device=device)).sum().backward()
assert model.weight.grad.full_tensor().eq(1.5).all() and dist.get_backend() == sys.argv[1]
pair = dist.split_group(split_ranks=[[0, 3], [1, 2]])
dist.all_reduce(x := torch.tensor([2.0 ** dist.get_rank()], device=device), group=pair)
assert x.item() == [9, 6, 6, 9][dist.get_rank()]
alone, _ = dist.new_subgroups(1, backend="nccl")  # beside "clique" it is NCCL's own
dist.all_reduce(x, group=alone)
dist.destroy_process_group()
"""


@pytest.mark.parametrize(("backend", "replaced"), [("nccl", ""), ("clique", "gloo")])
def test_hybrid_sharding_and_split_groups_with_four_ranks_on_one_gpu(backend, replaced):
    launcher = [sys.executable, "-m", "clique_client", "run", "-n", "4", "--share-gpus", "--"]
    env = {**os.environ, **ENV, "CUDA_VISIBLE_DEVICES": "0", "CLIQUE_REPLACE": replaced}
    done = subprocess.run(
        [*launcher, sys.executable, "-c", JOB, backend],
        env=env,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", [*torch_frameworks.TORCHS_OWN, *torch_frameworks.OTHERS])
def test_unchanged_program_on_one_gpu_has_the_losses_of_gloo_on_the_host(name):
    torch_frameworks.check(name, "--share-gpus", 1e-3)
