"""The audit beside cleanlab, on the same outputs: `python -m benchmarks.audit [FOLDER]`."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import typer
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import average_precision_score

import masking_fast as mf
from benchmarks.audit.outputs import SETS
from benchmarks.table import print_head, print_row
from masking_fast.data.noise import FLIP_RATES
from masking_fast.data.structures import named_mask

RANKINGS = "self_confidence", "normalized_margin", "confidence_weighted_entropy"
TOP = 0.25  # of as many samples as there are wrong labels


def quality(file):
    saved = np.load(file)
    given, wrong = saved["given"], saved["given"] != saved["true"]
    chances = torch.tensor(saved["logits"]).double().softmax(1).numpy()
    findings = mf.audit_labels(chances, given)
    theirs = [-get_label_quality_scores(given, chances, method=method) for method in RANKINGS]
    theirs += [
        -get_label_quality_scores(given, chances, method=method, adjust_pred_probs=True)
        for method in RANKINGS[:2]
    ]
    ours, *theirs = (
        (
            average_precision_score(wrong, score),
            1 - wrong[np.argsort(-score)[: int(TOP * wrong.sum())]].mean(),
        )
        for score in (findings.score.numpy(), *theirs)
    )
    best = max(precision for precision, _ in theirs), min(misses for _, misses in theirs)
    proposal = ""
    if file.stem in FLIP_RATES:
        truth, proposed = named_mask(file.stem, saved["classes"].tolist()), findings.advice.mask
        classes = truth.num_classes
        both = truth.nnz + proposed.nnz - (truth | proposed).nnz - classes
        proposal = f"{both / (proposed.nnz - classes):.2f} / {both / (truth.nnz - classes):.2f}"
    print_row(
        f"`{file.stem}`",
        f"{wrong.mean():.1%}",
        f"{ours[0]:.3f}",
        f"{best[0]:.3f}",
        f"{ours[1]:.1%}",
        f"{best[1]:.1%}",
        proposal,
    )


def synthetic(count, classes, out):
    """Fills `out` with what a cross-entropy model says under block noise, and returns the labels."""
    rng = np.random.default_rng(0)
    true = rng.integers(classes, size=count)
    for rows in np.array_split(np.arange(count), count // 1000):
        logits = rng.standard_normal((len(rows), classes), np.float32)
        logits[np.arange(len(rows)), true[rows]] += 9
        p = torch.from_numpy(logits).softmax(1).view(len(rows), -1, 5)
        out[rows] = (0.5 * p + 0.1 * p.sum(2, keepdim=True)).flatten(1).numpy()
    return np.where(rng.random(count) < 0.5, true, true // 5 * 5 + rng.integers(5, size=count))


def speed():
    chances = np.empty((50_000, 1000), np.float32)
    given = synthetic(*chances.shape, chances)
    calls = {
        "`audit_labels`": lambda: mf.audit_labels(chances, given).suspects,
        "`find_label_issues`": lambda: find_label_issues(given, chances, n_jobs=1),
    }
    torch.set_num_threads(1)
    seconds = {name: [] for name in calls}
    for name, call in [*calls.items()] * 9:
        start, _ = time.process_time(), call()
        seconds[name].append(time.process_time() - start)
    print_head("50,000 × 1,000", "CPU seconds on one thread, best of 9", "median")
    for name, times in seconds.items():
        print_row(name, f"{min(times):.2f}", f"{np.median(times):.2f}")


def memory():
    """Linux counts a process's own memory apart from the files that it maps."""
    with tempfile.TemporaryDirectory() as folder:
        logits, labels = Path(folder, "outputs.npy"), Path(folder, "labels.npy")
        np.save(
            labels,
            synthetic(200_000, 5000, np.lib.format.open_memmap(logits, "w+", np.float16, (200_000, 5000))),
        )
        command = [sys.executable, "-m", "masking_fast", "audit", "--logits", logits, "--labels", labels]
        start, peak = time.perf_counter(), 0
        with subprocess.Popen([*command, "--out", Path(folder, "audit")], stdout=sys.stderr) as process:
            while process.poll() is None:
                own = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peak = max(peak, int(own[1]) if own else 0)
                time.sleep(0.01)
    if process.returncode:
        sys.exit(process.returncode)
    print(f"\n200,000 × 5,000: {time.perf_counter() - start:.0f} s, {peak / 1024:.0f} MiB beyond the file")


def under_confusions(counts, out):
    """Simulates a calibrated classifier, and labels drawn from real counts whose rows are true classes."""
    transition = np.genfromtxt(counts, delimiter=",", skip_header=1)[:, 1:]
    transition /= transition.sum(1, keepdims=True)
    rng, classes = np.random.default_rng(0), len(transition)
    true = rng.integers(classes, size=50_000)
    evidence = 3 * np.eye(classes)[true] + rng.standard_normal((len(true), classes))
    chances = torch.tensor(3 * evidence).softmax(1).numpy() @ transition
    given = (transition.cumsum(1)[true] < rng.random((len(true), 1))).sum(1)
    np.savez(out, logits=np.log(chances), given=given, true=true)


def main(folder: Path = Path("build/audit"), confusions: Path | None = None, timed: bool = True):
    if confusions:
        under_confusions(confusions, folder / "simulated")
    print_head(
        "labels",
        "wrong",
        "AP, ours",
        "AP, cleanlab",
        "misses, ours",
        "misses, cleanlab",
        "mask, precision / recall",
    )
    for file in sorted(folder.glob("*.npz"), key=lambda file: (file.stem not in SETS, file.stem)):
        quality(file)
    if timed:
        print()
        speed()
        memory()


if __name__ == "__main__":
    typer.run(main)
