"""MaskingLoss with timm's model, mixup and checkpoints. A second run on the same folder resumes the first.

python examples/timm_mixup.py runs/timm
torchrun --nproc-per-node 2 examples/timm_mixup.py runs/timm-two
"""

import argparse
from pathlib import Path

import timm
import torch
import torch.distributed as dist
from timm.data import Mixup
from timm.models import resume_checkpoint
from timm.optim import create_optimizer_v2
from timm.utils import CheckpointSaver, random_seed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import masking_fast as mf

CLASSES, SIZE = 4, 8


def noisy_images(count, seed):
    """Grainy images, of one colour for each class. In each but the last, 30% carry the next class's label."""
    generator = torch.Generator().manual_seed(seed)
    true = torch.randint(CLASSES, (count,), generator=generator)
    colours = torch.tensor([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    images = colours[true, :, None, None] + torch.randn(count, 3, SIZE, SIZE, generator=generator)
    flipped = torch.rand(count, generator=generator) < 0.3
    return TensorDataset(images, (true + flipped).clamp(max=CLASSES - 1))


def train(out, epochs):
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    random_seed(0)
    model = timm.create_model("test_vit", num_classes=CLASSES, img_size=SIZE, patch_size=4, depth=1)
    # CheckpointSaver saves the model's state and no loss's, so the criterion goes inside the model.
    model.criterion = mf.MaskingLoss(mf.Mask.tridiagonal(CLASSES))
    optimizer = create_optimizer_v2(model, "adamw", lr=0.003)
    mixup = Mixup(mixup_alpha=0.2, label_smoothing=0.0, num_classes=CLASSES)

    out.mkdir(parents=True, exist_ok=True)
    saver = CheckpointSaver(model, optimizer, checkpoint_dir=out)
    checkpoint = out / "last.pth.tar"
    first_epoch = resume_checkpoint(model, checkpoint, optimizer) if checkpoint.exists() else 0

    parallel = DistributedDataParallel(model) if world > 1 else model
    data = noisy_images(1024, seed=0)
    sampler = DistributedSampler(data, world, rank)
    for epoch in range(first_epoch, epochs):
        sampler.set_epoch(epoch)
        random_seed(epoch * world, rank)  # Mixup draws from NumPy's generator, which is in no checkpoint
        model.train()
        for images, labels in DataLoader(data, batch_size=32, sampler=sampler):
            images, soft_labels = mixup(images, labels)
            optimizer.zero_grad()
            model.criterion(parallel(images), soft_labels).backward()
            optimizer.step()
        if rank == 0:
            saver.save_checkpoint(epoch)
    return model


@torch.no_grad()
def evaluate(model):
    """The loss of held-out labels, which are as noisy as the rest."""
    model.eval()
    images, labels = noisy_images(256, seed=1).tensors
    return model.criterion(model(images), labels).item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the folder for checkpoints")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    model = train(args.out, args.epochs)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"held-out loss {evaluate(model):.3f}")
        print(model.criterion.transition().to_dense().numpy().round(2))
    if dist.is_initialized():
        dist.destroy_process_group()
