"""`Transition`: a sparse row-stochastic matrix and a leak."""

import numpy as np
import pytest
import torch
from kit.errors import raises_naming
from kit.training import distance, learned, true_transition

import masking_fast as mf

MASK = mf.Mask.column(6, [2])
TRUTH = true_transition(MASK)
VALUES = TRUTH[MASK.to_dense()]


@pytest.mark.parametrize("container", [torch.as_tensor, torch.Tensor.numpy, torch.Tensor.tolist])
def test_from_dense_keeps_the_cells_that_are_not_zero(container):
    transition = mf.Transition.from_dense(container(TRUTH))
    assert transition.support == MASK
    torch.testing.assert_close(transition.values, VALUES)
    torch.testing.assert_close(transition.to_dense(), TRUTH)


def test_the_leak_spreads_over_every_label():
    torch.testing.assert_close(mf.Transition(MASK, VALUES, 0.3).to_dense(), 0.7 * TRUTH + 0.05)


def test_a_matrix_copied_from_print_is_normalised():
    dense = mf.Transition.from_dense([[0.333] * 3] * 3).to_dense()
    torch.testing.assert_close(dense, torch.full((3, 3), 1 / 3))


def test_a_transition_can_be_fixed_in_a_loss_on_a_wider_support():
    transition = mf.Transition(MASK, VALUES, 0.3)
    criterion = mf.MaskingLoss(mf.Mask.full(6), transition=transition, learn=False)
    torch.testing.assert_close(learned(criterion), transition.to_dense())


def test_distance_is_the_mean_total_variation_of_the_dense_forms():
    a, b = mf.Transition(MASK, VALUES, 0.3), mf.Transition.from_dense(true_transition(mf.Mask.tridiagonal(6)))
    assert a.distance(b) == pytest.approx(distance(a.to_dense(), b.to_dense()), abs=1e-6)


def test_bad_input():
    with raises_naming(ValueError, "values", "11", "10"):
        mf.Transition(MASK, VALUES[1:])
    with raises_naming(ValueError, "leak", "1.5"):
        mf.Transition(MASK, VALUES, 1.5)
    with raises_naming(ValueError, "transition", "5, 6"):
        mf.Transition.from_dense(TRUTH[1:])


def test_it_carries_over_to_a_narrower_mask_and_to_other_classes():
    rows = torch.tensor([[0.5, 0.3, 0.2], [0, 1, 0], [0.4, 0, 0.6]])
    mask = mf.Mask.from_dense(rows > 0, ["a", "b", "c"])
    old = mf.Transition(mask, rows[rows > 0], leak=0.1)

    def rates(new):
        assert new.leak == 0.1
        return mf.Transition(new.support, new.values).to_dense()

    narrower = old.carried_to(mf.Mask.from_pairs([(0, 1), (1, 2)], 3))
    torch.testing.assert_close(rates(narrower), torch.tensor([[0.7, 0.3, 0], [0, 1, 0], [0, 0, 1]]))
    renamed = old.carried_to(["c", "new", "a"])
    assert renamed.support == mf.Mask.from_pairs([("a", "c"), ("c", "a")], ["c", "new", "a"])
    torch.testing.assert_close(rates(renamed), torch.tensor([[0.6, 0, 0.4], [0, 1, 0], [0.2, 0, 0.8]]))
    torch.testing.assert_close(rates(old.carried_to(4)), torch.block_diag(rows, torch.ones(1, 1)))


def test_it_loads_with_weights_only_bit_for_bit(tmp_path):
    mask = mf.Mask.full(list(np.array(list("abcdefghijklmnopqrst"))))
    saved = mf.Transition(mask, true_transition(mask).flatten(), 0.1)
    torch.save(saved, tmp_path / "saved.pt")
    loaded = torch.load(tmp_path / "saved.pt", weights_only=True)
    assert (loaded.support, loaded.leak, loaded.values.tolist()) == (mask, 0.1, saved.values.tolist())


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        (("Mask", torch.tensor([[0, 6]]), 6), "range"),
        (("Transition", MASK, 2 * VALUES, 0), "sum"),
        (("Transition", VALUES, VALUES, 0), "must be a Mask"),
        (("backend",), "neither"),
    ],
)
def test_a_damaged_file_is_refused(fields, word, tmp_path, monkeypatch):
    monkeypatch.setattr(mf.Transition, "__reduce__", lambda _: (MASK.__reduce__()[0], fields))
    torch.save(mf.Transition(MASK, VALUES), tmp_path / "saved.pt")
    with raises_naming(ValueError, word):
        torch.load(tmp_path / "saved.pt", weights_only=True)
