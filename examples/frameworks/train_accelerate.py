"""A training loop of one's own, under Accelerate."""

import task
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=not torch.cuda.is_available())
model = task.network()
optimizer = torch.optim.SGD(model.parameters(), task.RATE)
loader = DataLoader(task.dataset(accelerator.num_processes), task.BATCH)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
losses = []
for x, y in loader:
    loss = torch.nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    losses.append(accelerator.gather(loss.detach()).mean().item())

if accelerator.is_main_process:
    task.report(losses)
accelerator.end_training()
