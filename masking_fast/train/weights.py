"""`model.safetensors`: a plain classifier's state dict, with its model card as metadata."""

import json
from dataclasses import asdict
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import nn

from masking_fast.train.models import ModelCard

CARD_KEY = "masking_fast"


def serialise_classifier(model: nn.Module, card: ModelCard) -> bytes:
    # Cloning parts tied weights, which safetensors refuses.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
    return save(tensors, metadata={"format": "pt", CARD_KEY: json.dumps(asdict(card))})


def load_classifier(path: str | Path) -> tuple[nn.Module, ModelCard]:
    """A run's classifier, on the CPU and in eval mode, and its card."""
    with safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
    if CARD_KEY not in metadata:
        raise ValueError(f"{path} was not written by masking-fast: its metadata has no {CARD_KEY!r}")
    card = ModelCard(**json.loads(metadata[CARD_KEY]))
    model = card.build()
    model.load_state_dict(load_file(path))
    return model.eval(), card
