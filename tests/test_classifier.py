"""`MaskingClassifier`."""

import numpy as np
import pandas as pd
import pytest
import torch
from kit.errors import raises_naming
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import masking_fast as mf

NAMES = np.array(["ant", "bee", "cow"])


def quick(mask=None, **options):
    return mf.MaskingClassifier(mask, **{"penalty": 0.1, "max_iter": 40, "random_state": 0, **options})


def blobs(count=900, flipped=0.25):
    """Features, given labels and true classes. Ants are taken for bees."""
    generator, true = np.random.default_rng(0), np.arange(count) % 3
    given = np.where((true == 0) & (generator.random(count) < flipped), 1, true)
    return np.eye(3)[true] + 0.25 * generator.standard_normal((count, 3)), given, true


def test_it_passes_scikit_learns_checks():
    check_estimator(quick(cv=2, max_iter=15), on_skip=None)


def test_it_finds_the_flip_and_the_wrong_labels():
    features, given, true = blobs(3000, flipped=0.4)
    model = mf.MaskingClassifier(random_state=0).fit(features, NAMES[given])
    assert (
        model.score(features, NAMES[true])
        > LogisticRegression().fit(features, given).score(features, true) + 0.02
    )
    assert model.transition_.to_dense()[0, 1] == pytest.approx(0.4, abs=0.08)
    assert (given != true)[model.findings_.suspects[:300]].mean() > 0.9


def test_the_audit_is_out_of_sample():
    """Each row has a feature of its own, by which a model could learn its label."""
    features, given, true = blobs(300)
    findings = quick(penalty=0, max_iter=150).fit(np.hstack([features, 3 * np.eye(300)]), given).findings_
    assert (given != true)[findings.suspects[:15]].mean() > 0.7


def test_it_chooses_a_higher_penalty_for_features_that_say_nothing():
    features, given, _ = blobs(150, flipped=0)
    noise = np.random.default_rng(1).standard_normal((150, 100))
    low, high = (quick(penalty=None).fit(table, given).penalty_ for table in (features, noise))
    assert high > 5 * low


def test_it_follows_tf_idf_in_a_pipeline():
    _, given, true = blobs(300)
    generator = np.random.default_rng(0)
    texts = [" ".join([f"{NAMES[n]}{generator.integers(4)}", f"word{generator.integers(30)}"]) for n in true]
    pipeline = make_pipeline(TfidfVectorizer(), quick(max_iter=150))
    checked = [NAMES[n] if row < 30 else None for row, n in enumerate(true)]
    assert (
        pipeline.fit(texts, NAMES[given], maskingclassifier__checked=checked).score(texts, NAMES[true]) > 0.95
    )


@pytest.mark.parametrize("form", [sparse.csc_array, pd.DataFrame, lambda x: 1e6 + 1e-3 * x, np.float32])
def test_the_form_and_the_units_of_the_features_do_not_matter(form):
    features, given, _ = blobs()
    expected = quick().fit(features, given).predict_proba(features)
    np.testing.assert_allclose(
        quick().fit(form(features), given).predict_proba(form(features)), expected, atol=1e-3
    )


@pytest.mark.parametrize(
    "labels", [[7, -100, 3], [2.0, 0.0, 1.0], ["1", "0", "01"], ["a", "A", " a"], ["None", "nan", ""]]
)
def test_labels_are_kept_as_they_are(labels):
    features, given, true = blobs(90, flipped=0)
    labels = np.array(labels)
    checked = [label if row < 9 else None for row, label in enumerate(labels[true].tolist())]
    model = quick().fit(features, labels[given], checked)
    assert model.score(features, labels[true]) > 0.9
    assert (model.findings_.checked >= 0).sum() == 9


@pytest.mark.parametrize("blank", [None, np.nan, pd.NA, ""])
@pytest.mark.parametrize("form", [list, pd.Series])
def test_checked_labels_overrule_a_label_that_is_mostly_wrong(blank, form):
    features, given, true = blobs(flipped=0.85)
    checked = form([NAMES[n] if row < 45 else blank for row, n in enumerate(true)])
    assert quick().fit(features, NAMES[given], checked=checked).score(features, NAMES[true]) > 0.95


def test_corrections_alone_do_not_make_every_label_seem_wrong():
    features, given, true = blobs()
    model = quick(max_iter=150).fit(features, given, np.where(given != true, true, np.nan))
    assert model.score(features, true) > 0.97
    assert model.transition_.to_dense().diagonal().min() > 0.7


def test_a_mask_is_matched_by_name_and_may_have_more_classes():
    features, given, _ = blobs(90)
    mask = mf.Mask.from_pairs([("ant", "bee"), ("cow", "yak")], ["yak", "cow", "bee", "ant"])
    assert quick(mask).fit(features, NAMES[given]).findings_.advice.mask.classes == list(NAMES)
    with raises_naming(ValueError, "'ant'", "mask"):
        quick(mf.Mask.full(["bee", "cow"])).fit(features, NAMES[given])


def test_it_fits_whatever_torchs_modes_and_draws_nothing_from_its_generator():
    features, given, _ = blobs(90)
    expected, state = quick().fit(features, given).coef_, torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        np.testing.assert_array_equal(quick().fit(features, given).coef_, expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_bad_arguments_are_named():
    features, given, _ = blobs(30)
    for name, value in [("cv", 1), ("penalty", "l2"), ("penalty", -1), ("max_iter", 0), ("mask", np.eye(3))]:
        with raises_naming(ValueError, name):
            quick().set_params(**{name: value}).fit(features, given)
    with raises_naming(ValueError, "checked", "'yak'"):
        quick().fit(features, NAMES[given], ["yak"] + [None] * 29)
    with raises_naming(ValueError, "30", "2"):
        quick().fit(features, given, [0, 1])
