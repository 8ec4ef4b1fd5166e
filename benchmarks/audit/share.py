"""How often the interval holds the true share of wrong labels, on real noisy labels.

python -m benchmarks.audit.share TABLES FEATURES
"""

from pathlib import Path

import torch
import typer

import masking_fast as mf
from benchmarks.audit.outputs import SETS, out_of_sample
from benchmarks.noise.data import real
from benchmarks.table import print_head, print_row

MOST_ROWS = 12_000


def picks(own, other, wrong, n):
    """The ways to pick `n` rows. `other` is the audit of another model. The rows are in random order."""
    anyone = torch.randperm(len(wrong))
    corrections = anyone[wrong[anyone]]
    return {
        "at random": anyone[:n],
        "`to_check`": own.to_check(n),
        "another model's `to_check`": other.to_check(n),
        "top suspects": own.suspects[:n],
        "another model's top suspects": other.suspects[:n],
        "half at random, half top suspects": torch.cat([anyone[: n // 2], own.suspects[: n // 2]]),
        "at random, and a fifth more corrections": torch.cat([anyone[:n], corrections[-n // 5 :]]),
        "half at random, half corrections": torch.cat([anyone[: n // 2], corrections[-n // 2 :]]),
        "corrections alone": corrections[:n],
    }


def measure(logits, other_logits, given, true, n, draws):
    """For each way to pick: the share of draws whose interval holds the truth, and its mean width."""
    torch.manual_seed(0)
    found = {}
    for _ in range(draws):
        rows = torch.randperm(len(given))[:MOST_ROWS]
        outputs, labels, truth = logits[rows], given[rows], true[rows]
        own, other = (mf.audit_labels(x, labels) for x in (outputs, other_logits[rows]))
        share = float((labels != truth).double().mean())
        for way, picked in picks(own, other, labels != truth, n).items():
            checked = torch.full_like(labels, -100).index_put((picked,), truth[picked])
            interval = mf.audit_labels(outputs, labels, checked=checked).wrong_share
            lows = {way: interval.low}
            if way == "at random":
                lows["at random, from `low_if_random`"] = interval.low_if_random or interval.low
            for name, low in lows.items():
                found.setdefault(name, []).append((low <= share <= interval.high, interval.high - low))
    return {way: torch.tensor(results).mean(0).tolist() for way, results in found.items()}


def main(tables: Path, features: Path, rows: int = 200, draws: int = 300):
    columns = []
    for name in SETS:
        data = real(name, tables, features)
        logits = out_of_sample(data, 3, 0), out_of_sample(data, 2, 1)
        columns.append(measure(*logits, data.given, data.true, rows, draws))
    print_head(f"{rows} rows picked", *SETS)
    for way in columns[0]:
        print_row(way, *(f"{held:.1%}, {100 * width:.1f}" for held, width in (c[way] for c in columns)))


if __name__ == "__main__":
    typer.run(main)
