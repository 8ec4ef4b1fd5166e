"""What release 0.1.0 saved opens whole, and its programs find what they call. See stored/write_0_1_0.py."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from kit.trainer import files_of, metrics_of, rows_of, succeed
from kit.training import learned
from stored.interface import describe

import masking_fast as mf

STORED = Path(__file__).parent / "stored"
with tarfile.open(STORED / "files_0_1_0.tar.xz") as archive:
    FILES = {entry.name: archive.extractfile(entry).read() for entry in archive}
EXPECTED = json.loads(FILES["expected.json"])
CLASSES = ["café", "dog", "eel, long"]
MASK = mf.Mask.from_pairs([(0, 1)], CLASSES)
LOSSES = {
    "loss": lambda model: mf.MaskingLoss(MASK),
    "options": lambda model: mf.MaskingLoss(MASK, weight=torch.ones(3), reduction="sum"),
    "head": lambda model: mf.LinearMaskingLoss(3, MASK),
    "plus": lambda model: mf.MaskingPlus(model, CLASSES),
    "plus with a mask": lambda model: mf.MaskingPlus(model, MASK),
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The tests share it: no two of them write to the same run."""
    folder = tmp_path_factory.mktemp("release")
    for name, content in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(autouse=True)
def inside(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)


@pytest.mark.parametrize("whole", [False, True], ids=["state_dict", "pickle"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_gives_the_value_that_it_gave_and_trains_on(name, whole):
    saved = torch.load(f"states/{name}.pt", weights_only=True)
    if whole:
        pickled = torch.load(f"pickles/{name}.pt", weights_only=False)
        criterion, model = pickled["module"], pickled["model"]
        torch.testing.assert_close(pickled["transition"].to_dense(), saved["dense"])
    else:
        criterion = LOSSES[name](model := torch.nn.Linear(3, 3))
        model.load_state_dict(saved["model"])
        criterion.load_state_dict(saved["state"])
    weights = {key: value for key, value in saved["state"].items() if key.endswith(("weight", "bias"))}
    torch.testing.assert_close({key: criterion.state_dict()[key] for key in weights}, weights)
    torch.testing.assert_close(learned(criterion), saved["dense"])

    def loss():
        points, labels = saved["batch"]
        if name.startswith("plus"):
            return criterion(model(points), labels, points, 0.6)
        return criterion(points.requires_grad_() * (1 if name == "head" else 2), labels)

    criterion.eval()
    torch.testing.assert_close(loss(), saved["value"])
    criterion.train()
    for _ in range(2):
        loss().backward()
    torch.testing.assert_close(learned(criterion), saved["dense"], rtol=0, atol=0.02)


def test_a_pickled_mask_is_the_same_mask():
    masks = torch.load("pickles/masks.pt", weights_only=False)
    for mask, expected in zip(masks.values(), [MASK, mf.Mask.tridiagonal(3)], strict=True):
        assert (mask.classes, mask.digest()) == (expected.classes, expected.digest())
        logits, labels = torch.eye(3), torch.arange(3)
        assert mf.MaskingLoss(mask)(logits, labels) == mf.MaskingLoss(expected)(logits, labels)


@pytest.mark.parametrize("name", EXPECTED["masks"])
def test_a_mask_file_has_the_same_flips(name):
    mask = mf.Mask.from_file(f"masks/{name}")
    assert (mask.classes, mask.indices().tolist()) == (CLASSES, EXPECTED["masks"][name])


@pytest.mark.parametrize("name", EXPECTED["finished"])
def test_a_finished_run_is_finished_predicts_the_same_and_serves_an_audit(name, tmp_path):
    run, expected = Path("finished", name), EXPECTED["finished"][name]
    before = files_of(run)
    for options in (expected["options"].split(), ["--config", run / "settings.toml"]):
        assert "finished already" in succeed("train", *options, "--out", run)
    assert files_of(run) == before

    test = {"features": "features/test.npy", "images": "images/test"}[name]
    succeed("predict", run, test, "--top-k", 3, "--out", tmp_path / "predicted.csv")
    rows = [[*row.values()] for row in rows_of(tmp_path / "predicted.csv")]
    chances = [[float(row[row.index(kind) + 1]) for kind in CLASSES] for row in rows]
    np.testing.assert_allclose(chances, expected["test"], atol=0.03)  # A CPU may predict in bfloat16.

    np.save(
        tmp_path / "outputs.npy", np.eye(3)[[CLASSES.index(r["label"]) for r in rows_of(run / "labels.csv")]]
    )
    files = "--labels", run / "labels.csv", "--mask", run / "advice.csv", "--classes", "features/classes.txt"
    succeed("audit", "--logits", tmp_path / "outputs.npy", *files, "--out", tmp_path)
    audited = [
        {(r["sample"], r["given"]) for r in rows_of(each / "suspects.csv")} for each in (tmp_path, run)
    ]
    assert audited[0] == audited[1]

    assert "with 3 of its classes" in succeed(
        "train", name, "--init", run, "--epochs", 1, "--no-cross-validate", "--out", tmp_path / "on"
    )


@pytest.mark.parametrize("name", EXPECTED["stopped"])
def test_a_stopped_run_ends_about_as_it_would_have(name):
    run, expected = Path("stopped", name), EXPECTED["stopped"][name]
    begun = (run / "checkpoint.pt").exists()
    printed = succeed("train", *expected["options"].split(), "--no-cross-validate", "--out", run)
    assert ("continuing from step 8 of 16" in printed) == begun
    metrics = metrics_of(run)
    assert metrics["settings"].items() >= expected["settings"].items()
    assert metrics["train_size"] == expected["train_size"]
    assert metrics["history"][: 2 * begun] == expected["history"][: 2 * begun]
    assert metrics["history"][-1] == pytest.approx(expected["history"][-1], abs=0.05)


def test_every_name_parameter_and_option_is_still_there():
    then, now, broken = json.loads((STORED / "interface_0_1_0.json").read_text()), describe(), {}
    del then["Findings"], then["Task.from_settings"]  # The docs gave users no call of these.
    # With no default, it is still on, but in a run that goes on from one with --no-flip.
    then["masking-fast train"] = then["masking-fast train"].replace("flip=True", "flip=None")
    for name, listed in then.items():
        old, new = listed.split(), now.get(name, "gone").split()
        by_place = [each for each in old if each[0] not in "*-"]
        needed = [each for each in new if "=" not in each]
        if new[: len(by_place)] != by_place or not {*needed} <= {*old} <= {*new}:
            broken[name] = old, new
    assert broken == {}
