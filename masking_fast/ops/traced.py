"""Each job as the operators `masking_fast::NAME` and `masking_fast::NAME_backward`, for code that is traced.

A loss that learns has operators of its own, `learning_NAME`, since a CUDA graph would replay one module's
addresses for every other.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, get_type_hints
from weakref import WeakSet

import torch
from torch import Tensor

from masking_fast._base import operators
from masking_fast.backends.jobs import JOBS, LOSSES, Call, Head, Product, learns
from masking_fast.ops.autograd import passes_of, recall, remember, run_backward
from masking_fast.sparse.layout import Layout

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
}
# The saved buffers of the traced forward passes whose backward pass has run.
_spent: WeakSet[torch.UntypedStorage] = WeakSet()


def run(call: Call, backend: str) -> Tensor:
    operator = getattr(torch.ops.masking_fast, _title(type(call), learns(call)))
    return operator(*flatten(call), backend)[0]


def flatten(call: Call) -> list[Any]:
    """A call as its operator's arguments, less the last: the name of the back end."""
    return [item for field in call for item in (field if isinstance(field, Layout) else [field])]


def _title(kind: type, learning: bool) -> str:
    return f"learning_{JOBS[kind][0]}" if learning else JOBS[kind][0]


def _spend(saved: Tensor) -> bool:
    """Whether this is the first backward pass to use `saved`. A compiled graph has no `ctx` to ask."""
    first = saved.untyped_storage() not in _spent
    _spent.add(saved.untyped_storage())
    return first


def _define_operators(kind: Any, learning: bool) -> None:
    name, count = JOBS[kind]
    fields = get_type_hints(kind)
    parts = [get_type_hints(Layout) if hint is Layout else {field: hint} for field, hint in fields.items()]
    schema = ", ".join(f"{_SCHEMA_TYPES[hint]} {field}" for part in parts for field, hint in part.items())

    def unflatten(arguments: Sequence[Any]) -> Any:
        items = iter(arguments)
        return kind(
            *(Layout(*(next(items) for _ in part)) if len(part) > 1 else next(items) for part in parts)
        )

    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        call = unflatten(arguments)
        return getattr(passes_of(call, arguments[-1]), f"{name}_forward")(call)

    def fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        call, like = unflatten(arguments), arguments[0]
        shape = like.shape if kind not in LOSSES else () if call.reduction else like.shape[:1]
        dtype = torch.promote_types(like.dtype, torch.float32) if kind in (*LOSSES, Product) else like.dtype
        size = passes_of(call, arguments[-1]).saved_size(call)
        saved = like.new_empty(size, dtype=dtype if kind is Head else torch.float32)
        return like.new_empty(shape, dtype=dtype), saved

    def backward(saved: Tensor, grad_output: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
        call, backend = unflatten(arguments), arguments[-1]
        with torch.no_grad():
            gradients = run_backward(call, backend, saved, grad_output, wanted, _spend(saved))
        return [gradient.contiguous() for gradient in gradients if gradient is not None]

    def fake_backward(
        saved: Tensor, grad_output: Tensor, wanted: list[bool], *arguments: Any
    ) -> list[Tensor]:
        return [x.new_empty(x.shape) for x, want in zip(arguments, wanted, strict=False) if want]

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        remember(ctx, unflatten(inputs), inputs[-1], output[1])

    def differentiate(ctx: Any, grad_output: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        call, backend, saved = recall(ctx)[:3]
        wanted = list(ctx.needs_input_grad[:count])
        if torch.is_grad_enabled():
            gradients = run_backward(call, backend, saved, grad_output, wanted, _spend(saved))
        else:
            found = iter(backward_op(saved, grad_output, wanted, *flatten(call), backend))
            gradients = [next(found) if want else None for want in wanted]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - count)

    define, title = partial(operators.define, stateful=learning), _title(kind, learning)
    forward_op = define(title, f"({schema}, str backend) -> (Tensor, Tensor)", forward, fake_forward)
    backward_schema = f"(Tensor saved, Tensor grad_output, bool[] wanted, {schema}, str backend) -> Tensor[]"
    backward_op = define(f"{title}_backward", backward_schema, backward, fake_backward)
    torch.library.register_autograd(forward_op, differentiate, setup_context=setup_context)


for _kind in JOBS:
    _define_operators(_kind, learning=False)
for _kind in LOSSES:
    _define_operators(_kind, learning=True)
