"""MaskingLoss in a LightningModule. A second run on the same folder resumes the first.

python examples/lightning_module.py runs/lightning
torchrun --nproc-per-node 2 examples/lightning_module.py runs/lightning-two
"""

import argparse
import os
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import masking_fast as mf

CLASSES, FEATURES = 4, 16


def noisy_points(count, seed):
    """Clusters of points. In each class but the last, 30% carry the next class's label."""
    generator = torch.Generator().manual_seed(seed)
    true = torch.randint(CLASSES, (count,), generator=generator)
    points = 5 * torch.eye(CLASSES, FEATURES)[true] + torch.randn(count, FEATURES, generator=generator)
    flipped = torch.rand(count, generator=generator) < 0.3
    return TensorDataset(points, (true + flipped).clamp(max=CLASSES - 1))


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES))
        # Lightning moves, saves and restores a submodule, and switches it between train() and eval().
        self.criterion = mf.MaskingLoss(mf.Mask.tridiagonal(CLASSES))

    def training_step(self, batch):
        points, labels = batch
        return self.criterion(self.model(points), labels)

    def validation_step(self, batch):
        points, labels = batch
        self.log("held_out_loss", self.criterion(self.model(points), labels), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def train_dataloader(self):
        # Unlike shuffle=True, this order depends on the epoch alone, so that a resumed run repeats it.
        data = noisy_points(1024, seed=0)
        sampler = DistributedSampler(data, self.trainer.world_size, self.global_rank)
        sampler.set_epoch(self.current_epoch)
        return DataLoader(data, batch_size=32, sampler=sampler)

    def val_dataloader(self):
        return DataLoader(noisy_points(256, seed=1), batch_size=128)


def train(out, epochs):
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),  # must match torchrun's --nproc-per-node
        callbacks=ModelCheckpoint(out, save_last=True),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    checkpoint = out / "last.ckpt"
    trainer.fit(Classifier(), ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
    return trainer


def evaluate(trainer):
    """The loss of held-out labels, which are as noisy as the rest."""
    return trainer.validate(trainer.lightning_module, verbose=False)[0]["held_out_loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the folder for checkpoints")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    trainer = train(args.out, args.epochs)
    trainer.print(f"held-out loss {evaluate(trainer):.3f}")
    trainer.print(trainer.lightning_module.criterion.transition().to_dense().numpy().round(2))
