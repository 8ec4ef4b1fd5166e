"""A loss module's step on both sides of each boundary where the CPU changes its kernel or its tiling."""

import math

import pytest
import torch
from kit import masks, problems
from kit.backends import threads
from kit.compare import assert_same_bits
from kit.modules import batch_of, check_module, check_votes, criterion_on, job_of

import masking_fast as mf

FORMS = ["hard", "smoothed", "mixup", "soft", "pixels"]
MASKS = {
    "full": mf.Mask.full,
    "block": lambda classes: mf.Mask.block(classes, 11),
    "ragged": lambda classes: mf.Mask.column(classes, [1]) | masks.scattered_groups(classes, 3),
}


@pytest.fixture(autouse=True)
def only_on_the_cpu_kernels(backend):
    if backend.name != "cpu":
        pytest.skip("these are the boundaries of csrc/cpu")


def gradient(criterion, logits, target, factor):
    leaf = logits.detach().requires_grad_()
    return torch.autograd.grad(criterion(leaf, target) * factor, leaf)[0]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("classes", "family", "dtype"),
    [
        (2, "full", torch.bfloat16),
        (8, "full", torch.float32),
        (48, "ragged", torch.float16),
        (49, "full", torch.float32),
        (66, "block", torch.bfloat16),
        (131, "full", torch.bfloat16),
        (259, "ragged", torch.float32),
        (2300, "ragged", torch.float16),
    ],
    ids=str,
)
def test_the_loss_its_gradient_and_its_votes(backend, classes, family, dtype, form):
    mask = MASKS[family](classes)
    logits, target, options = batch_of(form, mask, 21, dtype=dtype)
    target[1] = target[1] if target.is_floating_point() else 1
    for weight in (options["weight"], None):
        criterion = criterion_on(mask, **options | {"weight": weight}).eval()
        guessed = [gradient(criterion, logits, target, 0.75) for _ in range(3)]  # wrong first, and right last
        assert_same_bits(guessed[0], guessed[-1])
        check_module(criterion, logits, target)
    job = job_of(form, mask, "cpu", rows=21)
    job.logits.round_().clamp_(max=1)  # so that the top class ties within a block and between blocks
    job.logits[0, 1] = math.nan
    job.logits[2, : classes * 2 // 3] -= 9
    check_votes(backend, job)


@pytest.mark.parametrize("labels", [0, 1, 4, 5])
def test_soft_rows_with_few_labels(backend, labels):
    mask = MASKS["ragged"](70)
    job = job_of("mixup", mask, "cpu", rows=19)
    job.target[3] = 0
    job.target[3, 70 - labels :] = torch.tensor([0.5, -0.25, 2.0, 2.0, 1.0])[:labels]
    check_module(criterion_on(mask, reduction="none").eval(), job.logits, job.target)
    check_votes(backend, job)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [7, 70])
def test_images_of_several_strips_on_several_threads(classes, dtype):
    mask = MASKS["ragged"](classes)
    problem = problems.draw(mask, 3, positions=(23, 47), dtype=dtype, ignored=0.2)
    for reduction in ("mean", "none"):
        with threads(3):
            check_module(criterion_on(mask, reduction=reduction).eval(), problem["logits"], problem["target"])


@pytest.mark.parametrize("form", ["hard", "smoothed", "mixup"])
@pytest.mark.parametrize(("rows", "classes"), [(9001, 5), (301, 300), (3, 70_001)])
def test_rows_on_several_threads(backend, rows, classes, form):
    mask = mf.Mask.column(classes, [1])
    job = job_of(form, mask, "cpu", rows=rows)
    criterion = criterion_on(mask, label_smoothing=job.options.smoothing).eval()
    with threads(2):
        check_module(criterion, job.logits, job.target)
        check_votes(backend, job)


@pytest.mark.parametrize("form", ["hard", "mixup"])
def test_a_nan_from_above_stays_a_nan_in_bfloat16(form):
    mask = MASKS["ragged"](70)
    logits, target, _ = batch_of(form, mask, dtype=torch.bfloat16)
    all_bits_set = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)
    found = gradient(criterion_on(mask).eval(), logits, target, all_bits_set)
    assert found[target != -100 if form == "hard" else ...].isnan().all()
