"""Lightning's Trainer with its DDP strategy."""

import lightning
import task
import torch
from torch.utils.data import DataLoader


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = task.network()
        self.losses: list[float] = []

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        self.losses.append(self.all_gather(loss).mean().item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), task.RATE)


trainer = lightning.Trainer(
    strategy="ddp",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(module := Regression(), DataLoader(task.dataset(trainer.world_size), task.BATCH))
if trainer.is_global_zero:
    task.report(module.losses)
