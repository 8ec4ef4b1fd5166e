"""Every table that we write reads back the same, whatever the names in it."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kit import masks

from masking_fast import Mask, audit_labels
from masking_fast.audit import outputs
from masking_fast.audit.report import Subject
from masking_fast.io.classes import number_labels
from masking_fast.io.lists import read_list
from masking_fast.io.tables import table_bytes

WORDS = ["NA", "007", "7", "0", "1", "2", "1,000", "true", "given", "label", "class", "path", "# 1", "a.jpg"]
NAME = (
    st.sampled_from(WORDS)
    | st.text("\"',; =-01aA.#|\t\r\n\ufeff", min_size=1, max_size=5)
    | st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1, max_size=5)
)
NAMES = st.lists(NAME, min_size=2, max_size=5, unique=True)


@given(classes=NAMES | st.integers(1, 5), density=st.sampled_from([0, 0.3, 1]), seed=st.integers(0, 9))
@example(classes=["true", "given"], density=1, seed=0)
def test_a_mask(tmp_path, classes, density, seed):
    count = classes if isinstance(classes, int) else len(classes)
    (mask := masks.random(count, density, seed).named(classes)).to_file(file := tmp_path / "mask.csv")
    assert Mask.from_file(file, classes) == mask
    assert Mask.from_file(file) == (mask.named(count) if classes == [*map(str, range(count))] else mask)


def test_pairs_that_look_like_the_rows_of_a_matrix(tmp_path):
    (mask := Mask.from_pairs([(2, 0), (2, 1)], 3)).to_file(tmp_path / "mask.csv")
    assert Mask.from_file(tmp_path / "mask.csv") == mask


@given(classes=NAMES, stems=NAMES)
def test_labels(tmp_path, classes, stems):
    paths = ["x" + stem.replace("\\", "/") + ".png" for stem in stems]
    labels = [row % len(classes) for row in range(len(paths))]
    rows = [(path, classes[label], classes[0]) for path, label in zip(paths, labels, strict=True)]
    (file := tmp_path / "labels.csv").write_bytes(table_bytes("path,label,original", rows))
    assert (read_list(file).paths, number_labels(read_list(file), classes).tolist()) == (paths, labels)


@settings(max_examples=15)
@given(classes=NAMES)
@example(classes=["NA", " ", "a.jpg"])
def test_the_files_of_an_audit(tmp_path, classes):
    labels = torch.arange(40) % len(classes)
    logits = torch.randn(40, len(classes), generator=torch.Generator().manual_seed(0))
    findings = audit_labels(logits, labels, classes=classes)
    outputs.save(findings, tmp_path, Subject("", classes, range(40)))
    assert Mask.from_file(tmp_path / outputs.ADVICE, classes) == findings.advice.mask
    suspects = read_list(tmp_path / outputs.SUSPECTS, classes=classes)
    assert [int(sample) for sample in suspects.paths] == findings.suspects.tolist()
    assert torch.equal(number_labels(suspects, classes), labels[findings.suspects])
