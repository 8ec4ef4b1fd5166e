"""The `masking-fast` command. Each command imports what it needs, so that `--help` loads no torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from masking_fast.data.errors import InputError
from masking_fast.train.methods import method_names
from masking_fast.train.settings import Settings

TRAIN_EXTRA_MODULES = {"PIL", "accelerate", "safetensors", "sklearn", "timm", "torchvision"}

app = typer.Typer(
    help="Train classifiers on noisy labels with MASKING.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(
    out: Annotated[
        Path, typer.Option(metavar="RUN", help="Folder for the results. A repeat goes into a subfolder.")
    ] = Path("runs/demo"),
) -> None:
    """Corrupt the labels of handwritten digits, then compare cross-entropy with MASKING."""
    with _one_line_errors():
        from masking_fast.train.demo import run_demo

        run_demo(out)


@app.command()
def train(
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="Folder with train/CLASS/IMAGE and test/CLASS/IMAGE.")
    ],
    out: Annotated[Path, typer.Option(metavar="RUN", help="Folder for the results.")],
    method: Annotated[str, typer.Option(help=f"One of: {', '.join(method_names())}.")] = Settings.method,
    mask: Annotated[
        str | None,
        typer.Option(
            help="Possible flips: tridiagonal, column, block, identity or full.", show_default="the noise's"
        ),
    ] = None,
    noise: Annotated[
        str | None, typer.Option(help="Corrupt the training labels first: tridiagonal, column or block.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="Any timm name, or small-cnn.", show_default="small-cnn up to 64 px, else resnet18"
        ),
    ] = None,
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Start from the model's published weights.")
    ] = Settings.pretrained,
    image_size: Annotated[
        int | None, typer.Option(help="Side of the input in pixels.", show_default="from data and model")
    ] = None,
    epochs: Annotated[int, typer.Option(help="Passes over the training images.")] = Settings.epochs,
    batch_size: Annotated[
        int | None, typer.Option(help="Images per step.", show_default="from data and model")
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option("--learning-rate", "--lr", help="Peak learning rate.", show_default="from the model"),
    ] = None,
    no_flip: Annotated[
        bool, typer.Option("--no-flip", help="Never mirror images: for digits and text.")
    ] = not Settings.flip,
    seed: Annotated[int, typer.Option(help="Fixes the noise, weights and batches.")] = Settings.seed,
) -> None:
    """Train an image classifier on class folders, and learn how their labels flip."""
    with _one_line_errors():
        settings = Settings(
            method=method,
            mask=mask,
            noise=noise,
            model=model,
            pretrained=pretrained,
            image_size=image_size,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            flip=not no_flip,
            seed=seed,
        )
        from masking_fast.train.run import run_training

        run_training(data, out, settings)


@app.command()
def info(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show which back ends are built and can run here, and why the others cannot."""
    import torch
    from rich.console import Console
    from rich.table import Table

    from masking_fast import backends

    status = backends.status()
    if as_json:
        typer.echo(json.dumps({"torch": torch.__version__, "backends": status}, indent=2))
        return
    table = Table("back end", "built", "available", "notes", box=None, pad_edge=False)
    for name, facts in status.items():
        details = dict(facts)
        flags = ["yes" if details.pop(key) else "no" for key in ("built", "available")]
        notes = [details.pop("reason"), *(f"{key}: {value}" for key, value in details.items() if value)]
        table.add_row(name, *flags, "; ".join(str(note) for note in notes if note))
    Console(markup=False, highlight=False).print(f"torch {torch.__version__}", table)


@contextmanager
def _one_line_errors() -> Iterator[None]:
    """Report what the user can mend in one line. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in TRAIN_EXTRA_MODULES:
            raise
        _fail(f'this command needs {module}: run pip install ".[train]" in the masking-fast checkout')
    except (InputError, FloatingPointError, OSError) as error:
        _fail(str(error))


def _fail(message: str) -> NoReturn:
    typer.echo(f"error: {' '.join(message.splitlines())}", err=True)
    raise typer.Exit(1)
