"""What the programs here train: a small network that learns a fixed function of its input."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

STEPS, BATCH, RATE = 8, 16, 0.1  # the batch is a rank's


def network() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))


def dataset(ranks: int = 2) -> TensorDataset:
    random = torch.Generator().manual_seed(1)
    x = torch.randn(STEPS * BATCH * ranks, 16, generator=random)
    return TensorDataset(x, x[:, :4] + 1)


def report(losses: list[float]) -> None:
    print("losses:", *(f"{loss:.6f}" for loss in losses), flush=True)
