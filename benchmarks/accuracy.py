"""The accuracy table of docs/accuracy.md: `python -m benchmarks.accuracy CIFAR10 CIFAR100`.

Each figure is one `masking-fast train` on one thread. Runs that have finished are not repeated.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.table import print_head, print_row

# The data set (0 or 1), the noise and the mask.
ROWS = [
    (0, "column", "column"),
    (1, "block", "block"),
    (0, "tridiagonal", "tridiagonal"),
    (0, None, "tridiagonal"),
    (0, None, "column"),
    (1, None, "block"),
]


def options(method, noise, mask):
    """None where the run makes no sense. With no noise, cross-entropy needs no mask and serves every row."""
    if noise is not None:
        return ["--method", method, "--noise", noise]
    return {"masking": ["--method", method, "--mask", mask], "noisy": ["--method", method]}.get(method)


def train(data, arguments, out):
    folder = out / "-".join([data.name, *(word.lstrip("-") for word in arguments)])
    if not (folder / "metrics.json").exists():
        command = [sys.executable, "-m", "masking_fast", "train", data, "--out", folder, *arguments]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, stdout=sys.stderr)
    return json.loads((folder / "metrics.json").read_text())


def main(
    cifar10: Path,
    cifar100: Path,
    out: Path = Path("build/accuracy"),
    seed: int = 0,
    jobs: Annotated[int, typer.Option(help="Runs at a time.")] = 2,
):
    datasets, runs, table = (cifar10, cifar100), {}, {}
    with ThreadPoolExecutor(jobs) as pool:
        for row in ROWS:
            for method in ("masking", "oracle", "noisy"):
                if arguments := options(method, *row[1:]):
                    key = datasets[row[0]], (*arguments, "--seed", str(seed))
                    table[row, method] = runs[key] = runs.get(key) or pool.submit(train, *key, out)

    def cell(row, method, figure="test_accuracy", form=".1%"):
        value = table[row, method].result()[figure] if (row, method) in table else None
        return "" if value is None else format(value, form)

    print_head(
        "data", "noise", "mask", "cross-entropy", "true transition", "`MaskingLoss`", "total variation"
    )
    for row in ROWS:
        figures = [cell(row, method) for method in ("noisy", "oracle", "masking")]
        names = datasets[row[0]].name, row[1] or "none", row[2]
        print_row(*names, *figures, cell(row, "masking", "transition_error", ".3f"))


if __name__ == "__main__":
    typer.run(main)
