"""`model.safetensors`: a plain classifier's state dict, with its model card as metadata."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import nn

from masking_fast._base.errors import InputError
from masking_fast.train.folder import METRICS, MODEL
from masking_fast.train.models import ModelCard

CARD_KEY = "masking_fast"
# safetensors refuses a header of 100 MB, and escapes the card once more, which can double it.
LARGEST_CARD = 45_000_000


def serialise_classifier(model: nn.Module, card: ModelCard) -> bytes:
    # Cloning parts tied weights, which safetensors refuses.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
    if len(stored := json.dumps(asdict(card))) > LARGEST_CARD:  # metrics.json has the names too.
        stored = json.dumps(asdict(replace(card, classes=[])))
    return save(tensors, metadata={"format": "pt", CARD_KEY: stored})


def load_classifier(path: str | Path) -> tuple[nn.Module, ModelCard]:
    """A run's classifier, on the CPU and in eval mode, and its card."""
    with safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
    if CARD_KEY not in metadata:
        raise ValueError(f"{path} was not written by masking-fast: its metadata has no {CARD_KEY!r}")
    card = ModelCard(**json.loads(metadata[CARD_KEY]))
    if not card.classes:
        if not (metrics := Path(path).with_name(METRICS)).is_file():
            raise ValueError(f"{path} has no room for its class names: keep the run's {METRICS} beside it")
        card = replace(card, classes=json.loads(metrics.read_bytes())["classes"])
    model = card.build()
    model.load_state_dict(load_file(path))
    return model.eval(), card


def load_run(run: Path) -> tuple[nn.Module, ModelCard]:
    """The same for a command, from a run's folder."""
    if run.is_file():
        raise InputError(f"{run} is a file: name the folder of a finished run")
    if not (run / MODEL).is_file():
        raise InputError(f"{run} holds no finished run: it has no {MODEL}")
    try:
        return load_classifier(run / MODEL)
    except (SafetensorError, ValueError, TypeError) as error:
        raise InputError(f"cannot load {run / MODEL}: {error}") from error
