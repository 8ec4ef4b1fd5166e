"""A mask from the data alone, by two `noisy` runs that each judge the other's half of the samples."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from masking_fast.audit import outputs
from masking_fast.audit.shortlist import Shortlist
from masking_fast.data.dataset import Dataset
from masking_fast.io.atomic import write_whole
from masking_fast.mask import Mask
from masking_fast.train import ranks
from masking_fast.train.experiment import Experiment
from masking_fast.train.folder import MASK, MODEL, RunFolder
from masking_fast.train.halves import Halves
from masking_fast.train.loader import Loader
from masking_fast.train.results import subject_of
from masking_fast.train.self_audit import audit_out_of_sample

FOLDER = "proposal"
_IN_USE = ".mask.csv"  # A continued run needs its own mask, whatever is done to the one on show.


class Proposal:
    """The proposal of the run in `out`."""

    def __init__(self, out: Path, experiment: Experiment) -> None:
        self.out, self.place, self.experiment = out, out / FOLDER, experiment

    def exists(self) -> bool:
        return ranks.on_main((self.place / _IN_USE).exists)

    def halves(self) -> list[tuple[Path, Dataset]]:
        """The folder and the data of each noisy run."""
        return [(self.place / f"half-{n}", data) for n, data in enumerate(self._halves.datasets(), start=1)]

    def scores(self, loader: Loader) -> Shortlist | None:
        """Out of sample, if the two runs are there."""
        models = [stored for place, _ in self.halves() if (stored := RunFolder(place).read(MODEL))]
        return self._halves.score_saved(models, loader) if len(models) == 2 else None

    def make(self, models: list[bytes], loader: Loader) -> None:
        """From the saved models of the two runs."""
        run = self.experiment
        findings = audit_out_of_sample(self._halves.score_saved(models, loader), run.task)
        subject = subject_of(run.task.given, run.dataset.classes, run.settings.data, "two noisy runs")
        ranks.on_main(lambda: outputs.save(findings, self.place, subject))
        ranks.on_main(lambda: findings.advice.mask.to_file(self.place / _IN_USE))

    def read(self, log: Callable[[str], None]) -> Mask:
        """The proposed mask. A copy goes to the run's folder, for review."""
        in_use, shown = self.place / _IN_USE, self.out / MASK

        def show() -> bool:
            if not shown.exists():
                write_whole(shown, in_use.read_bytes())
            return shown.read_bytes() == in_use.read_bytes()

        if ranks.on_main(show):
            log(f"the learned mask is in {shown}, and its evidence in {self.place / outputs.REPORT}")
        else:
            log(f"{shown} has been edited, which this run ignores: hand it to --mask in a new one")
        return ranks.on_main(lambda: Mask.from_file(in_use, self.experiment.dataset.classes))

    @cached_property
    def _halves(self) -> Halves:
        return Halves(self.experiment, self.experiment.task.given)
