"""`masking_loss` takes what `F.cross_entropy` takes, and equals it on the identity mask."""

import pytest
import torch
from kit import masks, oracle
from kit.compare import check

import masking_fast as mf

IDENTITY = mf.Mask.identity(13)
OPTIONS = {
    "plain": {},
    "weighted": {"weighted": True, "ignored": 0.3},
    "smoothed": {"weighted": True, "ignored": 0.3, "label_smoothing": 0.2},
    "soft": {"soft": True},
    "soft-smoothed": {"soft": True, "weighted": True, "label_smoothing": 0.2},
}


def check_each_reduction(problem):
    for reduction in ["none", "sum", "mean"]:
        options = {"reduction": reduction, "structure_weight": 0.0}
        check(mf.masking_loss, problem | options, truth=oracle.cross_entropy)


@pytest.mark.parametrize("positions", [(), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("options", OPTIONS)
def test_batches(draw, options, positions):
    check_each_reduction(draw(IDENTITY, 7, positions=positions, **OPTIONS[options]))


@pytest.mark.parametrize("options", OPTIONS)
def test_unbatched(draw, options):
    problem = draw(IDENTITY, 1, **OPTIONS[options] | {"ignored": 0.0})
    check_each_reduction(problem | {"logits": problem["logits"][0], "target": problem["target"][0]})


@pytest.mark.parametrize("options", OPTIONS)
def test_an_empty_batch(draw, options):
    check_each_reduction(draw(IDENTITY, 0, **OPTIONS[options]))


@pytest.mark.parametrize("ignore_index", [0, 5, -1, 255])
def test_another_ignore_index(draw, ignore_index):
    check_each_reduction(draw(IDENTITY, 30, ignored=0.3, ignore_index=ignore_index))


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_all_targets_ignored(draw, label_smoothing):
    problem = draw(mf.Mask.tridiagonal(13), 7, ignored=1.0, label_smoothing=label_smoothing)
    for reduction in ["none", "sum", "mean"]:
        results = check(mf.masking_loss, problem | {"reduction": reduction})
        value = results.pop("value")
        assert value.isnan() if reduction == "mean" else not value.any()
        assert not any(gradient.any() for gradient in results.values())


def test_unnormalised_soft_targets(draw):
    problem = draw(IDENTITY, 7, soft=True, label_smoothing=0.1)
    problem["target"] *= torch.arange(7).to(problem["target"])[:, None] / 2
    check_each_reduction(problem)


def test_byte_targets(draw):
    problem = draw(IDENTITY, 7)
    check_each_reduction(problem | {"target": problem["target"].byte()})


def test_classes_of_zero_weight(draw):
    problem = draw(IDENTITY, 30, weighted=True)
    problem["weight"][::2] = 0
    check_each_reduction(problem)


@pytest.mark.parametrize("per_sample", [False, True])
def test_positions_are_rows_that_share_their_sample_s_transition(draw, soft, per_sample):
    def flattened(logits, target, transition_logits, **rest):
        def rows(tensor):
            return tensor.movedim(1, -1).flatten(0, 2)

        theta = transition_logits.repeat_interleave(6, 0) if per_sample else transition_logits
        target = rows(target) if soft else target.flatten()
        return mf.masking_loss(rows(logits), target, theta, **rest).view(4, 2, 3)

    problem = draw(masks.ladder(9), 4, positions=(2, 3), soft=soft, per_sample=per_sample, reduction="none")
    check(mf.masking_loss, problem, truth=flattened)
