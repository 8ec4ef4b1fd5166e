"""MaskingLoss in a plain PyTorch loop. A second run on the same folder resumes the first.

python examples/plain_loop.py runs/plain
torchrun --nproc-per-node 2 examples/plain_loop.py runs/plain-two
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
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


def train(out, epochs):
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES))
    criterion = mf.MaskingLoss(mf.Mask.tridiagonal(CLASSES))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)  # the criterion has no parameters
    parts = {"model": model, "criterion": criterion, "optimizer": optimizer}

    checkpoint, first_epoch = out / "last.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first_epoch = saved["epochs"]

    # The criterion needs no wrapper: it sums its evidence over the ranks by itself.
    parallel = DistributedDataParallel(model) if world > 1 else model
    data = noisy_points(1024, seed=0)
    sampler = DistributedSampler(data, world, rank)
    for epoch in range(first_epoch, epochs):
        sampler.set_epoch(epoch)
        model.train()
        criterion.train()
        for points, labels in DataLoader(data, batch_size=32, sampler=sampler):
            optimizer.zero_grad()
            criterion(parallel(points), labels).backward()  # the transition learns here
            optimizer.step()
        if rank == 0:
            out.mkdir(parents=True, exist_ok=True)
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save(saved | {"epochs": epoch + 1}, out / "last.tmp")
            (out / "last.tmp").replace(checkpoint)
    return model, criterion


@torch.no_grad()
def evaluate(model, criterion):
    """The loss of held-out labels, which are as noisy as the rest."""
    model.eval()
    criterion.eval()
    points, labels = noisy_points(256, seed=1).tensors
    return criterion(model(points), labels).item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the folder for checkpoints")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    model, criterion = train(args.out, args.epochs)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"held-out loss {evaluate(model, criterion):.3f}")
        print(criterion.transition().to_dense().numpy().round(2))
    if dist.is_initialized():
        dist.destroy_process_group()
