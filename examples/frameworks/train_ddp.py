"""DistributedDataParallel, as torch's tutorial has it."""

import os

import task
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

model = DistributedDataParallel(task.network().to(device), device_ids=[device] if on_gpu else None)
optimizer = torch.optim.SGD(model.parameters(), task.RATE)
data = task.dataset(dist.get_world_size())
losses = []
for x, y in DataLoader(data, task.BATCH, sampler=DistributedSampler(data)):
    loss = torch.nn.functional.mse_loss(model(x.to(device)), y.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

if dist.get_rank() == 0:
    task.report(losses)
dist.destroy_process_group()
