"""The reference in the shape of a kernel back end: its backward pass runs the formulas again.

It serves `create_graph=True` for every back end, and a loss that learns where no kernel can.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from masking_fast.backends import reference, rule
from masking_fast.backends.jobs import JOBS, Call, Elbo, Gradients


def saved_size(call: Call) -> int:
    return 1


def elbo_forward(call: Elbo) -> tuple[Tensor, Tensor]:
    return reference.elbo(call), call.logits.new_zeros(1, dtype=torch.float32)


def backward(call: Call, saved: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
    formula = getattr(reference, JOBS[type(call)][0])
    inputs = {name: value for name, value, want in zip(call._fields, call, wanted, strict=False) if want}
    pull_back = torch.func.vjp(lambda given: formula(call._replace(**given)), inputs)[1]
    (found,) = pull_back(upstream)
    gradients: Gradients = [found.get(name) for name in call._fields[: len(wanted)]]
    if isinstance(call, Elbo) and call.learner is not None:
        gradients.append(rule.evidence(call))
    return gradients


elbo_backward = backward
update = rule.update
