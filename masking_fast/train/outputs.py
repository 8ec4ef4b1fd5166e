"""A run's folder: claiming it, and writing its files. Nothing in it is ever overwritten."""

import csv
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from masking_fast.data.errors import InputError
from masking_fast.train.experiment import Result
from masking_fast.train.weights import save_classifier

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold `folder` for one run, having seen that it is free and writable. A killed run holds nothing."""
    with ExitStack() as stack:
        try:
            _require_unused(folder)
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
            _require_unused(folder)  # Another run may have finished since the first look.
            _staging(folder).cleanup()
        except Timeout:
            raise InputError(f"another run is using {folder}: choose another --out") from None
        except OSError as error:
            cause = "it is a file" if folder.is_file() else error.strerror
            raise InputError(f"cannot write to --out {folder}: {cause}") from error
        yield


def first_unused(folder: Path) -> Path:
    """`folder` or, if it holds a run, the first of `folder/run-2`, `folder/run-3`, … that does not."""
    candidates = chain([folder], (folder / f"run-{number}" for number in count(2)))
    return next(candidate for candidate in candidates if not _run_files(candidate))


def save(result: Result, folder: Path) -> None:
    """Write the files aside and then move them in, so that none is ever seen half written."""
    with _staging(folder) as staging:
        for name, write in WRITERS.items():
            write(result, Path(staging, name))
        for name in WRITERS:
            Path(staging, name).rename(folder / name)


def _run_files(folder: Path) -> list[str]:
    return [name for name in WRITERS if os.path.lexists(folder / name)]


def _require_unused(folder: Path) -> None:
    if found := _run_files(folder):
        raise InputError(f"{folder} already holds {', '.join(found)}: choose another --out")


def _staging(folder: Path) -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix=".saving-", dir=folder)


def _write_model(result: Result, path: Path) -> None:
    save_classifier(result.model, result.card, path)


def _write_transition(result: Result, path: Path) -> None:
    classes, transition = result.card.classes, result.transition
    cells = zip(*transition.support.indices().tolist(), transition.values.tolist(), strict=True)
    rows = ((classes[true], classes[given], float(f"{value:.7g}")) for true, given, value in cells)
    _write_table(path, "true,given,probability", rows)


def _write_labels(result: Result, path: Path) -> None:
    classes, train = result.card.classes, result.task.dataset.train
    samples = zip(train.names, result.labels.tolist(), train.labels.tolist(), strict=True)
    _write_table(path, "path,label,original", ((name, classes[a], classes[b]) for name, a, b in samples))


def _write_metrics(result: Result, path: Path) -> None:
    path.write_text(json.dumps(result.metrics, indent=2) + "\n", encoding="utf-8")


def _write_table(path: Path, header: str, rows: Iterable[Iterable[str | float]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        file.write(header + "\n")
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: str | float) -> str | float:
    """Keep a spreadsheet from running a name as a formula. Dropping one leading apostrophe undoes it."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith((*FORMULA_STARTS, "'")) else cell


# metrics.json comes last, so that it marks a complete run.
WRITERS: dict[str, Callable[[Result, Path], None]] = {
    "model.safetensors": _write_model,
    "transition.csv": _write_transition,
    "labels.csv": _write_labels,
    "metrics.json": _write_metrics,
}
