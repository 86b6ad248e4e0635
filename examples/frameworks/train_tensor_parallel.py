"""Tensor parallelism over a DeviceMesh, which starts the process group itself."""

import os

import task
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
model = parallelize_module(task.network().to(device), mesh, plan)
optimizer = torch.optim.SGD(model.parameters(), task.RATE)
losses = []
for x, y in DataLoader(task.dataset(1), task.BATCH):
    loss = torch.nn.functional.mse_loss(model(x.to(device)), y.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

if dist.get_rank() == 0:
    task.report(losses)
dist.destroy_process_group()
