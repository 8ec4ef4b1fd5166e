"""States that a release has saved keep opening. Each format version has one here, as it was written."""

from pathlib import Path

import pytest
import torch
from kit.training import distance, learned, noisy_batch, samples_seen, step

import masking_fast as mf

VERSION_1 = {
    "counts": torch.tensor([19.98027, 9.990133, 9.990133, 1.330773, 39.99013, 40.0]),
    "prior": torch.tensor([0.9090909, 0.09090909, 1.0]),
    "least_tilt": torch.tensor([0.125, 1e-06]),
    "prior_leak": torch.tensor(0.02),
    "odds": torch.tensor([47.85149, 16.61925, 54.12818]),
    "leak": torch.tensor(0.02379291),
    "_extra_state": torch.tensor(
        list(bytes.fromhex("01c89222191436cd0ddc632918d05abe0700000000000000000000000000000000")),
        dtype=torch.uint8,
    ),
}


def test_version_1():
    criterion = mf.MaskingLoss(mf.Mask.from_pairs([(0, 1)], 2))
    criterion.load_state_dict(VERSION_1)
    assert criterion.transition().values.tolist() == pytest.approx([0.7422202, 0.2577798, 0.0, 1.0])
    assert criterion.transition().leak == pytest.approx(0.02379291)


def saved_by_version_1(name):
    """After 4,500 samples, 30% of whose a's were labelled b, and of whose b's c."""
    return torch.load(Path(__file__).parent / "stored" / "losses_version_1.pt", weights_only=False)[name]


@pytest.mark.parametrize("whole", [False, True], ids=["state_dict", "pickle"])
@pytest.mark.parametrize("name", ["loss", "wide", "head", "fixed"])
def test_version_1_goes_on_from_what_it_had_learned(name, whole):
    saved = saved_by_version_1(name)
    criterion, expected = saved["module"], saved["transition"]
    if not whole:
        mask = mf.Mask.from_pairs([(0, 1), (1, 2)], list("abc"))
        criterion = (
            mf.LinearMaskingLoss(3, mask) if name == "head" else mf.MaskingLoss(mask, learn=name != "fixed")
        )
        criterion.load_state_dict(saved["state"])
    torch.testing.assert_close(learned(criterion), expected)
    for seed in range(8):
        step(criterion, *noisy_batch(expected, 16, seed=seed))
    assert distance(learned(criterion), expected) < 0.02
    assert samples_seen(criterion) == (0 if name == "fixed" else 4500 + 8 * 16)


def test_version_1_of_another_mask_is_refused():
    with pytest.raises(ValueError, match="another mask"):
        mf.MaskingLoss(mf.Mask.from_pairs([(1, 0)], 2)).load_state_dict(VERSION_1)


def test_version_1_in_a_loader_that_matches_keys_itself_says_what_to_do():
    with pytest.raises(ValueError, match="only load_state_dict can convert it"):
        mf.MaskingLoss(mf.Mask.from_pairs([(0, 1)], 2)).set_extra_state(VERSION_1["_extra_state"])


def test_a_later_version_is_refused():
    stamp = VERSION_1["_extra_state"].clone()
    stamp[0] = 200
    with pytest.raises(ValueError, match="format version 200"):
        mf.MaskingLoss(mf.Mask.from_pairs([(0, 1)], 2)).load_state_dict(VERSION_1 | {"_extra_state": stamp})
