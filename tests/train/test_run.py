"""The trainer, on images that any network can tell apart."""

import csv
import math
import sys
from dataclasses import replace

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit.trainer import in_memory, loader
from safetensors.torch import load_file

from masking_fast._base.errors import InputError
from masking_fast.train import hardware, methods, results
from masking_fast.train.batches import plan_steps
from masking_fast.train.device_model import Classifier
from masking_fast.train.experiment import Experiment
from masking_fast.train.models import ModelCard
from masking_fast.train.recipe import choose_recipe
from masking_fast.train.settings import Settings
from masking_fast.train.weights import load_classifier, serialise_classifier


def run(dataset=None, **settings):
    usual = {"model": "small-cnn", "epochs": 1, "batch_size": 30}
    return Experiment(dataset or in_memory(), Settings(**usual | settings)).run(loader())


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
    true = in_memory().train.labels
    assert torch.equal(noisy.split.labels, masking.split.labels)
    assert noisy.metrics["labels_changed"] == pytest.approx(int((noisy.split.labels != true).sum()) / 120)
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
    assert run(noise="tridiagonal").metrics["settings"]["mask"] == "tridiagonal"
    assert run(noise="tridiagonal", mask="full").metrics["settings"]["mask"] == "full"


def test_a_last_batch_of_one_is_trained_on():
    metrics = run(in_memory(count=31), method="noisy", epochs=3).metrics
    assert (metrics["train_size"], metrics["test_accuracy"]) == (31, 1)


NEW_METHOD = """
from masking_fast.train.methods.noisy import Noisy

class Constant(Noisy):
    steps = 0

    def forward(self, logits, labels):
        return 0 * logits.sum() + 7

    def after_step(self, done):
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
        (32, {}, ("fast-cnn", 32, 156, "muon", 0.066)),
        (32, {"model": "small-cnn"}, ("small-cnn", 32, 128, "sgd", 0.1)),
        (500, {}, ("resnet18", 224, 32, "adamw", 1e-3)),
        (500, {"image_size": 48}, ("fast-cnn", 48, 156, "muon", 0.066)),
        (32, {"model": "resnet50"}, ("resnet50", 32, 128, "adamw", 1e-3)),
        (32, {"pretrained": True}, ("resnet18", 224, 32, "adamw", 3e-4)),
        (32, {"model": "vit_tiny_patch16_224"}, ("vit_tiny_patch16_224", 224, 32, "adamw", 1e-3)),
        (32, {"batch_size": 7, "learning_rate": 0.5}, ("fast-cnn", 32, 7, "muon", 0.5)),
    ],
)
def test_the_recipe_follows_data_and_model(side, settings, expected):
    data = in_memory(count=3, side=side, test_count=1)
    recipe = choose_recipe(replace(data, train=data.train.select([0] * 5000)), Settings(**settings))
    chosen = (recipe.model, recipe.image_size, recipe.batch_size, recipe.optimizer, recipe.learning_rate)
    assert chosen == expected


@pytest.mark.parametrize(("pretrained", "head_rate"), [(False, 1), (True, 10)])
def test_only_a_new_head_learns_faster_and_only_weights_decay(pretrained, head_rate):
    recipe = choose_recipe(in_memory(), Settings(model="test_resnet", pretrained=pretrained, learning_rate=1))
    model = timm.create_model("test_resnet")
    [optimizer] = recipe.build_optimizers(model)
    groups = optimizer.param_groups
    rates = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    assert len(rates) == len(list(model.parameters()))
    assert (rates[model.fc.weight], rates[model.fc.bias]) == ((head_rate, 0.05), (head_rate, 0))
    assert (rates[model.layer1[0].conv1.weight], rates[model.bn1.weight]) == ((1, 0.05), (1, 0))


@pytest.mark.parametrize("steps", [1, 2, 7, 100])
def test_the_schedule_peaks_once_and_wastes_no_step(steps):
    recipe = choose_recipe(in_memory(), Settings())
    rates = [recipe.rate_factor(step, steps, 1) for step in range(steps + 1)]
    assert rates.index(1) == math.ceil(0.15 * steps) - 1
    assert 0 < min(rates[:-1]) <= max(rates) == 1
    assert rates[-1] == 0


def test_the_papers_network_gets_the_papers_optimiser():
    recipe = choose_recipe(in_memory(), Settings(model="paper-cnn", batch_size=128))
    assert (recipe.optimizer, recipe.learning_rate, recipe.momentum) == ("sgd", 0.1, 0)
    rates = [recipe.rate_factor(step, 150_000, 391) for step in (0, 50 * 391 - 1, 50 * 391, 100 * 391)]
    assert rates == pytest.approx([1, 1, 0.1, 0.01])


@pytest.mark.parametrize(
    ("capabilities", "expected"), [({"avx2": True}, "fp32"), ({"amx_bf16": True}, "bf16")]
)
def test_bfloat16_needs_hardware_for_it(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert hardware.default_precision(torch.device("cpu")) == expected


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_each_precision_trains_the_classifier_and_the_method(precision):
    options = {"method": "masking-elbo", "mask": "full", "model": "tiny-cnn", "epochs": 4, "batch_size": 15}
    experiment = Experiment(in_memory(), Settings(precision=precision, **options))
    start, seen = experiment.method.theta.clone(), set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda layer, _, out: (
            seen.add(out.dtype) if isinstance(layer, torch.nn.Conv2d) and layer.training else None
        )
    ):
        result = experiment.run(loader())
    assert seen == {hardware.DTYPES[precision]}
    assert result.metrics["test_accuracy"] == 1
    assert not torch.equal(experiment.method.theta, start)


def test_a_strided_convolution_of_one_pixel_gets_its_gradient():
    card = ModelCard("tiny-cnn", ["a", "b"], 4, [0.5] * 3, [0.25] * 3)
    model, pixels = card.build(), torch.randint(256, (100, 4, 4, 3), dtype=torch.uint8)
    expected = model(card.normalise(pixels))
    classifier = Classifier(model, card, "bf16", 100).train()
    torch.testing.assert_close(model(card.normalise(pixels).to(classifier.device)).cpu(), expected)
    for _ in range(10):
        [gradient] = torch.autograd.grad(classifier(pixels).square().mean(), model[2][0].weight)
        assert gradient[..., 1, 1].any()
        assert not gradient[..., ::2, :].any()  # These taps see only padding.


def test_a_compiled_model_trains_as_the_eager_one():
    graphs = []
    options = {"noise": "tridiagonal", "model": "tiny-cnn", "precision": "fp32"}
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        compiled = run(compile=True, **options)
    assert graphs
    torch.testing.assert_close(compiled.model.state_dict(), run(**options).model.state_dict())


@pytest.mark.parametrize("method", ["noisy", "masking-elbo"])
def test_accumulated_passes_make_the_step_of_one_large_batch(method):
    options = {"method": method, "noise": "tridiagonal", "model": "paper-cnn", "precision": "fp32"}
    whole, parts = (run(in_memory(count=53), **options, batch_size=30 // n, accumulate=n) for n in (1, 3))
    torch.testing.assert_close(parts.model.state_dict(), whole.model.state_dict(), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(parts.transition.values, whole.transition.values, atol=1e-4, rtol=0)


@given(st.integers(8, 90), st.integers(2, 9), st.integers(1, 4), st.integers(1, 4))
def test_every_image_counts_once_and_alike(count, batch_size, accumulate, processes):
    plans = [
        plan_steps(torch.arange(count), batch_size, accumulate, rank, processes) for rank in range(processes)
    ]
    seen = []
    for step in zip(*plans, strict=True):
        passes = [part for parts in zip(*step, strict=True) for part in parts]
        rows = torch.cat([part.rows for part in passes]).tolist()
        assert len(step[0]) <= accumulate
        assert all(2 <= len(part.rows) <= batch_size + 2 for part in passes)
        shares = [part.weight / len(part.rows) / processes for part in passes]
        assert shares == pytest.approx([1 / len(rows)] * len(passes))
        seen += rows
    assert seen == list(range(count))


def test_too_few_images_for_the_processes():
    with pytest.raises(InputError, match="at least 8 images, and there are 7"):
        plan_steps(torch.arange(7), 2, 1, 0, 4)


def test_held_out_labels_decide_nothing():
    data = in_memory()
    wrong = data.test.relabelled((data.test.labels + 1) % 3)
    first, second = (
        run(d, method="noisy", epochs=3) for d in (data, replace(data, test=wrong, validation=data.test))
    )
    assert same_weights(first, second)
    assert (second.metrics["test_accuracy"], second.metrics["validation_accuracy"]) == (0, 1)


def test_pixels_are_normalised_per_channel():
    card = ModelCard("small-cnn", ["a", "b"], 2, mean=[0.0, 0.2, 1.0], std=[1.0, 0.5, 0.25])
    inputs = card.normalise(torch.tensor([255, 102, 0], dtype=torch.uint8).repeat(1, 2, 2, 1))
    torch.testing.assert_close(inputs, torch.tensor([1, 0.4, -4]).view(1, 3, 1, 1).expand(1, 3, 2, 2))


@pytest.mark.parametrize("model", ["fast-cnn", "tiny-cnn", "paper-cnn", "test_resnet", "test_vit"])
def test_a_saved_classifier_reloads(tmp_path, model):
    result = run(method="noisy", model=model, image_size=32)
    (tmp_path / "model.safetensors").write_bytes(serialise_classifier(result.model, result.card))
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
        model = Experiment(in_memory(), replace(settings, pretrained=pretrained)).model
        assert torch.equal(model.layer1[0].conv1.weight, published.layer1[0].conv1.weight) == pretrained
        assert model.fc.out_features == 3


def test_names_are_not_formulas_in_a_spreadsheet(tmp_path):
    results.save(run(in_memory(classes=["=1+1", "'tis", 'a, "é"']), method="noisy"), tmp_path)
    written = ["'=1+1", "''tis", 'a, "é"']
    for name, column in (("transition.csv", "true"), ("labels.csv", "label")):
        with open(tmp_path / name, encoding="utf-8", newline="") as file:
            assert [row[column] for row in csv.DictReader(file)][:3] == written
