"""`masking-fast train`: read the data, choose the mask, train, and write the results."""

from pathlib import Path
from typing import Any

from masking_fast._base.errors import InputError
from masking_fast.data.dataset import Dataset
from masking_fast.data.sources import read_dataset
from masking_fast.io.lists import Columns
from masking_fast.train import ranks, results
from masking_fast.train.config import to_toml
from masking_fast.train.experiment import Experiment
from masking_fast.train.folder import CHECKPOINT, MASK, MODEL, RunFolder
from masking_fast.train.loader import Loader
from masking_fast.train.methods import method_class
from masking_fast.train.models import LINEAR
from masking_fast.train.proposal import Proposal
from masking_fast.train.settings import Settings
from masking_fast.train.terminal import open_console, progress_bar
from masking_fast.transition import Transition

OUTVOTED = 1.1


def run_training(out: Path, settings: Settings) -> None:
    method_class(settings.method)  # A misspelt name is refused before the data is read.
    console = open_console()
    dataset = load_data(settings)
    with progress_bar(console) as progress:
        metrics = train_in(out, dataset, settings, Loader(progress, settings.workers))
    console.print(f"test accuracy {metrics['test_accuracy']:.1%}; saved in {out}")


def load_data(settings: Settings) -> Dataset:
    if settings.data is None:
        raise InputError("name the data: a folder, a table, cifar10 or cifar100")
    data, found = settings.data, list[Dataset]()

    def read() -> None:
        columns = Columns(settings.sample_column, settings.label_column)
        found.append(read_dataset(data, settings.labels, settings.train_limit, columns))

    with ranks.watched():  # One process of each machine goes first, as it may have to download the data.
        ranks.on_each(lambda: read() if ranks.world().is_local_main_process else None)
        ranks.on_each(lambda: None if found else read())
    return found[0]


def train_in(out: Path, dataset: Dataset, settings: Settings, loader: Loader) -> dict[str, Any]:
    """Start, continue or find finished the run in `out`, and return its metrics."""
    folder, log = RunFolder(out), loader.progress.console.print
    experiment = Experiment(dataset, settings)
    with folder.claimed(experiment.identity(), to_toml(experiment.settings)):
        if (metrics := folder.metrics()) is not None:
            log(f"the run in {out} is finished already")
            return metrics
        _choose_mask(out, experiment, loader)
        for line in _summary(experiment):
            log(line)
        result = experiment.run(loader, folder, _noisy_start(folder, experiment, loader), log)
        ranks.on_main(lambda: results.save(result, out))
    if experiment.kind.uses_mask and (outvoted := _outvoted(result.transition)):
        log(
            f"note: {len(outvoted):,} class(es), such as {dataset.classes[outvoted[0]]}, seem to get "
            "another's label more often than their own. They may have exchanged names: check the mask"
        )
    if result.learned_mask is not None:
        log(f"the learned mask is in {out / MASK}: review it, and hand it to --mask in a new run")
    return result.metrics


def _choose_mask(out: Path, experiment: Experiment, loader: Loader) -> None:
    """Have a mask proposed if the method lacks one. A run that has a proposal continues with it."""
    proposal, log = Proposal(out, experiment), loader.progress.console.print
    if experiment.lacks_mask and not proposal.exists():
        log(f"no mask is named, so two noisy runs in {proposal.place} propose one")
        models = [_noisy_model(place, half, experiment, loader) for place, half in proposal.halves()]
        proposal.make(models, loader)
    if experiment.task.mask is None and proposal.exists():
        experiment.use_mask(proposal.read(log))


def _noisy_start(folder: RunFolder, experiment: Experiment, loader: Loader) -> bytes | None:
    """The saved model of the noisy run, if the method starts from one and has not started yet."""
    settings = experiment.settings
    if settings.estimate is None or folder.holds(CHECKPOINT):
        return None
    place = Path(settings.noisy_run or folder.path / "noisy")
    loader.progress.console.print(f"{settings.method} starts from the noisy run in {place}")
    return _noisy_model(place, experiment.dataset, experiment, loader)


def _noisy_model(place: Path, dataset: Dataset, experiment: Experiment, loader: Loader) -> bytes:
    """Make or find a cross-entropy run with the experiment's recipe, and return its saved model."""
    train_in(place, dataset, experiment.noisy_settings(), loader)
    if (stored := RunFolder(place).read(MODEL)) is None:
        raise InputError(f"the noisy run in {place} has lost its {MODEL}")
    return stored


def _outvoted(transition: Transition) -> list[int]:
    """The classes with a flip that is clearly commoner than their own label."""
    true, given = transition.support.indices()
    own = transition.values[true == given]
    return true[transition.values > OUTVOTED * own[true]].unique().tolist()


def _summary(experiment: Experiment) -> list[str]:
    dataset, settings, recipe, world = (
        experiment.dataset,
        experiment.settings,
        experiment.recipe,
        ranks.world(),
    )
    where = str(world.device) if world.num_processes == 1 else f"{world.num_processes} × {world.device.type}"
    samples, size = (
        ("rows", f"on {recipe.image_size} features")
        if recipe.model == LINEAR
        else ("images", f"at {recipe.image_size} px")
    )
    lines = [
        f"{len(dataset.classes):,} classes, {len(experiment.split):,} training {samples}, "
        f"{len(dataset.test):,} test {samples}",
        *(f"note: {note}" for note in dataset.notes),
        f"{settings.method} with {recipe.model} {size} on {where} in {recipe.precision}, "
        f"{recipe.step_size} {samples} a step, learning rate {recipe.learning_rate:g}",
    ]
    if experiment.method.uses_mask and (mask := experiment.task.mask) is not None:
        lines.append(f"the mask allows {mask.nnz - mask.num_classes:,} flips")
    causes = [settings.labels, settings.noise and f"{settings.noise} noise"]
    if cause := " and ".join(filter(None, causes)):
        lines.append(f"{cause} changed {experiment.labels_changed():.1%} of the labels trained on")
    return lines
