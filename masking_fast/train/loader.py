"""The pipelines of one command's runs."""

from rich.progress import Progress

from masking_fast.data.dataset import Split
from masking_fast.data.pipeline import Pipeline, Streamed, default_workers, digest_samples, open_pipeline
from masking_fast.train import ranks


class Loader:
    """Images are decoded or checked once, however many runs use them."""

    def __init__(self, progress: Progress, workers: int | None = None) -> None:
        self.progress = progress
        self.workers = default_workers(ranks.processes_here()) if workers is None else workers
        self._open: dict[tuple[int, int], tuple[Split, Pipeline]] = {}
        self._digests: dict[int, tuple[Split, str]] = {}

    def digest(self, split: Split) -> str:
        """Of all its samples, as this process reads them."""
        if (key := id(split.images)) not in self._digests:
            digests = ranks.on_each(lambda: digest_samples(split, self.workers, self.progress))
            self._digests[key] = split, digests[ranks.world().process_index]
        return self._digests[key][1]

    def pipeline(self, split: Split, side: int, check: bool = True) -> Pipeline:
        """With `check`, a broken image is named now. Otherwise that may wait for the batch that it is in."""
        key = id(split.images), side  # The split is kept, so that no other list of images can get its id.

        def open_and_check() -> None:
            pipeline = open_pipeline(split, side, self.workers, self.progress, ranks.world().device)
            if check and isinstance(pipeline, Streamed):
                pipeline.check(ranks.own_rows(len(split)), self.progress)
            self._open[key] = split, pipeline

        if key not in self._open:
            ranks.on_each(open_and_check)
        return self._open[key][1]
