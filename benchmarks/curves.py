"""Several `reproduce` folders' curves in one picture: `python -m benchmarks.curves FOLDER...`."""

import json
from pathlib import Path

import typer

from masking_fast.train.reproduce.paper import COMPARISONS
from masking_fast.train.reproduce.report import curves


def main(folders: list[Path], out: Path = Path("docs/curves.png")):
    results = [json.loads((folder / "results.json").read_text()) for folder in folders]
    out.write_bytes(curves([(COMPARISONS[result["experiment"]], result["runs"]) for result in results]))


if __name__ == "__main__":
    typer.run(main)
