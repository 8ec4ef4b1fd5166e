"""`masking-fast train`: read the data, choose the mask, train, and write the results."""

from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from masking_fast._base.errors import InputError
from masking_fast.audit import outputs
from masking_fast.audit.advice import Advice
from masking_fast.audit.report import NOISY_ACCURACY
from masking_fast.data.dataset import Dataset
from masking_fast.data.sources import read_dataset
from masking_fast.io.lists import Columns
from masking_fast.train import halves, ranks, results
from masking_fast.train.config import to_toml
from masking_fast.train.experiment import Experiment, Result
from masking_fast.train.folder import CHECKPOINT, LABELS, LEFT_OUT, MASK, MODEL, RunFolder
from masking_fast.train.loader import Loader
from masking_fast.train.methods import method_class
from masking_fast.train.models import LINEAR
from masking_fast.train.proposal import Proposal
from masking_fast.train.recipe import Recipe
from masking_fast.train.self_audit import audit_out_of_sample
from masking_fast.train.settings import Settings
from masking_fast.train.terminal import open_console, progress_bar
from masking_fast.train.verdict import compare
from masking_fast.train.warm_start import keeping_corrections, samples_trained_on

NAMED_FLIPS = 5
RECIPE = [field.name for field in fields(Recipe) if hasattr(Settings, field.name)]


def run_training(out: Path, settings: Settings) -> None:
    method_class(settings.method)  # A misspelt name is refused before the data is read.
    settings, console, saved = keeping_corrections(settings), open_console(), RunFolder(out).identity()
    if not saved and settings.data and out.resolve() == Path(settings.data).resolve() and out.is_dir():
        raise InputError(
            f"--out is the data's own folder, where the run's {LABELS} would be read as the data from then "
            "on: choose another --out"
        )
    dataset = load_data(settings, cleaned=not _is_of_release_0_1(saved))
    with progress_bar(console) as progress:
        loader = Loader(progress, settings.workers)
        metrics = train_in(out, dataset, settings, loader, audits=True)
        verdict = _against_cross_entropy(out, dataset, settings, loader) if settings.compare else []
    if _noisy_test(dataset, settings) and not verdict:
        console.print(f"note: {NOISY_ACCURACY}")
    console.print(*verdict, f"test accuracy {metrics['test_accuracy']:.1%}; saved in {out}", sep="\n")


def load_data(settings: Settings, cleaned: bool = True) -> Dataset:
    if settings.data is None:
        raise InputError("name the data: a folder, a table, cifar10 or cifar100")
    data, found = settings.data, list[Dataset]()

    def read() -> None:
        columns = Columns(settings.sample_column, settings.label_column)
        trained = samples_trained_on(Path(settings.init)) if settings.init else set()
        found.append(read_dataset(data, settings.labels, settings.train_limit, columns, trained, cleaned))

    with ranks.watched():  # One process of each machine goes first, as it may have to download the data.
        ranks.on_each(lambda: read() if ranks.world().is_local_main_process else None)
        ranks.on_each(lambda: None if found else read())
    return found[0]


def train_in(
    out: Path, dataset: Dataset, settings: Settings, loader: Loader, audits: bool = False
) -> dict[str, Any]:
    """Start, continue or find finished the run in `out`, and return its metrics.

    `audits`: its findings are for the user, so they are worth further runs and a line of output.
    """
    folder, log = RunFolder(out), loader.progress.console.print
    left_out = [name for name in RECIPE if getattr(settings, name) is None]
    experiment = Experiment(*_as_started(folder, dataset, settings))
    with folder.claimed(experiment.identity(loader) | {LEFT_OUT: left_out}, to_toml(experiment.settings)):
        if (metrics := folder.metrics()) is not None:
            log(f"the run in {out} is finished already")
            if audits and settings.cross_validate and not metrics["settings"].get("cross_validate"):
                log("note: its audit stays as it is: give --cross-validate to a new run, with another --out")
            return metrics
        _choose_mask(out, experiment, loader)
        for line in _summary(experiment):
            log(line)
        result = experiment.run(loader, folder, _noisy_start(folder, experiment, loader), log)
        if audits:
            result = _audited_out_of_sample(result, out, experiment, loader)
        ranks.on_main(lambda: results.save(result, out, _noisy_test(dataset, settings)))
    if audits:
        log(outputs.summary(result.findings, out))
        if result.seen:
            log(
                "note: the audit's model has trained on these labels; a run with --cross-validate avoids that"
            )
    if experiment.kind.uses_mask:
        found, has_mask = result.findings, experiment.task.mask is not None
        for note in _mask_notes(found.advice, dataset.classes, has_mask, bool(found.wrong_share.sampled)):
            log(f"note: {note}")
    if result.learned_mask is not None:
        log(f"the learned mask is in {out / MASK}: review it, and hand it to --mask in a new run")
    return result.metrics


def _is_of_release_0_1(identity: dict[str, Any]) -> bool:
    return bool(identity) and "clean_train" not in identity


def _as_started(folder: RunFolder, dataset: Dataset, settings: Settings) -> tuple[Dataset, Settings]:
    """A run keeps the recipe and the reading of the data that it started with, whatever today's are."""
    saved = folder.identity()
    if _is_of_release_0_1(saved):  # It did not learn from a clean split, or leave out copies.
        settings = replace(settings, clean_train=False)
        readings = (whole, replace(whole, validation=None)) if (whole := dataset.uncleaned) else ()
        dataset = next((each for each in readings if each.digest == saved.get("data_digest")), dataset)
    gaps = [name for name in RECIPE if getattr(settings, name) is None]
    same = all(getattr(settings, name) == saved.get(name) for name in RECIPE if name not in gaps)
    if not saved or not same or saved.get("data_digest") != dataset.digest:
        return dataset, settings
    kept: dict[str, Any] = {name: saved.get(name) for name in gaps if name in saved.get(LEFT_OUT, gaps)}
    return dataset, replace(settings, **kept)


def _against_cross_entropy(out: Path, dataset: Dataset, settings: Settings, loader: Loader) -> list[str]:
    dataset, settings = _as_started(RunFolder(out), dataset, settings)
    place = Path(settings.noisy_run or out / "noisy")
    loader.progress.console.print(f"to compare: cross-entropy on the same batches, in {place}")
    train_in(place, dataset, settings.as_noisy(), loader)
    return compare(out, place, dataset, settings, loader)


def _choose_mask(out: Path, experiment: Experiment, loader: Loader) -> None:
    """A method that lacks a mask takes that of --init, or has one proposed. A run keeps its proposal."""
    proposal, log = Proposal(out, experiment), loader.progress.console.print
    if experiment.lacks_mask and experiment.task.start is not None:
        experiment.use_mask(experiment.task.start.support)
    if experiment.lacks_mask and not proposal.exists():
        log(f"no mask is named, so two noisy runs in {proposal.place} propose one")
        judges = replace(experiment.settings, init=None)  # They must not have seen what they judge.
        models = [_noisy_model(place, half, judges, loader) for place, half in proposal.halves()]
        proposal.make(models, loader)
    if experiment.task.mask is None and proposal.exists():
        experiment.use_mask(proposal.read(log))


def _audited_out_of_sample(result: Result, out: Path, experiment: Experiment, loader: Loader) -> Result:
    """With the findings of models that have not seen what they judge, where the run has or wants them."""
    proposal = Proposal(out, experiment)
    listed = proposal.scores(loader) if proposal.exists() else None
    if listed is None and halves.wanted(experiment, result):
        loader.progress.console.print(
            "to audit the labels out of sample: two noisy runs, each on half of them "
            "(--no-cross-validate skips this)"
        )
        listed = halves.Halves(experiment, result.split).train_and_score(loader)
    if listed is None:
        return result
    findings = audit_out_of_sample(listed, experiment.task, experiment.task.mask or result.learned_mask)
    learned = result.learned_mask
    if learned is not None:  # The run's own model may have memorised a flip that these models see.
        learned |= findings.advice.mask
        findings = audit_out_of_sample(listed, experiment.task, learned)
    return replace(result, findings=findings, learned_mask=learned, seen=False)


def _noisy_test(dataset: Dataset, settings: Settings) -> bool:
    return dataset.parted and settings.noise is None


def _noisy_start(folder: RunFolder, experiment: Experiment, loader: Loader) -> bytes | None:
    """The saved model of the noisy run, if the method starts from one and has not started yet."""
    settings = experiment.settings
    if settings.estimate is None or folder.holds(CHECKPOINT):
        return None
    place = Path(settings.noisy_run or folder.path / "noisy")
    loader.progress.console.print(f"{settings.method} starts from the noisy run in {place}")
    return _noisy_model(place, experiment.dataset, settings, loader)


def _noisy_model(place: Path, dataset: Dataset, settings: Settings, loader: Loader) -> bytes:
    """Make or find a cross-entropy run with these settings, and return its saved model."""
    train_in(place, dataset, settings.as_noisy(), loader)
    if (stored := RunFolder(place).read(MODEL)) is None:
        raise InputError(f"the noisy run in {place} has lost its {MODEL}")
    return stored


def _mask_notes(advice: Advice, classes: list[str], has_mask: bool, checked: bool = False) -> Iterator[str]:
    """What the run's audit of its own labels says against the mask, and against the classes' names.

    `checked`: the rates are counted on checked labels, which settle the names.
    """
    true, given = advice.cells.indices()
    if has_mask and len(cells := advice.add.nonzero()[:, 0]):
        worst = cells[advice.low[cells].argsort(descending=True)[:NAMED_FLIPS]]
        flips = (f"{classes[true[i]]} -> {classes[given[i]]} ({advice.rate[i]:.0%})" for i in worst)
        yield (
            f"the data shows {len(cells):,} flip(s) that the mask lacks: {', '.join(flips)}"
            f"{', …' * (len(cells) > NAMED_FLIPS)}. See report.html; advice.csv allows them"
        )
    if not checked and len(outvoted := true[advice.low > advice.high[true == given][true]].unique()):
        yield (
            f"{len(outvoted):,} class(es), such as {classes[outvoted[0]]}, seem to get another's label more "
            "often than their own. They may have exchanged names: check the mask, or check some labels"
        )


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
    if experiment.task.checked is not None:
        lines.append(experiment.task.checked.summary())
    if experiment.start is not None:
        lines.append(experiment.start.summary(dataset.classes))
    if experiment.method.uses_mask and (mask := experiment.task.mask) is not None:
        lines.append(f"the mask allows {mask.nnz - mask.num_classes:,} flip(s)")
    causes = [settings.labels, settings.noise and f"{settings.noise} noise"]
    if cause := " and ".join(filter(None, causes)):
        lines.append(f"{cause} changed {experiment.labels_changed():.1%} of the labels trained on")
    return lines
