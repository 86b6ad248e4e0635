"""DeepSpeed with ZeRO stage 3, which shards parameters, gradients and the optimiser's state."""

import deepspeed
import task
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

config = {
    "train_micro_batch_size_per_gpu": task.BATCH,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 1000,
        "stage3_param_persistence_threshold": 0,  # or so small a model would stay whole
    },
}
model = task.network()
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
data = task.dataset(dist.get_world_size())
losses = []
for x, y in DataLoader(data, task.BATCH, sampler=DistributedSampler(data)):
    loss = torch.nn.functional.mse_loss(engine(x.to(engine.device)), y.to(engine.device))
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())

if dist.get_rank() == 0:
    task.report(losses)
dist.destroy_process_group()
