"""`predict` beside a run's own test pass: `python -m benchmarks.trainer.predict RUN DATA`.

DATA is the run's data, whose test split is a folder. Small images are decoded once for a whole run, so their
test pass is timed with that and without.
"""

import json
import sys
import tempfile
from pathlib import Path

from rich.progress import Progress

from benchmarks.trainer.turns import median_seconds
from masking_fast.data.pipeline import open_pipeline
from masking_fast.data.sources import read_dataset
from masking_fast.train.device_model import Classifier
from masking_fast.train.predict import run_prediction
from masking_fast.train.weights import load_run


def main(run, data, workers=0):
    test, settings = read_dataset(data).test, json.loads((run / "metrics.json").read_text())["settings"]
    classifier = Classifier(*load_run(run), settings["precision"], settings["batch_size"])

    def pipeline():
        return open_pipeline(test, settings["image_size"], workers, Progress(disable=True), classifier.device)

    opened = pipeline()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "predictions.csv")
        contestants = {
            "predict": lambda: run_prediction(run, [Path(test.list_file)], out, 1, None, workers),
            "test pass": lambda: classifier.accuracy(test, pipeline()),
            "test pass, once opened": lambda: classifier.accuracy(test, opened),
        }
        for name, seconds in median_seconds(contestants, turns=3, warm_up=1).items():
            print(f"{name}: {len(test) / seconds:,.0f} images a second", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
