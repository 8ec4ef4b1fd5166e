"""Each of the paper's methods, against its definition."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kit.trainer import (
    command,
    error_of,
    in_memory,
    loader,
    metrics_of,
    succeed,
    weights_of,
    write_class_folders,
)

from masking_fast.audit.advice import advise_from_trusted
from masking_fast.mask import Mask
from masking_fast.train.anchors import estimate_transition
from masking_fast.train.device_model import Classifier
from masking_fast.train.experiment import Experiment
from masking_fast.train.methods import mean_teacher, method_class, vat
from masking_fast.train.run import _mask_notes, train_in
from masking_fast.train.settings import Settings
from masking_fast.train.task import set_task


def method_for(name, classes=5):
    dataset = in_memory(classes, 1, [f"c{number}" for number in range(classes)])
    torch.manual_seed(0)
    return method_class(name)(set_task(dataset, Settings(noise="tridiagonal")))


def batch(classes=5):
    return torch.randn(16, classes, requires_grad=True), torch.randint(classes, (16,))


def dense_loss(logits, labels, transition):
    """`transition` is `[C, C]` or `[B, C, C]`."""
    return -(logits.softmax(1)[:, None] @ transition)[:, 0].gather(1, labels[:, None]).log().mean()


@pytest.mark.parametrize(("name", "learns"), [("f-correction", False), ("s-adaptation", True)])
def test_a_correction_starts_as_the_estimate_says(name, learns):
    method, estimate = method_for(name), torch.randn(5, 5).log_softmax(1)
    method.start_from(estimate)
    logits, labels = batch()
    loss = method(logits, labels)
    torch.testing.assert_close(loss, dense_loss(logits, labels, estimate.exp()))
    loss.backward()
    for optimizer in method.optimizers(100):
        optimizer.step()
    assert torch.allclose(method.transition().to_dense(), estimate.exp(), atol=1e-6) != learns


def test_the_elbo_has_its_structure_term_on_a_wider_support():
    method, (logits, labels) = method_for("masking-elbo"), batch()
    method.after_step(1)
    with torch.no_grad():
        method.theta.normal_()
    s, mask = method.transition().to_dense(), method.mask.to_dense().float()
    structure = F.binary_cross_entropy_with_logits((s - 0.05) / 0.005, mask, reduction="sum")
    assert structure > 100
    torch.testing.assert_close(method(logits, labels), dense_loss(logits, labels, s) + 1e-3 * structure / 5)


def test_the_gan_has_the_gradients_of_the_papers_dense_form():
    method, (logits, labels) = method_for("masking-gan"), batch()
    inputs = [logits, *(parameter for parameter in method.parameters() if parameter.requires_grad)]
    torch.manual_seed(1)
    fused = torch.autograd.grad(method(logits, labels), inputs)
    torch.manual_seed(1)
    s = method.draw(16).view(16, 5, 5).softmax(2)
    score = method.critic(((s - 0.05) / 0.005).sigmoid().flatten(1)).mean()
    torch.testing.assert_close(fused, torch.autograd.grad(dense_loss(logits, labels, s) - score, inputs))


def test_the_benchmarks_dense_gan_takes_the_same_steps(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.trainer.gan import DenseGan

    fused, (logits, labels) = method_for("masking-gan"), batch()
    torch.manual_seed(0)
    dense, gradients = DenseGan(fused.task), []
    for method in (fused, dense):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(method(logits, labels), (logits, method.output.weight)))
    torch.testing.assert_close(*gradients)


def test_the_gan_starts_with_every_flip_of_the_mask_and_keeps_each_class_its_name():
    """Anchors of neighbouring classes, as they come under tri-diagonal noise, give rows like these."""
    method = method_for("masking-gan")
    method.optimizers(100)
    method.start_from((30 * torch.eye(5)[[0, 0, 2, 4, 4]]).log_softmax(1))
    start = method.transition().to_dense()
    assert start[method.task.mask.to_dense().bool()].min() > 0.15
    assert start.argmax(1).tolist() == [0, 1, 2, 3, 4]
    method.output.bias.detach()[1] += 5
    method.after_step(0.5)
    assert method.transition().to_dense().argmax(1).tolist() == [0, 1, 2, 3, 4]


def test_the_critic_learns_to_score_the_mask_above_the_draws():
    method = method_for("masking-gan")
    method.optimizers(100)

    def lead():
        return (
            method.critic(method.allowed) - method.critic(method.structure(method.draw(64))).mean()
        ).item()

    before = lead()
    for _ in range(10):
        method.after_step(0)
    assert lead() > before + 0.1


@pytest.mark.parametrize("name", ["masking-gan", "masking-elbo"])
def test_a_thousand_classes_keep_a_sparse_support_around_the_mask(name):
    method, (logits, labels) = method_for(name, 1000), batch(1000)
    method(logits, labels).backward()
    method.after_step(0.5)
    support = method.transition().support
    assert method.task.mask.nnz < support.nnz < 12_000
    assert support | method.task.mask == support
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize(("estimate", "rank"), [("anchor", 1), ("percentile", 12)])
def test_each_row_is_the_prediction_for_its_anchor(estimate, rank):
    data = in_memory()
    card = Experiment(data, Settings(method="noisy")).card
    classifier, images = (
        Classifier(card.build(), card, "fp32", batch_size=7),
        loader().pipeline(data.train, 8),
    )
    everything = torch.cat([logits for _, logits in classifier.predictions(images, range(120))]).log_softmax(
        1
    )
    expected = everything[everything.argsort(0, descending=True)[rank - 1]]
    torch.testing.assert_close(estimate_transition(classifier, images, 120, estimate), expected)


@pytest.mark.parametrize(("method", "size"), [("masking-elbo", 100), ("masking-gan", 25)])
def test_the_transition_is_found(tmp_path, method, size):
    """The generator needs more steps: its rate is small, and its start is poor."""
    data = in_memory(3000, 4, classes=list("abcd"), test_count=200)
    settings = Settings(
        method=method, noise="tridiagonal", model="tiny-cnn", epochs=4, batch_size=size, learning_rate=0.01
    )
    metrics = train_in(tmp_path, data, settings, loader())
    assert metrics["transition_error"] < 0.2
    assert metrics["test_accuracy"] > 0.9


def test_a_noisy_run_is_made_or_reused_but_only_if_it_fits(tmp_path):
    options = [write_class_folders(tmp_path / "data"), "--noise", "tridiagonal", "--epochs", 1]
    succeed("train", *options, "--out", tmp_path / "plain", "--method", "noisy", "--mask", "full")
    options += ["--method", "f-correction"]
    succeed("train", *options, "--out", tmp_path / "own")
    assert metrics_of(tmp_path / "own/noisy")["method"] == "noisy"

    options += ["--noisy-run", tmp_path / "plain"]
    assert succeed("train", *options, "--out", tmp_path / "shared").count("epoch 1/1") == 1
    assert not (tmp_path / "shared/noisy").exists()
    torch.testing.assert_close(weights_of(tmp_path / "shared"), weights_of(tmp_path / "own"), rtol=0, atol=0)
    assert "--seed 0, where this command has --seed 1" in error_of(
        command("train", *options, "--out", tmp_path / "other", "--seed", 1)
    )


def prepared(name):
    run = Experiment(in_memory(), Settings(method=name, model="tiny-cnn"))
    classifier = Classifier(run.model, run.card, "fp32", batch_size=16).train()
    run.method.prepare(classifier)
    return (
        run.method,
        classifier,
        torch.randint(256, (2, 16, 8, 8, 3), dtype=torch.uint8),
        torch.arange(16) % 3,
    )


def test_the_mean_teacher_adds_the_distance_between_two_views():
    method, classifier, views, labels = prepared("mean-teacher")
    first, second = map(classifier, views)
    distance = (first.softmax(1) - second.softmax(1)).square().sum(1).mean()
    expected = F.cross_entropy(first, labels) + mean_teacher.WEIGHT * distance
    torch.testing.assert_close(method.loss(classifier, views, labels, 0.5), expected)


def test_vat_finds_a_worse_direction_than_chance_and_leaves_batch_norm_alone():
    method, classifier, views, labels = prepared("vat")
    loss = method.loss(classifier, views, labels, 0.5)
    assert classifier.model[0][2].num_batches_tracked == 1
    logits, inputs = classifier(views[0]), classifier.inputs(views[0])
    moved = classifier.model(inputs + vat.RADIUS * inputs.square().mean().sqrt() * torch.randn_like(inputs))
    chance = F.kl_div(moved.log_softmax(1), logits.softmax(1), reduction="batchmean")
    assert loss - F.cross_entropy(logits, labels) > 10 * chance > 0


def test_after_its_burn_in_the_mentor_drops_the_largest_losses_of_each_label():
    """Label 1 has a high loss in all its samples, and must not be dropped for that."""
    method, labels = method_for("mentornet", 2), torch.tensor([0] * 30 + [1] * 10)
    logits = torch.tensor([[0.0, -3]] * 28 + [[0, 9]] * 2 + [[3, 0]] * 9 + [[9, 0]], requires_grad=True)
    for _ in range(100):
        early = method.loss(lambda pixels: pixels, [logits], labels, 0.1)
    torch.testing.assert_close(early, F.cross_entropy(logits, labels))
    late = method.loss(lambda pixels: pixels, [logits], labels, torch.tensor(0.5))
    assert (torch.autograd.grad(late, logits)[0][:, 0] == 0).nonzero().flatten().tolist() == [28, 29, 39]


def test_the_mentor_goes_on_from_the_one_threshold_of_version_0_1():
    method = method_for("mentornet", 3)
    method.load_state_dict({"threshold": torch.tensor(1.5)})
    assert method.threshold.tolist() == [1.5] * 3


@pytest.mark.parametrize("method", ["masking", "masking-plus"])
def test_a_mask_is_learned_in_the_one_run(tmp_path, method):
    data = in_memory(1800, 4, test_count=90)
    flipped = (data.train.labels == 0) & (torch.arange(1800) % 9 == 0)
    data = replace(data, train=data.train.relabelled(data.train.labels + flipped))
    settings = Settings(method=method, model="tiny-cnn", epochs=3, batch_size=100, learning_rate=0.01)
    assert train_in(tmp_path, data, settings, loader())["test_accuracy"] > 0.95
    assert Mask.from_file(tmp_path / "mask.csv", data.classes) == Mask.from_pairs([("a", "b")], data.classes)
    assert not (tmp_path / "proposal").exists()


@pytest.mark.parametrize("flip_is_allowed", [False, True])
def test_a_run_names_the_flips_that_its_mask_lacks(tmp_path, flip_is_allowed):
    data = in_memory(1800, 4, test_count=90)
    flipped = (data.train.labels == 0) & (torch.arange(1800) % 9 == 0)
    data = replace(data, train=data.train.relabelled(data.train.labels + flipped))
    Mask.from_pairs([("a", "b") if flip_is_allowed else ("b", "a")], data.classes).to_file(tmp_path / "m.csv")
    settings = Settings(
        mask=str(tmp_path / "m.csv"), model="tiny-cnn", epochs=3, batch_size=100, learning_rate=0.01
    )
    said, reader = [], loader()
    reader.progress.console.print = said.append
    assert train_in(tmp_path / "run", data, settings, reader)["test_accuracy"] > 0.95
    assert any("1 flip(s) that the mask lacks: a -> b" in line for line in said) != flip_is_allowed


@pytest.mark.parametrize(("own", "noted"), [(30, True), (60, False)])
def test_a_run_says_when_classes_may_have_exchanged_names(own, noted):
    advice = advise_from_trusted([1] * 100, [1] * own + [2] * (100 - own), 3)
    assert any("1 class(es), such as b" in note for note in _mask_notes(advice, list("abc"), False)) == noted


def test_masking_plus_has_a_mask_proposed_where_not_every_flip_is_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(method_class("masking-plus"), "learns_mask_up_to", 2)
    train_in(
        tmp_path, in_memory(24, 4), Settings(method="masking-plus", model="tiny-cnn", epochs=1), loader()
    )
    assert (tmp_path / "mask.csv").read_bytes() == (tmp_path / "proposal/.mask.csv").read_bytes()
