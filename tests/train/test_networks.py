"""The built-in networks, and the optimiser of the whitened ones."""

import pytest
import timm
import torch
import torch.nn.functional as F
from kit.trainer import in_memory, loader
from sklearn.datasets import load_sample_image
from torch import nn

from masking_fast._base.errors import InputError
from masking_fast.train.device_model import Classifier
from masking_fast.train.experiment import Experiment
from masking_fast.train.models import ModelCard
from masking_fast.train.muon import Muon, orthogonalised
from masking_fast.train.networks import NETWORKS, Whitening, _Map
from masking_fast.train.recipe import choose_recipe
from masking_fast.train.settings import Settings


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_takes_any_size(name):
    model = NETWORKS[name](3)
    for side in (1, 2, 3, 7, 33):
        assert model(torch.randn(2, 3, side, side)).shape == (2, 3)


@pytest.mark.parametrize(("size", "side"), [(8, 6), (1, 4), (3, 6), (8, 4), (16, 6), (7, 4)])
def test_a_map_is_pooled_as_torch_pools_it(size, side):
    maps = torch.randn(2, 3, size, size)
    torch.testing.assert_close(_Map(side)(maps), F.adaptive_avg_pool2d(maps, side))


def test_a_photograph_s_patches_are_whitened():
    photo = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None] / 64
    components = Whitening(2)(photo)[0, :12].flatten(1)
    patches = F.unfold(photo, 2, stride=2)[0]
    largest_to_median = [
        (v := torch.linalg.eigvalsh(x.cov()))[-1] / v.median() for x in (components, patches)
    ]
    assert largest_to_median[0] < 4 < 1000 < largest_to_median[1]


def test_an_update_keeps_the_gradient_s_singular_vectors_and_evens_their_values():
    left, _, right = torch.linalg.svd(torch.randn(4, 9), full_matrices=False)
    found = left.T @ orthogonalised(left * torch.tensor([20, 9, 3, 1]) @ right, torch.float32) @ right.T
    torch.testing.assert_close(found, found.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < found.diag().min() < found.diag().max() < 1.3
    assert not orthogonalised(torch.zeros(4, 9), torch.float32).any()


def test_muon_s_step_does_not_depend_on_the_memory_format_or_the_gradient_s_scale():
    start, grads, ends = torch.randn(4, 3, 3, 3), torch.randn(2, 4, 3, 3, 3), []
    for memory_format, scale in [(torch.contiguous_format, 1), (torch.channels_last, 1000)]:
        weight = nn.Parameter(start.clone(memory_format=memory_format))
        optimizer = Muon([weight], 0.1, 0.6, torch.float32)
        for grad in grads:
            weight.grad = scale * grad.contiguous(memory_format=memory_format)
            optimizer.step()
        ends.append(weight.detach())
    torch.testing.assert_close(*ends)
    assert ((ends[0] - 2 * F.normalize(start, dim=(0, 1, 2, 3))) * grads.sum(0)).sum() < 0


@pytest.mark.parametrize("optimizer", ["muon", "sgd", "adamw"])
def test_the_default_network_learns_with_each_optimizer(optimizer):
    settings = Settings(method="noisy", optimizer=optimizer, epochs=3, batch_size=12)
    assert Experiment(in_memory(blur=10), settings).run(loader()).metrics["test_accuracy"] == 1


@pytest.mark.parametrize(("classes", "scaling"), [(3, 1), (40, 4), (5000, 10)])
def test_muon_gives_a_head_of_many_classes_a_higher_rate_and_less_decay(classes, scaling):
    recipe = choose_recipe(in_memory(), Settings())
    ten, own = (recipe.build_optimizers(NETWORKS["fast-cnn"](n))[1].param_groups[0] for n in (10, classes))
    assert own["lr"] == pytest.approx(ten["lr"] * scaling**0.5)
    assert own["weight_decay"] == pytest.approx(ten["weight_decay"] / scaling)


def test_muon_is_refused_for_other_models():
    with pytest.raises(InputError, match="muon is for fast-cnn and wide-cnn"):
        choose_recipe(in_memory(), Settings(model="tiny-cnn", optimizer="muon"))


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_timm_model_is_rebuilt_with_the_epsilon_that_it_was_trained_with(monkeypatch, pretrained):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *arguments, **options: None)
    settings = Settings(model="fbnetc_100.rmsp_in1k", pretrained=pretrained, image_size=8)
    rebuilt = choose_recipe(in_memory(), settings).card(["a", "b"]).build()
    assert rebuilt.bn1.eps == timm.create_model(settings.model, pretrained=pretrained).bn1.eps


def test_a_model_with_5_d_weights_trains():
    card = ModelCard("lambda_resnet26t", ["a", "b"], 32, [0.5] * 3, [0.25] * 3)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, (4, 30, 30)), nn.Flatten()
    )
    classifier = Classifier(model, card, "fp32", 2).train()
    classifier(torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)).sum().backward()
    assert model[2].weight.grad.any()


@pytest.mark.parametrize(
    ("model", "epochs", "distorts"),
    [("fast-cnn", 10, False), ("fast-cnn", 30, True), ("tiny-cnn", 30, False)],
)
def test_masking_plus_distorts_only_the_student_s_view_in_the_middle_of_a_long_run(model, epochs, distorts):
    run = Experiment(in_memory(), Settings(method="masking-plus", model=model, epochs=epochs))
    classifier, method, seen = Classifier(run.model, run.card, "fp32", 4), run.method, []
    method.epochs = epochs
    method.prepare(classifier)
    pixels = torch.randint(256, (4, 8, 8, 3), dtype=torch.uint8, device=classifier.device)

    def look(_, inputs):
        seen.append(not torch.allclose(inputs[0], classifier.inputs(pixels), atol=1e-3))

    method.plus.teacher.model.register_forward_pre_hook(look)
    for done in (0.1, 0.6, 1.0):
        method.loss(classifier, [pixels, pixels], torch.zeros(4).long().to(pixels.device), done)
    assert seen == [False] * 3
    classifier.model.register_forward_pre_hook(look)
    for done, expected in [(0.1, False), (0.6, distorts), (1.0, False)]:
        seen.clear()
        method.loss(classifier, [pixels, pixels], torch.zeros(4).long().to(pixels.device), done)
        assert seen[0] == expected
