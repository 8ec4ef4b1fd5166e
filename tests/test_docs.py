"""The examples in the docs run as they stand."""

import re
from pathlib import Path

import pytest


def examples(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)


MODULE_EXAMPLE, MASK_EXAMPLE = examples("api.md")


def run(example):
    names = {}
    exec(example, names)
    return names


def test_the_module_example_learns_from_its_batch():
    assert run(MODULE_EXAMPLE)["criterion"].counts[-1] == pytest.approx(64)


def test_the_example_of_many_classes_learns_and_predicts():
    names = run(examples("many-classes.md")[0])
    assert names["head"].counts[-1] == pytest.approx(256)
    assert names["classes"].shape == (256, 5)


def test_the_audit_example_ranks_every_sample():
    assert sorted(run(examples("audit.md")[0])["findings"].suspects.tolist()) == list(range(1000))


def test_the_mask_example_allows_one_way_flips():
    dense = run(MASK_EXAMPLE)["mask"].to_dense()
    assert dense[0, 1]
    assert not dense[1, 0]
