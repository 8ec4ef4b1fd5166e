"""Checked labels: the share of wrong labels, the calibrated scores, and the rows to check."""

import numpy as np
import pytest
import torch
from kit.audits import simulate
from kit.errors import raises_naming

import masking_fast as mf
from masking_fast.audit.findings import examine
from masking_fast.audit.shortlist import shortlist
from masking_fast.data.noise import corrupt, named_noise

COUNT, NAMES = 2000, list("abcde")
NOISE = mf.Transition.from_dense(0.85 * torch.eye(5) + 0.15 * torch.eye(5).roll(1, 1))
_, OUTPUTS, GIVEN, TRUE = simulate(NOISE, COUNT)
# A rule has mislabelled a part of class 0 in a way that follows the input, so the model agrees with it.
TRUE = TRUE.where((TRUE != 1) | (torch.arange(COUNT) % 3 == 0), 0)
WRONG = GIVEN != TRUE
SHARE = float(WRONG.double().mean())
OTHER = OUTPUTS.log() + 0.5 * torch.randn(COUNT, 5, generator=torch.Generator().manual_seed(1))
UNCHECKED = mf.audit_labels(OUTPUTS, GIVEN)


def only(rows, true=TRUE):
    return torch.full_like(true, -100).index_put((rows,), true[rows])


def audit(rows):
    return mf.audit_labels(OUTPUTS, GIVEN, checked=only(rows))


def shuffled(seed):
    return torch.randperm(COUNT, generator=torch.Generator().manual_seed(seed))


def holds(share):
    return share.low <= SHARE <= share.high


def test_the_outputs_alone_give_no_upper_bound_and_accuse_no_clean_labels():
    share = UNCHECKED.wrong_share
    assert 0 < share.low < share.estimate < SHARE - 0.05
    assert share.high == 1
    of_true, _, _, true = simulate(NOISE, COUNT)
    assert mf.audit_labels(of_true, true).wrong_share.low == 0
    assert mf.audit_labels(torch.full((COUNT, 50), -1.0), true).wrong_share.low == 0


@pytest.mark.parametrize("way", ["random", "to_check", "another model's", "random and top"])
def test_the_interval_holds_and_the_estimate_has_no_bias(way):
    shares = []
    for order in map(shuffled, range(30)):  # Rows in another order are another draw of `to_check`.
        outputs, given = OUTPUTS[order], GIVEN[order]
        if way.startswith("random"):
            top = order.argsort()[UNCHECKED.suspects[: 100 * (way != "random")]]
            rows = torch.cat([torch.arange(200), top])
        else:
            rows = mf.audit_labels(outputs if way == "to_check" else OTHER[order], given).to_check(200)
        shares.append(mf.audit_labels(outputs, given, checked=only(rows, TRUE[order])).wrong_share)
    assert sum(map(holds, shares)) >= 26  # A true 95% interval falls short of this in 2% of such sets.
    assert np.median([share.high - (share.low_if_random or share.low) for share in shares]) < 0.14
    assert np.median([share.high - share.low for share in shares]) < 0.2
    assert np.median([share.estimate for share in shares]) == pytest.approx(SHARE, abs=0.02)


def test_corrections_among_random_rows_do_not_lift_the_interval_off_the_truth():
    weak = OUTPUTS.log() + 8 * torch.randn(COUNT, 5, generator=torch.Generator().manual_seed(2))
    shares = []
    for order in map(shuffled, range(15)):
        rows = torch.cat([order[:200], order[WRONG[order]][-40:]])
        shares.append(mf.audit_labels(weak, GIVEN, checked=only(rows)).wrong_share)
    assert sum(map(holds, shares)) >= 13
    misled = [share for share in shares if share.sampled and share.low_if_random > SHARE]
    assert len(misled) >= 5  # Nothing in these rows shows how they were picked.
    assert "no corrections were added" in str(misled[0])


@pytest.mark.parametrize(
    "rows",
    [
        UNCHECKED.suspects[:200],
        UNCHECKED.suspects[:1500],
        UNCHECKED.suspects[-200:],
        mf.audit_labels(OTHER, GIVEN).suspects[:400],
        WRONG.nonzero()[:200, 0],
        UNCHECKED.to_check(400)[WRONG[UNCHECKED.to_check(400)]],
        (~WRONG).nonzero()[:200, 0],
        (GIVEN == 1).nonzero()[:200, 0],
        torch.arange(5),
    ],
    ids=[
        "top",
        "most",
        "bottom",
        "another's top",
        "corrections",
        "corrections of a list",
        "confirmations",
        "one label",
        "few",
    ],
)
def test_rows_that_are_no_random_sample_give_bounds_alone(rows):
    found = audit(rows)
    assert found.wrong_share.sampled == len(found.sample) == 0
    assert holds(found.wrong_share)
    assert found.wrong_share.low >= int(WRONG[rows].sum()) / COUNT
    assert "cannot be taken for a random sample" in str(found.wrong_share)


def test_corrections_beside_a_list_are_left_out_of_the_sample_and_skipped_rows_widen_it():
    listed = UNCHECKED.to_check(200)
    plain, mixed = audit(listed), audit(torch.cat([listed, WRONG.nonzero()[:150, 0]]))
    assert plain.sample.tolist() == listed.tolist()
    assert mixed.wrong_share.estimate == pytest.approx(plain.wrong_share.estimate, abs=0.015)
    hard = WRONG[listed] & (torch.arange(200) % 2 == 0)
    assert audit(listed[~hard]).wrong_share.high >= plain.wrong_share.estimate


def test_a_model_that_has_trained_on_the_checked_rows_does_not_bias_the_share():
    rows = UNCHECKED.to_check(600)
    memorised = torch.eye(5)[GIVEN.index_put((rows,), TRUE[rows])] * 10 + OUTPUTS
    found = examine(
        shortlist(memorised, GIVEN), mf.Mask.identity(5), None, False, checked=only(rows), seen=True
    )
    assert found.wrong_share.sampled > 200
    assert found.wrong_share.estimate == pytest.approx(SHARE, abs=0.07)


def test_checked_rows_calibrate_the_scores_and_mend_the_transition():
    rows = UNCHECKED.to_check(400)
    found, rest = audit(rows), only(rows) < 0
    assert torch.equal(found.score[rows], WRONG[rows].double())
    assert torch.equal(found.suggested[rows][WRONG[rows]], TRUE[rows][WRONG[rows]])
    assert float(found.score.mean()) == pytest.approx(found.wrong_share.estimate, abs=1e-3)
    before, after = (((each.score - WRONG.double())[rest] ** 2).mean() for each in (UNCHECKED, found))
    assert after < 0.7 * before
    flip = float((GIVEN[TRUE == 0] == 1).double().mean())
    assert UNCHECKED.transition.to_dense()[0, 1] < flip - 0.15
    assert float(found.transition.to_dense()[0, 1]) == pytest.approx(flip, abs=0.1)


def test_to_check_favours_doubt_and_goes_on_where_it_stopped():
    rows = UNCHECKED.to_check(400)
    assert torch.equal(audit(rows[:150]).to_check(250), rows[150:])
    doubt = -(UNCHECKED.score - 0.5).abs()
    assert (doubt[rows] > doubt.median()).double().mean() > 0.58
    assert len(UNCHECKED.to_check(10**6).unique()) == COUNT
    with raises_naming(ValueError, "n must", "-1"):
        UNCHECKED.to_check(-1)


def test_all_rows_checked_give_the_share_exactly():
    found = audit(torch.arange(COUNT))
    assert found.wrong_share.low == found.wrong_share.high == pytest.approx(SHARE)
    assert len(found.to_check()) == 0


def test_many_classes_and_few_checked_rows():
    noise = named_noise("block", [*map(str, range(500))])
    _, outputs, _, true = simulate(noise, COUNT, margin=6.0)
    given = corrupt(true, noise, 0)
    found = mf.audit_labels(outputs, given, checked=only(torch.arange(300), true))
    assert found.wrong_share.estimate == pytest.approx(float((given != true).double().mean()), abs=0.08)


def test_every_way_to_write_a_blank():
    numbers = only(torch.arange(200))
    names = [NAMES[number] if number >= 0 else None for number in numbers]
    for checked in (
        numbers.double().where(numbers >= 0, torch.nan),
        [None if number < 0 else number for number in numbers.tolist()],
        np.ma.masked_less(numbers.numpy(), 0),
        names,
        [name or float("nan") for name in names],
        np.array([name or "" for name in names]),
    ):
        assert torch.equal(mf.audit_labels(OUTPUTS, GIVEN, classes=NAMES, checked=checked).checked, numbers)


def test_padding_is_neither_offered_nor_counted():
    kept, checked = torch.arange(COUNT) % 4 > 0, only(torch.arange(400))
    padded = GIVEN.where(kept, -100).view(-1, 10)
    found = mf.audit_labels(OUTPUTS.view(-1, 10, 5), padded, checked=checked.view(-1, 10))
    expected = mf.audit_labels(OUTPUTS[kept], GIVEN[kept], checked=checked[kept])
    assert found.wrong_share == expected.wrong_share
    assert torch.equal(found.to_check(), kept.nonzero()[expected.to_check(), 0])


@pytest.mark.parametrize(
    ("checked", "words"),
    [(TRUE[1:], ["checked", "1,999"]), (TRUE - 1, ["checked", "-1"]), (["z"] * COUNT, ["'z'", "classes"])],
)
def test_bad_checked_labels(checked, words):
    with raises_naming(ValueError, *words):
        mf.audit_labels(OUTPUTS, GIVEN, classes=NAMES, checked=checked)
