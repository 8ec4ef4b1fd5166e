"""Each job as the operators `masking_fast::NAME` and `masking_fast::NAME_backward`, for code that is traced.

A loss that learns has operators of its own, `learning_NAME`, since a CUDA graph would replay one module's
addresses for every other.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any, get_type_hints
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from masking_fast._base import operators
from masking_fast._base.lineage import only_probes
from masking_fast.backends.jobs import INPUTS, LOSSES, NAMES, Elbo, Gradients, Head, Job, LossOptions, Product
from masking_fast.ops import learners
from masking_fast.ops.autograd import Memory, run_backward, run_forward, saved_size
from masking_fast.ops.step import guess_for
from masking_fast.sparse.layout import Layout

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    bool: "bool",
    str: "str",
}
_NESTED = (Layout, LossOptions)
_fields = cache(get_type_hints)

# A compiled graph has no `ctx`, so these go by the storage of a forward pass's `saved`.
_spent: WeakSet[torch.UntypedStorage] = WeakSet()  # a backward pass has learned from it
# The gradient that it wrote. As a result of the operator it could not be handed on without a copy.
_grad_logits: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()


def run(job: Job, backend: str, handle: Tensor | None) -> Tensor:
    operator = getattr(torch.ops.masking_fast, _title(type(job), handle is not None))
    return operator(*flatten(job), backend, handle)[0]


def flatten(fields: tuple[Any, ...]) -> list[Any]:
    """A job as its operator's arguments, less the back end's name and the learner's handle."""
    return [item for field in fields for item in (flatten(field) if isinstance(field, _NESTED) else [field])]


def _unflatten(kind: Any, items: Iterator[Any]) -> Any:
    return kind._make(
        _unflatten(hint, items) if hint in _NESTED else next(items) for hint in _fields(kind).values()
    )


def _schema(kind: Any) -> str:
    return ", ".join(
        _schema(hint) if hint in _NESTED else f"{_SCHEMA_TYPES[hint]} {name}"
        for name, hint in _fields(kind).items()
    )


def _title(kind: type, learning: bool) -> str:
    return f"learning_{NAMES[kind]}" if learning else NAMES[kind]


def _backward(
    job: Any, backend: str, handle: Tensor | None, saved: Tensor, grad_output: Tensor, wanted: list[str]
) -> Gradients:
    storage = saved.untyped_storage()
    learner = None
    if handle is not None and storage not in _spent and not only_probes():
        learner = learners.find(handle)
        _spent.add(storage)
    grad_logits = _grad_logits.pop(storage, None)
    guess = None if grad_logits is None else guess_for(job)
    return run_backward(job, backend, saved, grad_output, wanted, learner, grad_logits, guess)


def _define_operators(kind: Any, learning: bool) -> None:
    def read(arguments: tuple[Any, ...]) -> tuple[Any, str, Tensor | None]:
        items = iter(arguments)
        return _unflatten(kind, items), next(items), next(items)

    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        job, backend, _ = read(arguments)
        guess = guess_for(job) if learning and kind is Elbo else None
        result, saved, grad_logits = run_forward(job, backend, guess)
        if grad_logits is not None:
            _grad_logits[saved.untyped_storage()] = grad_logits
        return result, saved

    def fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        (job, backend, _), like = read(arguments), arguments[0]
        shape = like.shape if kind not in LOSSES else () if job.options.reduction else like.shape[:1]
        dtype = torch.promote_types(like.dtype, torch.float32) if kind in (*LOSSES, Product) else like.dtype
        saved = like.new_empty(saved_size(job, backend), dtype=dtype if kind is Head else torch.float32)
        return like.new_empty(shape, dtype=dtype), saved

    def backward(saved: Tensor, grad_output: Tensor, wanted: str, *arguments: Any) -> list[Tensor]:
        with torch.no_grad():
            gradients = _backward(*read(arguments), saved, grad_output, wanted.split())
        return [gradients[name].contiguous() for name in wanted.split()]

    def fake_backward(saved: Tensor, grad_output: Tensor, wanted: str, *arguments: Any) -> list[Tensor]:
        job, *_ = read(arguments)
        return [x.new_empty(x.shape) for x in (getattr(job, name) for name in wanted.split())]

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        (job, backend, handle), (_, saved) = read(inputs), output
        ctx.mark_non_differentiable(saved)
        ctx.memory = Memory(ctx, job, backend, saved, handle)

    def differentiate(ctx: Any, grad_output: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        backend, handle = ctx.memory.backend, ctx.memory.handle
        job, saved, wanted = ctx.memory.recall(ctx)
        if torch.is_grad_enabled():
            gradients = _backward(job, backend, handle, saved, grad_output, wanted)
        else:
            found = backward_op(saved, grad_output, " ".join(wanted), *flatten(job), backend, handle)
            gradients = dict(zip(wanted, found, strict=True))
        return *map(gradients.get, INPUTS[kind]), *[None] * (len(ctx.needs_input_grad) - len(INPUTS[kind]))

    define, title = partial(operators.define, stateful=learning), _title(kind, learning)
    schema = f"{_schema(kind)}, str backend, Tensor? handle"
    forward_op = define(title, f"({schema}) -> (Tensor, Tensor)", forward, fake_forward)
    backward_schema = f"(Tensor saved, Tensor grad_output, str wanted, {schema}) -> Tensor[]"
    backward_op = define(f"{title}_backward", backward_schema, backward, fake_backward)
    torch.library.register_autograd(forward_op, differentiate, setup_context=setup_context)


for _kind in NAMES:
    _define_operators(_kind, learning=False)
for _kind in LOSSES:
    _define_operators(_kind, learning=True)
