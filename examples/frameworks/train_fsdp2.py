"""FSDP2, with a checkpoint that is saved in the background while training goes on."""

import os
import tempfile

import task
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")

model, mesh = task.network().to(device), init_device_mesh(device, (dist.get_world_size(),))
for module in (model[0], model[2], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), task.RATE)
data = task.dataset(dist.get_world_size())
for_saving = None if device == "cuda" else dist.new_group()  # CPU calls must not interleave
with tempfile.TemporaryDirectory() as directory:
    dist.broadcast_object_list(shared := [directory])
    saved = dcp.async_save(model.state_dict(), checkpoint_id=shared[0], process_group=for_saving)
    losses = []
    for x, y in DataLoader(data, task.BATCH, sampler=DistributedSampler(data)):
        loss = torch.nn.functional.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    saved.result()

if dist.get_rank() == 0:
    task.report(losses)
dist.destroy_process_group()
