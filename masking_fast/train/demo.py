"""`masking-fast demo`: the same network on the same corrupted digits, with and without MASKING."""

from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.table import Table

from masking_fast.data.digits import read_digits
from masking_fast.data.noise import named_noise
from masking_fast.train import results
from masking_fast.train.config import to_toml
from masking_fast.train.experiment import Experiment, Result
from masking_fast.train.folder import RunFolder, first_unused
from masking_fast.train.loader import Loader
from masking_fast.train.settings import Settings
from masking_fast.train.terminal import open_console, progress_bar
from masking_fast.transition import Transition

NOISE = "tridiagonal"
SETTINGS = Settings(
    noise=NOISE, model="small-cnn", image_size=16, epochs=10, batch_size=64, learning_rate=0.02, flip=False
)


def run_demo(out: Path) -> None:
    """Train both ways, print the comparison, and save the MASKING run in `out` or a new folder inside it."""
    console = open_console()
    digits = read_digits()
    out = first_unused(out)
    experiments = [Experiment(digits, replace(SETTINGS, method=method)) for method in ("noisy", "masking")]
    progress = progress_bar(console)
    loader = Loader(progress, workers=0)
    with RunFolder(out).claimed(experiments[1].identity(loader), to_toml(experiments[1].settings)):
        console.print(f"Training twice on {len(digits.train):,} handwritten digits with {NOISE} label noise.")
        with progress:
            noisy, masking = (experiment.run(loader) for experiment in experiments)
        masking.metrics["cross_entropy_test_accuracy"] = noisy.metrics["test_accuracy"]
        results.save(masking, out)
    _print_accuracies(console, noisy, masking)
    _print_transitions(console, digits.classes, masking.transition, named_noise(NOISE, digits.classes))
    console.print(f"\nThe MASKING run is saved in {out}")


def _print_accuracies(console: Console, noisy: Result, masking: Result) -> None:
    metrics = masking.metrics
    console.print(f"{metrics['labels_changed']:.1%} of the training labels were wrong.\n")
    console.print(f"Accuracy on {metrics['test_size']} clean test digits", style="bold")
    console.print(f"  cross-entropy  {noisy.metrics['test_accuracy']:.1%}")
    console.print(f"  MASKING        {metrics['test_accuracy']:.1%}  ({metrics['backend']} back end)\n")


def _print_transitions(console: Console, classes: list[str], learned: Transition, true: Transition) -> None:
    console.print("Label given (column) to each true digit (row), in %", style="bold")
    pair = Table("learned transition", "true transition", box=None)
    pair.add_row(_matrix(classes, learned), _matrix(classes, true))
    console.print(pair)
    distance = learned.distance(true)
    console.print(
        f"Mean total variation between them: {distance:.3f}, with a learned leak of {learned.leak:.3f}"
    )


def _matrix(classes: list[str], transition: Transition) -> Table:
    cells = [["."] * len(classes) for _ in classes]
    for true, given, value in zip(
        *transition.support.indices().tolist(), transition.values.tolist(), strict=True
    ):
        cells[true][given] = str(round(100 * value) or ".")
    table = Table(box=None, padding=(0, 0, 0, 1), pad_edge=False)
    table.add_column(style="bold")
    for name in classes:
        table.add_column(name, justify="right", min_width=2)
    for name, row in zip(classes, cells, strict=True):
        table.add_row(name, *row)
    return table
