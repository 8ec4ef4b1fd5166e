"""Runs a model without its last layer, so that the loss can apply it and never hold all the logits."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class LastLayer:
    """The linear `layer` whose output is `model`'s. It is the submodule `name`, or with no name the model."""

    model: nn.Module
    name: str
    layer: nn.Linear

    def features(self, inputs: Tensor) -> Tensor:
        """What the layer would be given, for the model's `inputs`."""
        return self._run_with(nn.Identity(), inputs)

    def _run_with(self, stand_in: nn.Module, inputs: Tensor) -> Tensor:
        if not self.name:
            return stand_in(inputs)
        self.model.set_submodule(self.name, stand_in)
        try:
            return self.model(inputs)
        finally:
            self.model.set_submodule(self.name, self.layer)


@torch.no_grad()
def find_last_layer(model: nn.Module, example: Tensor) -> LastLayer | None:
    """None if the model pools its logits, scales them or averages two heads. `example` is a batch of one."""
    linear = [(name, layer) for name, layer in model.named_modules() if type(layer) is nn.Linear]
    if not linear:
        return None
    last = LastLayer(model.eval(), *linear[-1])
    probe = _Probe(torch.arange(last.layer.out_features, dtype=example.dtype, device=example.device))
    output = last._run_with(probe, example)
    is_last = probe.shapes == [(1, last.layer.in_features)] and torch.equal(output, probe.marks[None])
    return last if is_last else None


class _Probe(nn.Module):
    """Gives `marks` as the logits of every row, and records the shapes of its inputs."""

    def __init__(self, marks: Tensor) -> None:
        super().__init__()
        self.marks = marks
        self.shapes: list[torch.Size] = []

    def forward(self, features: Tensor) -> Tensor:
        self.shapes.append(features.shape)
        return self.marks.repeat(*features.shape[:-1], 1)
