"""A small transformer, trained in each of torch's parallel ways and in one process."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from torch_ranks import every

WORDS, LENGTH, WIDTH, HEAD, BATCH, STEPS = 37, 12, 32, 8, 8, 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.first(x)
        heads = (
            f(normed).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second(x))))


def transformer(device):
    torch.manual_seed(0)
    layers = [nn.Embedding(WORDS, WIDTH), Block(), Block(), nn.Linear(WIDTH, WORDS)]
    return nn.Sequential(*layers).to(device)


def train(model, device, share=0, shares=1, workers=0):
    """The loss of each step on this share of the batch. The text counts in steps of 1, 2 or 3."""
    rows = torch.arange(STEPS * BATCH)[:, None]
    text = (rows * 5 + (rows % 3 + 1) * torch.arange(LENGTH + 1)) % WORDS
    context = "fork" if workers else None
    loader = DataLoader(
        text[share::shares], BATCH // shares, num_workers=workers, multiprocessing_context=context
    )
    optimiser = torch.optim.SGD(model.parameters(), lr=0.3, foreach=False)
    losses = []
    for batch in loader:
        batch = batch.to(device)
        logits = model(batch[:, :-1]).float()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def data_parallel(model, device):
    """The losses over the whole batch."""
    losses = train(model, device, dist.get_rank(), dist.get_world_size(), workers=1)
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    return losses


def agree(got, want, tolerance=2e-4):
    assert want[-1] < want[0] - 0.3, "the model learns nothing, so agreement would prove little"
    torch.testing.assert_close(got, want, rtol=tolerance, atol=0)


def sharded(device, mesh, **options):
    model = transformer(device)
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def ddp(device, alone):
    def losses(group):
        options = {"process_group": group, "bucket_cap_mb": 0.02, "find_unused_parameters": True}
        return data_parallel(DistributedDataParallel(transformer(device), **options), device)

    agree(ours := losses(None), losses(dist.new_group(backend="gloo")))
    agree(ours, alone)


def fsdp(device, alone):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    assert mesh.get_group().name() == "clique"
    agree(ours := data_parallel(sharded(device, mesh), device), alone)
    if device == "cpu":
        on_gloo = DeviceMesh.from_group(dist.new_group(backend="gloo"), device)
        agree(ours, data_parallel(sharded(device, on_gloo), device))


def hybrid_fsdp_in_bfloat16(device, alone):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("replicas", "shards"))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    agree(data_parallel(sharded(device, mesh, mp_policy=policy), device), alone, 3e-2)


def tensor_parallel(device, alone):
    model, mesh = transformer(device), init_device_mesh(device, (dist.get_world_size(),))
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    for block in model[1:3]:
        parallelize_module(block, mesh, plan)
    agree(train(model, device), alone)


def dtensor(device, alone):
    mesh = init_device_mesh(device, (2, 2))
    whole = torch.arange(70.0, device=device).view(10, 7)
    x = distribute_tensor(whole if dist.get_rank() == 0 else -whole, mesh, [Shard(0), Shard(1)])
    for placements in ([Shard(1), Shard(0)], [Replicate(), Shard(1)]):
        assert torch.equal(x.redistribute(mesh, placements).full_tensor(), whole)
    assert torch.equal((x.T @ x).full_tensor(), whole.T @ whole)


def check_all(device):
    """For 4 ranks."""
    if device == "cuda":
        torch.cuda.set_device(0)
    checks = [ddp, fsdp, hybrid_fsdp_in_bfloat16, tensor_parallel, dtensor]
    every(checks, device, train(transformer(device), device))
