"""A run's folder. It serves one run, and each file in it is either whole or absent."""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch

from masking_fast._base.errors import InputError
from masking_fast.audit import outputs as findings
from masking_fast.io.atomic import write_whole
from masking_fast.io.locks import holding
from masking_fast.train import ranks
from masking_fast.train.settings import flag

FORMAT_VERSION = 1
IDENTITY, SETTINGS, CHECKPOINT = "run.json", "settings.toml", "checkpoint.pt"
MODEL, MASK, LABELS, METRICS = "model.safetensors", "mask.csv", "labels.csv", "metrics.json"
COMPARISON = "comparison.json"
FILES = IDENTITY, SETTINGS, CHECKPOINT, MODEL, MASK, *findings.FILES, LABELS, METRICS, COMPARISON
LEFT_OUT = "left_out"  # In an identity: the settings that the recipe chose. Runs of release 0.1 lack it.
DIFFERENCES = {
    "data_digest": "other data or labels",
    "trained_digest": "other data or labels",
    "held_out_digests": "other data in its test or validation split",
    "mask_digest": "another mask or taxonomy",
    "init_digest": "another --init",
    "checked_digest": "other checked labels",
    "processes": "another number of processes",
}


class RunFolder:
    """Every process calls these methods. Only the first touches the disk, so machines need not share one."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def claimed(self, identity: dict[str, Any], settings: str) -> Iterator[None]:
        """Hold the folder, if it is free or holds the run of this `identity`."""
        with ranks.watched(), ExitStack() as lock:
            first, *others = ranks.on_each(lambda: identity)
            for rank, other in enumerate(others, start=1):
                if differences := _differences(other, first, "process 0"):
                    raise InputError(
                        f"process {rank} has {differences}: give every machine the same data and options"
                    )
            ranks.on_main(lambda: lock.enter_context(holding(self.path)))
            ranks.on_main(lambda: self._claim({"format_version": FORMAT_VERSION, **identity}, settings))
            try:
                yield
            except BaseException:
                if ranks.world().is_main_process and self._present() == [IDENTITY, SETTINGS]:
                    for name in (SETTINGS, IDENTITY):  # There is nothing to lose.
                        (self.path / name).unlink()
                raise

    def holds(self, name: str) -> bool:
        return ranks.on_main((self.path / name).exists)

    def read(self, name: str) -> bytes | None:
        path = self.path / name
        return ranks.on_main(lambda: path.read_bytes() if path.exists() else None)

    def identity(self) -> dict[str, Any]:
        """That of the run in the folder, if there is one."""
        stored = self.read(IDENTITY)
        return {} if stored is None else parse_json(stored, self.path / IDENTITY)

    def metrics(self) -> dict[str, Any] | None:
        """Those of a finished run."""
        stored = self.read(METRICS)
        return None if stored is None else parse_json(stored, self.path / METRICS)

    def load_checkpoint(self) -> dict[str, Any] | None:
        if (stored := self.read(CHECKPOINT)) is None:
            return None
        try:
            with zipfile.ZipFile(io.BytesIO(stored)) as archive:  # torch writes checksums, and reads none.
                if (member := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"{member} has the wrong checksum")
            return torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged archive raises many types.
            raise InputError(
                f"{self.path / CHECKPOINT} is damaged, or holds more than tensors: delete it to start again"
            ) from error

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        def write() -> None:
            torch.save(state, stored := io.BytesIO())
            write_whole(self.path / CHECKPOINT, stored.getbuffer())

        ranks.on_main(write)

    def _present(self) -> list[str]:
        return [name for name in FILES if os.path.lexists(self.path / name)]

    def _claim(self, identity: dict[str, Any], settings: str) -> None:
        present = self._present()
        if IDENTITY in present:
            self._require_same(
                parse_json((self.path / IDENTITY).read_bytes(), self.path / IDENTITY), identity
            )
        elif present:
            raise InputError(f"{self.path} already holds {', '.join(present)}: choose another --out")
        else:
            write_whole(self.path / IDENTITY, json.dumps(identity, indent=2).encode())
        if SETTINGS not in present:
            write_whole(self.path / SETTINGS, settings.encode(errors="backslashreplace"))

    def _require_same(self, saved: dict[str, Any], wanted: dict[str, Any]) -> None:
        if saved.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"{self.path / IDENTITY} has format version {saved.get('format_version')}, and this release "
                f"reads version {FORMAT_VERSION}: choose another --out"
            )
        if differences := _differences(saved, wanted, "this command"):
            go_on = f", with --init {self.path} to go on from this one" * (METRICS in self._present())
            raise InputError(
                f"the run in {self.path} has {differences}. Repeat its own command to continue it, or give "
                f"a new run another --out{go_on}"
            )


def first_unused(folder: Path) -> Path:
    """`folder` or, if it holds a run, the first of `folder/run-2`, `folder/run-3`, … that does not."""
    candidates = chain([folder], (folder / f"run-{number}" for number in count(2)))
    return next(candidate for candidate in candidates if not RunFolder(candidate)._present())


def _differences(found: dict[str, Any], wanted: dict[str, Any], other: str) -> str:
    """What `found` has and `wanted`, which is `other`'s, has not. An older run may lack a newer entry."""
    found = {**wanted, "init_digest": None, "checked_digest": None, "mask_digest": None, **found}
    names = {name for name in wanted if found[name] != wanted[name]} - {LEFT_OUT}
    names -= {"mask_digest"} if "mask" in names else set()
    names = names - {"trained_digest", "held_out_digests"} or names  # Other names or settings pick others.
    names = names - {*wanted.get(LEFT_OUT, ())} or names  # The recipe's choices follow from the others.
    return "; ".join(
        DIFFERENCES.get(name) or f"{_option(name, found)}, where {other} has {_option(name, wanted)}"
        for name in wanted
        if name in names
    )


def _option(name: str, identity: dict[str, Any]) -> str:
    value = identity[name]
    if name == "mask" and identity.get("mask_digest"):
        return "a mask from a file"
    if value is None or value == "left out":
        return f"no {flag(name)}"
    return flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)} {value}"


def parse_json(stored: bytes, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(stored))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged, or was not written by masking-fast: {error}") from error
