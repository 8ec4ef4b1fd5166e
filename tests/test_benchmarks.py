"""The benchmarks' own logic, with no timing: the peers do our maths, and the verdicts follow the figures."""

import subprocess
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1]))

from benchmarks import cases, contestants, ours, pages, plot, report, targets
from benchmarks.card import cases as card_cases
from benchmarks.card import report as card_report
from benchmarks.card import tuning
from benchmarks.cases import Case
from benchmarks.inputs import MASKS, Inputs
from benchmarks.results import Results, Row

MACHINE = {"cpu": "a CPU", "threads": 2, "kernels": "portable", "torch": "2", "cache_bytes": 2**20}
GOOD = {
    cases.MODULE: 1.0,
    cases.OURS: 1.5,
    cases.EAGER: 9.0,
    cases.COMPILED: 6.5,
    cases.CROSS_ENTROPY: 6.0,
    cases.COMPILED_CROSS_ENTROPY: 4.5,
    cases.COPY: 0.8,
}


def results_with(large=(), tiny=(), smoothed=(), extra_bytes=0):
    speeds = {Case(4096, 1000): large, Case(32, 10): tiny, Case(512, 1000, op="smoothing"): smoothed}
    memory = Row(Case(4096, 1000), {cases.MODULE: extra_bytes, cases.OURS: 0}, 3000, 12_000)
    return Results(
        MACHINE, [Row(case, GOOD | dict(own), 3000, 12_000) for case, own in speeds.items()], [memory]
    )


def missed(results):
    return [index for index, verdict in enumerate(targets.judge(results)) if verdict.outcome != "met"]


@pytest.mark.parametrize(
    "case",
    [Case(9, 100, dtype, mask) for dtype in cases.DTYPES for mask in MASKS]
    + [Case(9, 100, op=op) for op in ("smoothing", "mixup", "soft", "sliced", *cases.OTHER_OPS)]
    + [Case(9, 100, mask=mask, op=op) for mask in ("full", "column") for op in ("smoothing", "theta")]
    + [Case(4096, 3, op="pixels")]
    + [cases.head(9, 100, 4, op=op) for op in ("head", "head-none")],
    ids=lambda case: case.name,
)
def test_every_contestant_runs_and_the_peers_do_our_maths(monkeypatch, case):
    monkeypatch.setattr(ours, "AGE", 2)
    names = [name for name in case.contestants if name != cases.COMPILED_CROSS_ENTROPY]
    contestants.checked_steps(case, Inputs.of(case), names)


def test_each_target_is_missed_by_its_own_figure():
    assert missed(results_with()) == []
    assert missed(results_with(tiny={cases.CROSS_ENTROPY: 0.9})) == [0]
    assert missed(results_with(large={cases.COMPILED_CROSS_ENTROPY: 3.9})) == [1]
    assert missed(results_with(smoothed={cases.COMPILED_CROSS_ENTROPY: 0.9})) == [2]
    assert missed(results_with(large={cases.COMPILED: 5.4})) == [3]
    assert missed(results_with(large={cases.COPY: 0.7})) == [4]
    assert missed(results_with(extra_bytes=4096 * 1000 * 4)) == [5]


def test_no_shape_is_both_tuned_and_held_out():
    tuned = {(case.batch, case.classes) for case in cases.TUNED + cases.HEADS}
    assert not tuned & {(case.batch, case.classes) for case in cases.HELD_OUT}


def test_a_target_with_no_case_is_not_met():
    assert {verdict.outcome for verdict in targets.judge(Results(MACHINE, [], []))} == {"not measured"}


def test_the_report_and_the_picture(tmp_path):
    text = report.markdown(results_with({cases.COPY: 0.7}))
    assert (text.count("**met**"), text.count("**MISSED**")) == (5, 1)
    plot.draw(results_with(), tmp_path / "results.png")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_the_manual_shows_what_was_measured(page):
    text = page.read_text(encoding="utf-8")
    assert text == pages.filled(text), "run python -m benchmarks.pages"


def test_a_page_gets_the_rows_and_columns_that_it_asks_for():
    request = "<!-- table: real.md; columns: labels | wrong as errors; rows: TREC -->\n"
    table = "| labels | errors |\n| --- | --- |\n| TREC | 47% |\n"
    assert pages.filled(f"{request}| stale |\n\n| other |\n") == f"{request}{table}\n| other |\n"


def test_each_target_on_a_gpu_is_missed_by_its_own_figure():
    good = {cases.MODULE: 1.0, cases.COPY: 0.88, cases.COMPILED_CROSS_ENTROPY: 1.4, cases.CROSS_ENTROPY: 1.6}
    good[card_cases.LIGER] = 1.6
    timed = [card_cases.LIGER_CASE, card_cases.EVERYDAY[0], Case(8, 8, op="mixup"), card_cases.COLUMN_CASE]
    large, tiny, mixed, column = timed

    def missed_with(changed=None, peer=None, ratio=None):
        rows = [Row(case, good | ({peer: ratio} if case == changed else {}), 0, 0) for case in timed]
        return [i for i, verdict in enumerate(card_report.judge(rows)) if verdict.outcome == "MISSED"]

    assert missed_with() == []
    assert missed_with(large, cases.COPY, 0.86) == [0]
    assert missed_with(large, cases.COMPILED_CROSS_ENTROPY, 1.3) == [1]
    assert missed_with(large, card_cases.LIGER, 1.4) == [2]
    assert missed_with(tiny, cases.CROSS_ENTROPY, 0.9) == [3]
    assert missed_with(mixed, cases.CROSS_ENTROPY, 0.9) == [4]
    assert missed_with(column, cases.CROSS_ENTROPY, 1.4) == [5]


@pytest.mark.parametrize("name", tuning.DEPTHS)
@pytest.mark.parametrize("itemsize", tuning.DTYPES)
@pytest.mark.parametrize("longest", tuning.LENGTHS)
def test_the_sweep_has_a_choice_of_valid_tiles_for_every_length(longest, itemsize, name):
    tiles = list(tuning.candidates(name, longest, itemsize))
    assert 2 <= len(tiles) == len(set(tiles)) <= 30
    assert {tile.lanes * tile.height for tile in tiles} <= {128, 256, 512}


def test_the_command_for_a_card_starts_and_reports_with_no_kernels_built(tmp_path):
    program = "import runpy, sys; sys.modules['masking_fast'] = None; "
    program += "runpy.run_module('benchmarks.card.stage', run_name='__main__')"
    for job in ("describe", "report"):
        subprocess.run(
            [sys.executable, "-c", program, job, tmp_path, "cpu"], cwd=Path(__file__).parents[1], check=True
        )
    assert "not measured" in (tmp_path / "results.md").read_text(encoding="utf-8")
