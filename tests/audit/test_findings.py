"""The audit in Python: the transition, the advice and the suspects, where the truth is known."""

import numpy as np
import pytest
import torch
from kit.audits import simulate
from kit.errors import raises_naming

import masking_fast as mf
from masking_fast.audit import shortlist, undo
from masking_fast.data.noise import corrupt, named_noise

NAMES = [f"c{number}" for number in range(20)]
NOISE = named_noise("tridiagonal", NAMES)
OF_TRUE, OF_LABELS, GIVEN, TRUE = simulate(NOISE)


def share_wrong_at_the_top(order, given, true):
    return float((given != true)[order[: int((given != true).sum())]].double().mean())


@pytest.mark.parametrize("name", ["tridiagonal", "column", "block"])
@pytest.mark.parametrize("trained_with", ["cross-entropy", "masking"])
def test_it_finds_the_mask_the_transition_and_the_wrong_labels(name, trained_with):
    noise = named_noise(name, NAMES)
    of_true, of_labels, given, true = simulate(noise, 20_000)
    outputs = of_true if trained_with == "masking" else of_labels
    findings = mf.audit_labels(outputs, given, trained_with=trained_with, classes=NAMES)
    assert findings.advice.mask == noise.support
    assert (
        findings.transition.distance(noise) < 0.09
    )  # Sampling 150 labels of a block's row gives about 0.07.
    best = (
        noise.to_dense()[given, given]
        * of_true.gather(1, given[:, None])[:, 0]
        / of_labels.gather(1, given[:, None])[:, 0]
    ).argsort()
    assert (
        share_wrong_at_the_top(findings.suspects, given, true)
        > share_wrong_at_the_top(best, given, true) - 0.04
    )
    top = findings.suspects[:2000]
    assert (findings.suggested[top] == true[top]).double().mean() > 0.9
    assert float(findings.score.mean()) == pytest.approx(float((given != true).double().mean()), abs=0.06)


@pytest.mark.parametrize("rate", [0.3, 0.45])
def test_a_flip_into_a_very_rare_class_is_not_advised_backwards(rate):
    dense = torch.eye(5)
    dense[0, :2] = torch.tensor([1 - rate, rate])
    noise = mf.Transition.from_dense(dense)
    _, outputs, given, _ = simulate(noise, 20_000, margin=4.0, shares=torch.tensor([1, 0.003, 1, 1, 1]))
    findings = mf.audit_labels(outputs, given)
    assert findings.advice.mask == noise.support
    assert findings.transition.distance(noise) < 0.02


@pytest.mark.parametrize(
    "form",
    [torch.log, lambda chances: 100 * chances, lambda chances: chances - 1e-9],
    ids=["with -inf", "percent", "rounded below 0"],
)
def test_other_forms_of_probabilities_that_have_zeros(form):
    chances = torch.nn.functional.normalize(OF_LABELS * (OF_LABELS > 0.01), p=1)
    expected, found = (mf.audit_labels(outputs, GIVEN).score for outputs in (chances, form(chances)))
    assert (found - expected).abs().mean() < 0.002  # Rounding makes and breaks ties among the surest.


@pytest.mark.parametrize("classes", [2, 10, 11, 64, 127, 128, 1000, 1024, 5003])
def test_the_shortlist_is_the_label_and_the_likeliest_other_classes(classes):
    generator = torch.Generator().manual_seed(0)
    logits = torch.rand(50, classes, generator=generator).argsort(1) / 100.0
    labels = torch.cat([logits[:25].argmax(1), torch.randint(classes, (25,), generator=generator)])
    others = logits.scatter(1, labels[:, None], -1).topk(min(classes, 10) - 1).indices
    expected, chances = torch.cat([labels[:, None], others], 1), logits.softmax(1)
    for outputs in (logits - 5, chances):
        before, listed = outputs.clone(), shortlist.shortlist(outputs, labels)
        assert torch.equal(listed.classes.T, expected)
        torch.testing.assert_close(listed.probabilities.T, chances.gather(1, expected))
        assert torch.equal(outputs, before)


def test_clean_labels_get_no_flips_and_few_suspects():
    findings = mf.audit_labels(OF_TRUE, TRUE)
    assert findings.advice.mask == mf.Mask.identity(20)
    assert (findings.score > 0.5).double().mean() < 0.02


def test_classes_with_no_sample_take_no_votes():
    outputs, _, given, _ = simulate(named_noise("tridiagonal", [*map(str, range(3000))]), 500, margin=8.0)
    assert mf.audit_labels(outputs, given, mf.Mask.tridiagonal(3000)).transition.leak < 0.05


def test_ten_samples_a_class_and_no_mask_still_rank_the_wrong_labels_first():
    _, outputs, given, true = simulate(named_noise("block", [*map(str, range(500))]), 5000, margin=6.0)
    assert share_wrong_at_the_top(mf.audit_labels(outputs, given).suspects, given, true) > 0.97


def test_advice_adds_what_the_data_insists_on_and_drops_what_never_happens():
    pairs = [pair for pair in NOISE.support.indices().T.tolist() if pair != [4, 5]]
    mask = mf.Mask.from_pairs([*pairs, (0, 9)], NAMES)
    true = torch.arange(20).repeat(200)
    for advice in (
        mf.audit_labels(*simulate(NOISE, 20_000)[1:3], mask).advice,
        mf.advise_from_trusted(true, corrupt(true, NOISE, 1), mask),
    ):
        cells = advice.cells.indices().T
        assert (cells[advice.add].tolist(), cells[advice.drop].tolist()) == ([[4, 5]], [[0, 9]])
        assert advice.low[advice.add] < 0.3 < advice.high[advice.add]
        assert advice.mask == NOISE.support


def test_a_few_trusted_samples_propose_little_and_drop_nothing():
    assert mf.advise_from_trusted([0, 0, 1], [1, 0, 1], 3).mask == mf.Mask.identity(3)
    assert mf.advise_from_trusted([0, 0, 1], [0, 0, 1], mf.Mask.full(3)).mask == mf.Mask.full(3)


def test_every_form_of_the_outputs_and_any_order_of_the_samples_give_the_same(tmp_path, monkeypatch):
    expected, logits = mf.audit_labels(OF_LABELS, GIVEN).score, OF_LABELS.log() + 5
    np.save(tmp_path / "logits.npy", np.asfortranarray(logits.double()))
    before, order = logits.clone(), GIVEN.argsort()
    monkeypatch.setattr(shortlist, "_CHUNK", 7000)
    for outputs in (logits, np.load(tmp_path / "logits.npy", mmap_mode="r"), OF_LABELS.tolist()):
        torch.testing.assert_close(
            mf.audit_labels(outputs, GIVEN.tolist()).score, expected, rtol=0, atol=0.01
        )
    assert torch.equal(logits, before)
    monkeypatch.setattr(undo, "_DENSE_UP_TO", 0)
    torch.testing.assert_close(
        mf.audit_labels(logits[order], GIVEN[order]).score, expected[order], rtol=0, atol=0.01
    )


@pytest.mark.parametrize("mask", [None, mf.Mask.tridiagonal(20)])
@pytest.mark.parametrize(
    "outputs",
    [1e4 * OF_TRUE.round() - 1, OF_TRUE.argmax(1)[:, None] == torch.arange(20), torch.full((6000, 20), -3.0)],
    ids=["huge", "one-hot", "flat"],
)
@pytest.mark.parametrize("count", [1, 6000])
def test_extreme_outputs_give_finite_findings(outputs, mask, count):
    findings = mf.audit_labels(outputs[:count].float(), GIVEN[:count], mask)
    assert ((findings.score >= 0) & (findings.score <= 1)).all()
    assert (findings.suggested != findings.given).all()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"labels": GIVEN[1:]}, ["labels", "6,000", "5,999"]),
        ({"labels": GIVEN.index_fill(0, torch.tensor(7), 20)}, ["labels", "20", "row 7"]),
        ({"labels": GIVEN.index_fill(0, torch.tensor(7), -1)}, ["-1", "row 7"]),
        ({"labels": ["cat"] * 6000}, ["labels", "class number"]),
        ({"outputs": OF_LABELS.index_fill(0, torch.tensor(7), torch.nan)}, ["not finite", "row 7"]),
        ({"outputs": OF_LABELS.log().index_fill(0, torch.tensor(7), torch.inf)}, ["not finite", "row 7"]),
        ({"outputs": OF_LABELS.index_fill(0, torch.tensor(7), 0).log()}, ["not finite", "row 7"]),
        ({"outputs": OF_LABELS.sqrt()}, ["probabilities", "row 0"]),
        ({"outputs": OF_LABELS[:, 0]}, ["[N, C]", "[6000]"]),
        ({"mask": mf.Mask.full(19)}, ["mask", "19", "20"]),
        ({"classes": NAMES[1:]}, ["classes", "19", "20"]),
        ({"trained_with": "hinge"}, ["hinge", "masking"]),
    ],
)
def test_bad_input(changes, words):
    with raises_naming(ValueError, *words):
        mf.audit_labels(**{"outputs": OF_LABELS, "labels": GIVEN} | changes)


class TestOtherArrays:
    _, probabilities, given, _ = simulate(named_noise("tridiagonal", list("abcdef")), 3000)

    @pytest.mark.parametrize("rounding", [np.round, np.floor])
    def test_probabilities_as_bytes(self, rounding):
        stored = rounding(self.probabilities.numpy() * 255).astype(np.uint8)
        exact, rounded = (
            mf.audit_labels(outputs, self.given).score > 0.5
            for outputs in (stored / stored.sum(1, keepdims=True), stored)
        )
        assert (exact != rounded).sum() < 0.01 * exact.sum()

    def test_bytes_on_no_known_scale_are_refused(self):
        with raises_naming(ValueError, "unsigned", "floats"):
            mf.audit_labels((self.probabilities * 180).byte(), self.given)

    def test_labels_as_names(self):
        names = ["abcdef"[label] for label in self.given]
        by_name = mf.audit_labels(self.probabilities, names, classes=list("abcdef"))
        assert torch.equal(by_name.score, mf.audit_labels(self.probabilities, self.given).score)

    @pytest.mark.parametrize("axis", [1, 2])
    def test_sequences_with_padding(self, axis):
        kept = torch.arange(3000) % 7 > 0
        outputs = self.probabilities.masked_fill(~kept[:, None], torch.nan).view(300, 10, 6).movedim(2, axis)
        found = mf.audit_labels(outputs, self.given.masked_fill(~kept, -100).view(300, 10))
        expected = mf.audit_labels(self.probabilities[kept], self.given[kept])
        torch.testing.assert_close(found.score[kept], expected.score)
        assert torch.equal(found.suggested[kept], expected.suggested)
        assert torch.equal(found.suspects.sort().values, kept.nonzero()[:, 0])

    def test_an_axis_of_classes_is_not_guessed(self):
        with raises_naming(ValueError, "either axis"):
            mf.audit_labels(self.probabilities.view(500, 6, 6), self.given.view(500, 6))

    @pytest.mark.parametrize(
        "outputs", [[torch.ones(2, requires_grad=True)] * 2, [np.ones((2, 2)), np.ones((1, 2))]]
    )
    def test_what_numpy_cannot_convert(self, outputs):
        with raises_naming(ValueError, "the outputs", "pass one tensor"):
            mf.audit_labels(outputs, [0, 1])
