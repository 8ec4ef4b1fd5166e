"""The reference in the shape of a kernel back end: its backward pass runs the formulas again.

It serves the backward passes that kernels cannot, such as `create_graph=True`, and a loss that learns where
no kernel can.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from masking_fast.backends import reference, rule
from masking_fast.backends.jobs import JOBS, Call, Elbo, Gradients, Head, learns

_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality  # type: ignore[attr-defined]


def saved_size(call: Call) -> int:
    return 1


def elbo_forward(call: Elbo) -> tuple[Tensor, Tensor]:
    return reference.elbo(call), call.logits.new_zeros(1, dtype=torch.float32)


def empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def backward(
    call: Call, saved: Tensor, grad_output: Tensor, wanted: Sequence[bool], room: Tensor | None = None
) -> Gradients:
    formula = getattr(reference, JOBS[type(call)][0])
    create_graph = torch.is_grad_enabled()
    # The body of an operator runs with autograd switched off in the dispatcher.
    with torch.enable_grad(), torch._C._SetExcludeDispatchKeyGuard(_AUTOGRAD, False):  # type: ignore[attr-defined]
        # Aliases, so that a target computed from the logits is not followed back to them.
        inputs: dict[str, Any] = {
            name: value.view_as(value) if create_graph else value.detach().requires_grad_()
            for name, value, want in zip(call._fields, cast(Sequence[Tensor], call), wanted, strict=False)
            if want
        }
        result = formula(call._replace(**inputs))
        pulled = torch.autograd.grad(
            result, list(inputs.values()), grad_output, create_graph=create_graph, materialize_grads=True
        )
    found = dict(zip(inputs, pulled, strict=True))
    gradients: Gradients = [found.get(name) for name in call._fields[: len(wanted)]]
    if learns(call):
        gradients.append(rule.evidence(call.unfused() if isinstance(call, Head) else call))
    return gradients


elbo_backward = backward
update = rule.update
