"""Virtual adversarial training (Miyato et al., TPAMI 2019): hold predictions steady where they move most."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

from masking_fast.train.device_model import Classifier
from masking_fast.train.methods.noisy import Noisy

# As shares of the length of an input. A shorter probe would be lost in 16-bit arithmetic.
RADIUS, PROBE = 0.01, 0.01


class Vat(Noisy):
    capturable = True

    def loss(self, classifier: Classifier, views: Sequence[Tensor], labels: Tensor, done: Any) -> Tensor:
        inputs, logits = classifier.inputs(views[0]), classifier(views[0])
        belief, length = logits.detach().log_softmax(1), _lengths(inputs).mean()
        # Copies, so that perturbed inputs leave BatchNorm's statistics alone.
        buffers = {name: buffer.clone() for name, buffer in classifier.model.named_buffers()}

        def divergence(shift: Tensor) -> Tensor:
            with classifier.mixed_precision():
                moved = functional_call(classifier.model, buffers, inputs + shift)
            return F.kl_div(moved.float().log_softmax(1), belief, reduction="sum", log_target=True)

        probe = (PROBE * length * _unit(torch.randn_like(inputs))).requires_grad_()
        [steepest] = torch.autograd.grad(divergence(probe), probe)  # One step of the power method.
        return self(logits, labels) + divergence(RADIUS * length * _unit(steepest)) / len(labels)


def _lengths(batch: Tensor) -> Tensor:
    return torch.linalg.vector_norm(batch, dim=tuple(range(1, batch.dim())), keepdim=True)


def _unit(batch: Tensor) -> Tensor:
    return (batch / _lengths(batch)).nan_to_num(0, 0, 0)


METHOD = Vat
