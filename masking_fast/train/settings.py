"""What the user asks of a run."""

from dataclasses import dataclass

from masking_fast.data.errors import InputError, require_known
from masking_fast.train.methods import method_names

LARGEST_LEARNING_RATE = 1e30  # Beyond it, the optimiser's own float32 arithmetic overflows.


@dataclass(frozen=True)
class Settings:
    """The options of `train`. The recipe fills in the model, image size, batch size and learning rate."""

    method: str = "masking"
    mask: str | None = None
    noise: str | None = None
    model: str | None = None
    pretrained: bool = False
    image_size: int | None = None
    epochs: int = 10
    batch_size: int | None = None
    learning_rate: float | None = None
    flip: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        require_known("method", self.method, method_names())
        # BatchNorm cannot train on batches of one.
        for name, least in {"image_size": 1, "epochs": 1, "batch_size": 2}.items():
            value = getattr(self, name)
            if value is not None and value < least:
                raise InputError(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
        if self.learning_rate is not None and not 0 < self.learning_rate <= LARGEST_LEARNING_RATE:
            raise InputError(
                f"--learning-rate must be in (0, {LARGEST_LEARNING_RATE}], not {self.learning_rate}"
            )
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}")
