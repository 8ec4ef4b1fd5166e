"""The examples in the API page run as they stand."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
MODULE_EXAMPLE, MASK_EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, flags=re.DOTALL)


def run(example):
    names = {}
    exec(example, names)
    return names


def test_the_module_example_learns_from_its_batch():
    assert run(MODULE_EXAMPLE)["criterion"].counts[-1] == pytest.approx(64)


def test_the_mask_example_allows_one_way_flips():
    dense = run(MASK_EXAMPLE)["mask"].to_dense()
    assert dense[0, 1]
    assert not dense[1, 0]
