"""The `masking-fast` command. Each command imports what it needs, so that `--help` loads no torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from masking_fast._base.errors import USER_ERRORS, is_out_of_memory
from masking_fast.train.methods import method_names
from masking_fast.train.reproduce.paper import COMPARISONS
from masking_fast.train.settings import CHOICES, Settings

TRAIN_EXTRA_MODULES = {
    *("PIL", "accelerate", "matplotlib", "safetensors"),
    *("sklearn", "timm", "tomlkit", "torchvision"),
}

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


def _read_config(context: typer.Context, file: Path | None) -> None:
    """The file's values become the defaults, so they are parsed as flags are, and flags overrule them."""
    if file is not None:
        with _one_line_errors():
            from masking_fast.train.config import read_config

            context.default_map = read_config(file)


def _option(panel: str, help: str, *names: str, default: str | bool = True, **more: Any) -> Any:
    return typer.Option(*names, help=help, show_default=default, rich_help_panel=panel, **more)


def _one_of(name: str) -> str:
    return f"One of: {', '.join(CHOICES[name])}."


_data, _method, _model, _training, _running = (
    partial(_option, panel) for panel in ("Data", "Method", "Model", "Training", "Running")
)
RECIPE, WORKERS = "chosen for the data", "one for each core, up to 16"
MASK_HELP = "The label flips to expect: a file, or tridiagonal, column, block, identity, full or clothing1m."

# The options that `train` and `reproduce` share.
TrainLimit = Annotated[int | None, _data("Train on a fixed random sample of this many images.")]
Model = Annotated[
    str | None,
    _model("Any timm name, or fast-cnn, wide-cnn, tiny-cnn, small-cnn or paper-cnn.", default=RECIPE),
]
Pretrained = Annotated[bool | None, _model("Start from the model's published weights.", default=RECIPE)]
ImageSize = Annotated[int | None, _model("Side of the input in pixels.", default=RECIPE)]
Epochs = Annotated[int | None, _training("Passes over the training images.", default=RECIPE)]
BatchSize = Annotated[int | None, _training("Images in one batch of one process.", default=RECIPE)]
Precision = Annotated[str | None, _running(_one_of("precision"), default="the device's fastest")]
Compile = Annotated[bool, _running("Run the model through torch.compile.")]
SampleColumn = Annotated[str | None, _data("The column of a table that names the samples.", metavar="NAME")]
LabelColumn = Annotated[str | None, _data("The column of a table that holds the labels.", metavar="NAME")]
Workers = Annotated[int | None, _running("Processes that decode images.", default=WORKERS)]


@app.command()
def train(
    context: typer.Context,
    data: Annotated[
        str,
        typer.Argument(
            metavar="DATA", help="A folder of images or features, a table of path,label, cifar10 or cifar100."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="RUN", help="Folder for the checkpoint and the results.")],
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="TOML options, which flags override.", callback=_read_config, is_eager=True
        ),
    ] = None,
    labels: Annotated[
        str | None, _data("Train on the images and labels in this table of path,label.", metavar="FILE")
    ] = None,
    sample_column: SampleColumn = None,
    label_column: LabelColumn = None,
    checked: Annotated[
        str | None, _data("Learn from these verified labels too: a table of sample,true.", metavar="FILE")
    ] = None,
    clean_train: Annotated[bool, _data("Use a clean_train split as checked labels.")] = Settings.clean_train,
    noise: Annotated[str | None, _data("Corrupt the training labels: tridiagonal, column or block.")] = None,
    train_limit: TrainLimit = None,
    flip: Annotated[
        bool | None, _data("Mirror training images. Turn it off for digits and text.", default="on")
    ] = None,
    method: Annotated[str, _method(f"One of: {', '.join(method_names())}.")] = Settings.method,
    mask: Annotated[
        str | None,
        _method(MASK_HELP, default="learned, or that of --noise"),
    ] = None,
    taxonomy: Annotated[
        str | None, _method("Allow flips between the siblings in this file.", metavar="FILE")
    ] = None,
    taxonomy_depth: Annotated[
        int | None, _method("With --taxonomy, 2 allows cousins too.", default="1")
    ] = None,
    estimate: Annotated[
        str | None,
        _method("For a method that starts from a cross-entropy run: anchor or percentile.", default="anchor"),
    ] = None,
    noisy_run: Annotated[
        str | None,
        _method("Where that run is, or is to be made.", default="RUN/noisy", metavar="FOLDER"),
    ] = None,
    compare: Annotated[
        bool, _method("Also train cross-entropy on the same batches, and report the difference.")
    ] = Settings.compare,
    cross_validate: Annotated[
        bool | None,
        _method(
            "Score each label by a model that has not seen it, which doubles the time.",
            default="for saved features, or if the run memorises its labels",
        ),
    ] = None,
    init: Annotated[
        str | None, _model("Start from this finished run's weights and transition.", metavar="RUN")
    ] = None,
    model: Model = None,
    pretrained: Pretrained = None,
    image_size: ImageSize = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    accumulate: Annotated[int, _training("Batches whose gradients make one step.")] = Settings.accumulate,
    optimizer: Annotated[str | None, _training(_one_of("optimizer"), default=RECIPE)] = None,
    learning_rate: Annotated[
        float | None, _training("Peak learning rate.", "--learning-rate", "--lr", default=RECIPE)
    ] = None,
    momentum: Annotated[
        float | None, _training("SGD's momentum, or AdamW's first beta.", default=RECIPE)
    ] = None,
    weight_decay: Annotated[
        float | None, _training("Decay of weights, not of biases or norm layers.", default=RECIPE)
    ] = None,
    schedule: Annotated[str | None, _training(_one_of("schedule"), default=RECIPE)] = None,
    seed: Annotated[int, _training("Seed of the noise, weights and batches.")] = Settings.seed,
    precision: Precision = None,
    compile: Compile = Settings.compile,
    cuda_graph: Annotated[
        bool, _running("Replay each pass as a CUDA graph. Experimental.")
    ] = Settings.cuda_graph,
    workers: Workers = None,
    checkpoint_every: Annotated[
        float, _running("Time between checkpoints within an epoch.", metavar="SECONDS")
    ] = Settings.checkpoint_every,
    tracker: Annotated[
        list[str] | None, _running("Log to tensorboard, wandb, mlflow or another. Repeatable.")
    ] = None,
) -> None:
    """Train an image classifier, and learn how its labels flip. The same command continues a stopped run."""
    advice = "lower --batch-size and raise --accumulate, or lower --image-size, --workers or --train-limit"
    with _one_line_errors(advice):
        settings = replace(Settings(**_settings_in(context)), tracker=tuple(tracker or ()))
        from masking_fast.train.run import run_training

        run_training(out, settings)


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a finished run.")],
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Images, folders of them, or saved features.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The table to write.", show_default="printed")
    ] = None,
    top_k: Annotated[int, typer.Option(min=1, help="How many classes to give for each sample.")] = 1,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Samples in one batch.")] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=0, max=1024, help="Processes that decode images.", show_default=WORKERS),
    ] = None,
) -> None:
    """Classify new samples into a table of sample,predicted,probability. Unreadable files are listed."""
    with _one_line_errors("lower --batch-size or --workers"):
        from masking_fast.train.predict import run_prediction

        run_prediction(run, paths, out, top_k, batch_size, workers)


@app.command()
def reproduce(
    context: typer.Context,
    experiment: Annotated[
        str, typer.Argument(metavar="EXPERIMENT", help=f"One of: {', '.join(COMPARISONS)}.")
    ],
    data: Annotated[
        str | None, typer.Option(help="A copy of the data.", show_default="CIFAR is downloaded")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="Folder for runs, table and curves.", show_default="runs/EXPERIMENT-BUDGET"),
    ] = None,
    budget: Annotated[str, typer.Option(help="small, for a CPU, or paper.")] = "small",
    seeds: Annotated[int, typer.Option(help="Number of runs of each method.")] = 3,
    only: Annotated[
        list[str] | None,
        typer.Option("--method", help="Run only this method. Repeatable.", show_default="all"),
    ] = None,
    train_limit: TrainLimit = None,
    model: Model = None,
    pretrained: Pretrained = None,
    image_size: ImageSize = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    precision: Precision = None,
    compile: Compile = Settings.compile,
    workers: Workers = None,
) -> None:
    """Run one of the paper's comparisons: every method, several seeds, a table and curves. It resumes."""
    with _one_line_errors("lower --batch-size, --image-size, --workers or --train-limit"):
        from masking_fast.train.reproduce.command import run_comparison

        out = out or Path("runs", f"{experiment}-{budget}")
        run_comparison(experiment, out, budget, seeds, only or [], _settings_in(context))


@app.command()
def audit(
    logits: Annotated[
        Path, typer.Option(metavar="FILE", help="[N, C] logits or probabilities: .npy or safetensors.")
    ],
    labels: Annotated[
        Path, typer.Option(metavar="FILE", help="An array of N class numbers, or a table of path,label.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Folder for the findings.")],
    mask: Annotated[str | None, typer.Option(help=MASK_HELP, show_default="proposed")] = None,
    trained_with: Annotated[
        str, typer.Option(help="The model's loss: cross-entropy or masking.")
    ] = "cross-entropy",
    classes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Class names in the logits' order, one a line.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where the table's images are, for the report.")
    ] = None,
    checked: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Labels that a person has checked: sample,true.")
    ] = None,
    sample_column: SampleColumn = None,
    label_column: LabelColumn = None,
) -> None:
    """Find the suspect labels, and how labels flip, from any model's saved outputs."""
    with _one_line_errors("audit fewer rows at a time, or give a --mask with fewer flips"):
        from masking_fast.audit.command import run_audit
        from masking_fast.io.lists import Columns

        columns = Columns(sample_column, label_column)
        typer.echo(run_audit(logits, labels, out, mask, trained_with, classes, data, columns, checked))


def _settings_in(context: typer.Context) -> dict[str, Any]:
    """The command's options that are settings of a run, where they have a value."""
    names = {field.name for field in fields(Settings)}
    return {name: value for name, value in context.params.items() if name in names and value is not None}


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
def _one_line_errors(out_of_memory: str = "close other programs") -> Iterator[None]:
    """Report what the user can mend in one line. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in TRAIN_EXTRA_MODULES:
            raise
        _fail(f'this command needs {module}: run pip install ".[train]" in the masking-fast checkout')
    except BrokenPipeError:  # As after `| head`, where Typer ends quietly.
        raise
    except Exception as error:
        if is_out_of_memory(error):
            _fail(f"out of memory: {out_of_memory}")
        if isinstance(error, USER_ERRORS):
            _fail(str(error))
        raise


def _fail(message: str) -> NoReturn:
    typer.echo(f"error: {' '.join(message.splitlines())}", err=True)
    raise typer.Exit(1)
