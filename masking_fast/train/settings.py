"""What the user asks of a run."""

import math
from dataclasses import dataclass, replace
from typing import Any

from masking_fast._base.errors import InputError, require_known

LARGEST_LEARNING_RATE = 1e30  # Beyond it, the optimiser's own float32 arithmetic overflows.

CHOICES = {
    "estimate": ("anchor", "percentile"),
    "optimizer": ("sgd", "adamw", "muon"),
    "schedule": ("linear", "steps"),
    "precision": ("fp32", "bf16", "fp16"),
}
# BatchNorm cannot train on batches of one.
RANGES = {
    "train_limit": (2, math.inf),
    "taxonomy_depth": (1, math.inf),
    "image_size": (1, 4096),
    "epochs": (1, math.inf),
    "batch_size": (2, math.inf),
    "accumulate": (1, math.inf),
    "momentum": (0, 1),
    "weight_decay": (0, 1000),
    "seed": (0, 2**32 - 1),
    "workers": (0, 1024),
    "checkpoint_every": (0, math.inf),
}
# These say where things are and how the work is done, not what is trained. A resumed run may change them.
INCIDENTAL = (
    *("data", "labels", "sample_column", "label_column", "taxonomy", "noisy_run", "compare", "init"),
    *("compile", "cuda_graph", "workers", "checkpoint_every", "tracker", "cross_validate", "checked"),
)
# With --init, each of these that the earlier run had must be named again, or be `NO_FILE`.
CORRECTIONS, NO_FILE = ("labels", "checked"), "none"


@dataclass(frozen=True)
class Settings:
    """The options of `train`. Where one is None, the recipe chooses or it does not apply."""

    data: str | None = None
    labels: str | None = None
    sample_column: str | None = None
    label_column: str | None = None
    checked: str | None = None
    clean_train: bool = True
    train_limit: int | None = None
    noise: str | None = None

    method: str = "masking"
    mask: str | None = None
    taxonomy: str | None = None
    taxonomy_depth: int | None = None
    estimate: str | None = None
    noisy_run: str | None = None
    compare: bool = False
    cross_validate: bool | None = None

    init: str | None = None
    model: str | None = None
    pretrained: bool | None = None
    image_size: int | None = None
    flip: bool | None = None

    epochs: int | None = None
    batch_size: int | None = None
    accumulate: int = 1
    optimizer: str | None = None
    learning_rate: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    schedule: str | None = None
    seed: int = 0

    precision: str | None = None
    compile: bool = False
    cuda_graph: bool = False
    workers: int | None = None
    checkpoint_every: float = 300
    tracker: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) is not None:
                require_known(name, value, choices)
        for name, (least, most) in RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                raise InputError(f"{flag(name)} must be {bounds}, not {value}")
        if self.compare and self.method == "noisy":
            raise InputError("--method noisy is cross-entropy, so there is nothing to --compare it with")
        if self.cuda_graph and (self.compile or self.accumulate > 1):
            raise InputError(
                "--cuda-graph replays whole eager steps, so it takes no --compile or --accumulate"
            )
        if self.momentum == 1:
            raise InputError("--momentum must be below 1, or no gradient would ever fade")
        if self.taxonomy is not None and self.mask is not None:
            raise InputError("--mask and --taxonomy each say which flips are possible: name one")
        if self.taxonomy is None and self.taxonomy_depth is not None:
            raise InputError("--taxonomy-depth needs a --taxonomy")
        if self.learning_rate is not None and not 0 < self.learning_rate <= LARGEST_LEARNING_RATE:
            raise InputError(
                f"--learning-rate must be in (0, {LARGEST_LEARNING_RATE}], not {self.learning_rate}"
            )

    @property
    def mirrors(self) -> bool:
        return self.flip is not False

    def as_noisy(self) -> "Settings":
        """Those of cross-entropy on the same batches."""
        unused: dict[str, Any] = dict.fromkeys(
            ("mask", "taxonomy", "taxonomy_depth", "estimate", "noisy_run", "checked")
        )
        return replace(self, method="noisy", compare=False, **unused)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
