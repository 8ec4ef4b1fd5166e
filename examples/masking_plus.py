"""MaskingPlus in a plain PyTorch loop, with no mask: it learns one, and writes it out for you to review.

python examples/masking_plus.py runs/plus
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import masking_fast as mf

CLASSES, FEATURES = ["cat", "dog", "car", "truck"], 16


def points_of(count, seed):
    """Clusters of points, and their true classes."""
    generator = torch.Generator().manual_seed(seed)
    true = torch.randint(len(CLASSES), (count,), generator=generator)
    return 5 * torch.eye(len(CLASSES), FEATURES)[true] + torch.randn(
        count, FEATURES, generator=generator
    ), true


def augment(points):
    return points + 0.5 * torch.randn_like(points)


def train(epochs):
    torch.manual_seed(0)
    points, true = points_of(2048, seed=0)
    labels = true + ((true % 2 == 0) & (torch.rand(len(true)) < 0.35))  # cats as dogs, and cars as trucks
    batches = DataLoader(TensorDataset(points, labels), batch_size=64, shuffle=True)

    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, len(CLASSES)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    criterion = mf.MaskingPlus(model, CLASSES)  # or a Mask; checkpoint its state_dict() with the model's
    for epoch in range(epochs):
        for step, (points, labels) in enumerate(batches):
            progress = (epoch + step / len(batches)) / epochs
            loss = criterion(model(augment(points)), labels, points, progress)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model, criterion


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the folder for the mask")
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args()
    model, criterion = train(args.epochs)
    points, true = points_of(512, seed=1)
    print(f"accuracy {(model.eval()(points).argmax(1) == true).float().mean():.1%}")
    args.out.mkdir(parents=True, exist_ok=True)
    criterion.learned_mask().to_file(args.out / "mask.csv")
    print((args.out / "mask.csv").read_text())
