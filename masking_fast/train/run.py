"""`masking-fast train`."""

from pathlib import Path

from masking_fast.data.folders import read_class_folders
from masking_fast.train import outputs
from masking_fast.train.experiment import Experiment
from masking_fast.train.settings import Settings
from masking_fast.train.terminal import open_console, progress_bar


def run_training(data: Path, out: Path, settings: Settings) -> None:
    """Train on the folder `data`, and write the run's files into `out`."""
    console = open_console()
    dataset = read_class_folders(data)
    experiment = Experiment(dataset, settings)
    with outputs.claim(out):
        for line in _summary(experiment):
            console.print(line)
        with progress_bar(console) as progress:
            result = experiment.run(progress)
        outputs.save(result, out)
    console.print(f"test accuracy {result.metrics['test_accuracy']:.1%}; saved in {out}")


def _summary(experiment: Experiment) -> list[str]:
    dataset, settings, recipe = experiment.task.dataset, experiment.settings, experiment.recipe
    device = experiment.accelerator.device
    lines = [
        f"{len(dataset.classes):,} classes, {len(dataset.train):,} training images, "
        f"{len(dataset.test):,} test images",
        *(f"note: {note}" for note in dataset.notes),
        f"{settings.method} with {recipe.model} at {recipe.image_size} px on {device}, "
        f"batch {recipe.batch_size}, learning rate {recipe.learning_rate:g}",
    ]
    if settings.noise is not None:
        lines.append(
            f"{settings.noise} noise changed {experiment.labels_changed():.1%} of the labels trained on"
        )
    return lines
