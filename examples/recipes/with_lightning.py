"""Lightning on aiocoll: a small network learns to read digits.

torchrun --nproc-per-node 2 examples/recipes/with_lightning.py [BACKEND]
"""

import os
import sys

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import aiocoll.torch  # noqa: F401  (registers the backend)


class Reader(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        loss = self.trainer.callback_metrics["loss"]
        self.print(f"epoch {self.current_epoch}: loss {loss:.5f}, on {dist.get_backend()}")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def main(backend="aiocoll"):
    lightning.seed_everything(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    trainer = lightning.Trainer(
        strategy=DDPStrategy(process_group_backend=backend),
        accelerator="cpu",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 2)),
        max_epochs=4,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Reader(), DataLoader(TensorDataset(images.float() / 16, labels), batch_size=32, shuffle=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
