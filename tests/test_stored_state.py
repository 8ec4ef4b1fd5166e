"""States that a release has saved keep opening. Each format version has one here, as it was written."""

import pytest
import torch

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
    assert criterion.transition().values.tolist() == pytest.approx([0.7422202, 0.2577798, 1.0])
    assert criterion.transition().leak == pytest.approx(0.02379291)


def test_a_later_version_is_refused():
    stamp = VERSION_1["_extra_state"].clone()
    stamp[0] = 200
    with pytest.raises(ValueError, match="format version 200"):
        mf.MaskingLoss(mf.Mask.from_pairs([(0, 1)], 2)).load_state_dict(VERSION_1 | {"_extra_state": stamp})
