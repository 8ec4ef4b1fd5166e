"""Wrote the files of release 0.1.0 in this folder, with that release's own code:

    mkdir ../release && git archive d575dc3 | tar -x -C ../release
    PYTHONPATH=../release python tests/stored/write_0_1_0.py

`interface_0_1_0.json` has its signatures and options, and `files_0_1_0.tar.xz` one of each thing it saves.
"""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from interface import describe
from PIL import Image
from typer.testing import CliRunner

import masking_fast as mf
from masking_fast.cli import app
from masking_fast.data.crops import central_square
from masking_fast.train.loop import Loop
from masking_fast.train.weights import load_classifier

CLASSES = ["café", "dog", "eel, long"]
MASK = mf.Mask.from_pairs([(0, 1)], CLASSES)
FEATURES = "features --epochs 4 --batch-size 30"  # An epoch has four steps, or two in a proposal's run.

FINISHED = {
    "features": FEATURES,
    "images": "images --model tiny-cnn --mask masks/pairs.csv --epochs 10 --momentum 0",
}
# Each run's options, and the steps of its command that it has taken, those of any noisy runs included.
STOPPED = {
    "in-proposal": (FEATURES, 12),
    "after-proposal": (FEATURES, 16 + 9),
    "mask-file": (f"{FEATURES} --mask masks/pairs.csv", 9),
    "oracle": (f"{FEATURES} --method oracle --noise tridiagonal", 9),
    "tested-on-train": (FEATURES.replace("features", "twice") + " --mask full", 9),
    "default-model": ("images --epochs 1 --method noisy", 0),
    "masking-plus": (f"{FEATURES} --method masking-plus", 9),
    "masking-elbo": (f"{FEATURES} --method masking-elbo --mask full", 9),
    "masking-gan": (f"{FEATURES} --method masking-gan --mask masks/pairs.csv", 16 + 9),
    **{name: (f"{FEATURES} --method {name}", 16 + 9) for name in ("f-correction", "s-adaptation")},
    **{name: (f"{FEATURES} --method {name}", 9) for name in ("mean-teacher", "vat", "mentornet", "noisy")},
}


def samples(count, rate=0.3):
    """Points near the corners of a triangle, their classes, and labels that call some of class 0 class 1."""
    true = torch.arange(count) % 3
    points = 3 * F.one_hot(true) + 0.5 * torch.randn(count, 3)
    return points, true, true.where((true != 0) | (torch.rand(count) > rate), 1)


def write_objects():
    def loss(criterion, points, labels, done):
        return criterion(2 * points, labels)

    def head(criterion, points, labels, done):
        return criterion(points, labels)

    def plus(criterion, points, labels, done):
        return criterion(model(points), labels, points, done)

    model, saved = torch.nn.Linear(3, 3), {"mask": MASK, "unnamed mask": mf.Mask.tridiagonal(3)}
    for name, criterion, call, trained in [
        ("loss", mf.MaskingLoss(MASK), loss, None),
        ("options", mf.MaskingLoss(MASK, weight=torch.arange(1.0, 4), reduction="sum"), loss, None),
        ("head", (layer := mf.LinearMaskingLoss(3, MASK)), head, layer),
        ("plus", mf.MaskingPlus(model, CLASSES), plus, model),
        ("plus with a mask", mf.MaskingPlus(model, MASK), plus, model),
    ]:
        optimizer = trained and torch.optim.SGD(trained.parameters(), 0.2)
        for step in range(30):
            points, _, labels = samples(150)
            call(criterion, points.requires_grad_(), labels, step / 50).backward()
            if optimizer:
                optimizer.step()
                optimizer.zero_grad()
        points, _, labels = samples(12)
        with torch.no_grad():
            value = call(criterion.eval(), points, labels, 0.6)
        transition = criterion.train().transition()
        both = {"module": criterion, "model": model, "transition": transition}
        plain = {"state": criterion.state_dict(), "model": model.state_dict(), "dense": transition.to_dense()}
        torch.save(both, f"pickles/{name}.pt")
        torch.save(plain | {"batch": (points, labels), "value": value}, f"states/{name}.pt")
    torch.save(saved, "pickles/masks.pt")


def write_masks():
    """The release writes pairs and advice. The other forms are as its docs gave them, and it reads them."""
    MASK.to_file("masks/pairs.csv")
    Path("masks/groups.csv").write_text('class,group\ncafé,a\ndog,a\n"eel, long",\n', encoding="utf-8")
    Path("masks/matrix.csv").write_text(
        ";café;dog;eel, long\ncafé;1;x;\ndog;;1;\neel, long;yes;0;1\n", encoding="utf-8"
    )
    points, _, labels = samples(900)
    np.save("logits.npy", 2 * points)
    np.save("labels.npy", labels)
    command("audit --logits logits.npy --labels labels.npy --classes features/classes.txt --out audit")
    shutil.move("audit/advice.csv", "masks")
    shutil.rmtree("audit")
    for name in ("logits.npy", "labels.npy"):
        os.remove(name)
    return {file.name: mf.Mask.from_file(file).indices().tolist() for file in sorted(Path("masks").iterdir())}


def write_data():
    """With what later releases read in another way: a clean split, copies of test samples, float pixels."""
    for split, count in (("train", 120), ("clean_train", 6), ("test", 12)):
        points, true, labels = samples(count)
        np.save(f"features/{split}.npy", points)
        np.save(f"features/{split}_labels.npy", labels if split == "train" else true)
    wide, labels = torch.randn(120, 32).half(), torch.arange(120) % 3
    for split in ("train", "test"):
        np.save(f"twice/{split}.npy", wide + 3 * F.one_hot(labels, 32).float())
        np.save(f"twice/{split}_labels.npy", labels)
    Path("features/classes.txt").write_text("\n".join(CLASSES), encoding="utf-8")
    for split, count in (("train", 24), ("test", 6)):
        for row in range(count):
            (folder := Path("images", split, CLASSES[row % 3])).mkdir(parents=True, exist_ok=True)
            pixels = 40 + 80 * (row % 3) + 5 * torch.randn(4, 4)
            Image.fromarray(pixels.numpy()).save(folder / f"{row}.tif")
    shutil.copy("images/test/dog/1.tif", "images/train/dog/copy.tif")


def command(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr


def write_finished(name, options):
    """Returns its model's probabilities for the test samples."""
    command(f"train {options} --out finished/{name}")
    model, card = load_classifier(f"finished/{name}/model.safetensors")
    if name == "images":
        files = sorted(Path("images/test").glob("*/*"))
        inputs = np.stack([central_square(str(file), card.image_size) for file in files])
    else:
        inputs = np.load("features/test.npy")
    return {"options": options, "test": model(card.normalise(torch.from_numpy(inputs))).softmax(1).tolist()}


def write_stopped(name, options, steps):
    """The folder is copied in the middle of a run, as a kill would leave it. Returns how that run ended."""
    step, left = Loop._step, iter(range(steps, -1, -1))

    def counted(*arguments):
        if next(left, None) == 0:
            shutil.copytree("unbroken", f"stopped/{name}")
        return step(*arguments)

    with patch.object(Loop, "_step", counted):
        command(f"train {options} --out unbroken")
    metrics = json.loads(Path("unbroken/metrics.json").read_text())
    shutil.rmtree("unbroken")
    return {"options": options, **{key: metrics[key] for key in ("history", "train_size", "settings")}}


def pack(archive):
    """With no trace of this machine. The paths in a settings.toml become relative, which it allows."""
    for file in Path().rglob("settings.toml"):
        up = "/".join(".." for _ in file.parent.parts)
        file.write_text(file.read_text(encoding="utf-8").replace(os.getcwd(), up), encoding="utf-8")
    with tarfile.open(archive, "w:xz") as packed:
        for file in sorted(filter(Path.is_file, Path().rglob("*"))):
            entry = tarfile.TarInfo(file.as_posix())
            entry.size = file.stat().st_size
            with file.open("rb") as content:
                packed.addfile(entry, content)


if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    (here / "interface_0_1_0.json").write_text(json.dumps(describe(), indent=1) + "\n")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        torch.manual_seed(0)
        for part in ("features", "twice", "masks", "pickles", "states"):
            os.mkdir(part)
        write_data()
        write_objects()
        expected = {
            "masks": write_masks(),
            "finished": {name: write_finished(name, options) for name, options in FINISHED.items()},
            "stopped": {name: write_stopped(name, *how) for name, how in STOPPED.items()},
        }
        Path("expected.json").write_text(json.dumps(expected))
        pack(here / "files_0_1_0.tar.xz")
