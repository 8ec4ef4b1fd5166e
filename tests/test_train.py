"""The trainer, on images of plain colours that any network can tell apart."""

import csv
import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from rich.progress import Progress
from safetensors.torch import load_file

from masking_fast.data.dataset import Dataset, Split
from masking_fast.data.errors import InputError
from masking_fast.train import hardware, methods, outputs
from masking_fast.train.experiment import Experiment
from masking_fast.train.models import ModelCard
from masking_fast.train.recipe import build_schedule, choose_recipe
from masking_fast.train.settings import Settings
from masking_fast.train.weights import load_classifier, save_classifier


def colours(count=120, side=8, classes=("red", "green", "blue")):
    def split(size):
        labels = torch.arange(size) % 3
        images = [
            np.broadcast_to(255 * np.eye(3, dtype=np.uint8)[label], (side, side, 3)) for label in labels
        ]
        return Split([f"image {index}" for index in range(size)], images, labels)

    return Dataset("colours", list(classes), split(count), split(9))


def run(dataset=None, **settings):
    experiment = Experiment(dataset or colours(), Settings(**{"epochs": 1, "batch_size": 30, **settings}))
    return experiment.run(Progress(disable=True), log_epochs=False)


def same_weights(first, second):
    pairs = zip(first.model.state_dict().values(), second.model.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def test_the_oracle_keeps_the_true_transition():
    oracle, noisy = (run(method=name, noise="tridiagonal") for name in ("oracle", "noisy"))
    assert oracle.metrics["transition_error"] == pytest.approx(0, abs=1e-6)
    assert noisy.metrics["transition_error"] == pytest.approx(
        1 - oracle.transition.to_dense().diag().mean().item()
    )


def test_methods_share_the_noise_and_clean_ignores_it():
    noisy, masking, clean = (run(method=name, noise="tridiagonal") for name in ("noisy", "masking", "clean"))
    true = colours().train.labels
    assert torch.equal(noisy.labels, masking.labels)
    assert noisy.metrics["labels_changed"] == pytest.approx(int((noisy.labels != true).sum()) / 120)
    assert 0.3 < noisy.metrics["labels_changed"] < 0.6
    assert (clean.metrics["labels_changed"], clean.metrics["test_accuracy"]) == (0, 1)
    assert same_weights(clean, run(method="noisy"))
    assert torch.equal(noisy.transition.to_dense(), torch.eye(3))
    assert noisy.metrics["backend"] == "torch"


def test_the_seed_fixes_the_run():
    first = run(noise="tridiagonal", seed=1)
    assert same_weights(first, run(noise="tridiagonal", seed=1))
    assert not same_weights(first, run(noise="tridiagonal", seed=2))


def test_a_named_mask_overrules_that_of_the_noise():
    assert run(noise="tridiagonal").transition.support.nnz == 7
    assert run(noise="tridiagonal", mask="full").transition.support.nnz == 9


def test_a_last_batch_of_one_is_trained_on():
    metrics = run(colours(count=31), method="noisy", epochs=3).metrics
    assert (metrics["train_size"], metrics["test_accuracy"]) == (31, 1)


NEW_METHOD = """
from masking_fast.train.methods.noisy import Noisy

class Constant(Noisy):
    steps = 0

    def forward(self, logits, labels):
        return 0 * logits.sum() + 7

    def after_step(self):
        Constant.steps += 1

METHOD = Constant
"""


def test_a_new_method_is_one_new_file(tmp_path, monkeypatch):
    (tmp_path / "always_seven.py").write_text(NEW_METHOD)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    assert "always-seven" in methods.method_names()
    assert run(method="always-seven", epochs=2).metrics["history"][1]["train_loss"] == 7
    assert sys.modules.pop(f"{methods.__name__}.always_seven").METHOD.steps == 8


@pytest.mark.parametrize(
    ("side", "settings", "expected"),
    [
        (32, {}, ("small-cnn", 32, 128, "sgd", 0.1)),
        (500, {}, ("resnet18", 224, 32, "adamw", 1e-3)),
        (500, {"image_size": 48}, ("small-cnn", 48, 128, "sgd", 0.1)),
        (32, {"model": "resnet50"}, ("resnet50", 32, 128, "adamw", 1e-3)),
        (32, {"pretrained": True}, ("resnet18", 224, 32, "adamw", 3e-4)),
        (32, {"model": "vit_tiny_patch16_224"}, ("vit_tiny_patch16_224", 224, 32, "adamw", 1e-3)),
        (32, {"batch_size": 7, "learning_rate": 0.5}, ("small-cnn", 32, 7, "sgd", 0.5)),
    ],
)
def test_the_recipe_follows_data_and_model(side, settings, expected):
    recipe = choose_recipe(colours(count=5000, side=side), Settings(**settings))
    chosen = (recipe.model, recipe.image_size, recipe.batch_size, recipe.optimizer, recipe.learning_rate)
    assert chosen == expected


@pytest.mark.parametrize(("pretrained", "head_rate"), [(False, 1), (True, 10)])
def test_only_a_new_head_learns_faster_and_only_weights_decay(pretrained, head_rate):
    recipe = choose_recipe(colours(), Settings(model="test_resnet", pretrained=pretrained, learning_rate=1))
    model = timm.create_model("test_resnet")
    groups = recipe.build_optimizer(model).param_groups
    rates = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    assert len(rates) == len(list(model.parameters()))
    assert (rates[model.fc.weight], rates[model.fc.bias]) == ((head_rate, 0.05), (head_rate, 0))
    assert (rates[model.layer1[0].conv1.weight], rates[model.bn1.weight]) == ((1, 0.05), (1, 0))


@pytest.mark.parametrize("steps", [1, 2, 7, 100])
def test_the_schedule_peaks_once_and_wastes_no_step(steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    schedule = build_schedule(optimizer, steps)
    rates = []
    for _ in range(steps):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert rates.index(1) == math.ceil(0.15 * steps) - 1
    assert 0 < min(rates) <= max(rates) == 1
    assert schedule.get_last_lr() == [0]


@pytest.mark.parametrize(("capabilities", "expected"), [({"avx2": True}, False), ({"amx_bf16": True}, True)])
def test_bfloat16_needs_hardware_for_it(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert hardware.has_bfloat16_units(torch.device("cpu")) == expected


def test_pixels_are_normalised_per_channel():
    card = ModelCard("small-cnn", ["a", "b"], 2, mean=[0.0, 0.2, 1.0], std=[1.0, 0.5, 0.25])
    inputs = card.normalise(torch.tensor([255, 102, 0], dtype=torch.uint8).repeat(1, 2, 2, 1))
    torch.testing.assert_close(inputs, torch.tensor([1, 0.4, -4]).view(1, 3, 1, 1).expand(1, 3, 2, 2))


@pytest.mark.parametrize("model", ["small-cnn", "test_resnet", "test_vit"])
def test_a_saved_classifier_reloads(tmp_path, model):
    result = run(method="noisy", model=model, image_size=32)
    save_classifier(result.model, result.card, tmp_path / "model.safetensors")
    loaded, card = load_classifier(tmp_path / "model.safetensors")
    assert card == result.card
    inputs = card.normalise(torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8))
    torch.testing.assert_close(loaded(inputs), result.model.cpu()(inputs), atol=1e-4, rtol=1e-4)
    if model == "test_resnet":
        timm.create_model(model, num_classes=3).load_state_dict(load_file(tmp_path / "model.safetensors"))


def test_pretrained_weights_are_loaded_only_on_request(tmp_path):
    published = timm.create_model("test_resnet")
    timm.models.save_for_hf(published, tmp_path, safe_serialization=True)
    settings = Settings(method="noisy", model=f"local-dir:{tmp_path}", seed=123)
    for pretrained in (False, True):
        model = Experiment(colours(), replace(settings, pretrained=pretrained)).model
        assert torch.equal(model.layer1[0].conv1.weight, published.layer1[0].conv1.weight) == pretrained
        assert model.fc.out_features == 3


def test_names_are_not_formulas_in_a_spreadsheet(tmp_path):
    outputs.save(run(colours(classes=["=1+1", "'tis", 'a, "é"']), method="noisy"), tmp_path)
    written = ["'=1+1", "''tis", 'a, "é"']
    for name, column in (("transition.csv", "true"), ("labels.csv", "label")):
        with open(tmp_path / name, encoding="utf-8", newline="") as file:
            assert [row[column] for row in csv.DictReader(file)][:3] == written


def test_a_folder_takes_one_run_at_a_time(tmp_path):
    with outputs.claim(tmp_path), pytest.raises(InputError, match="another run"), outputs.claim(tmp_path):
        pass


def test_a_failed_save_leaves_the_folder_free(tmp_path):
    result = run(method="noisy")
    result.metrics["unwritable"] = object()
    with pytest.raises(TypeError), outputs.claim(tmp_path):
        outputs.save(result, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}
    with outputs.claim(tmp_path):
        pass
