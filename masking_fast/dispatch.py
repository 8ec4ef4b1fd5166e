"""Runs a job on its back end, under autograd.

Eager calls use an autograd.Function, which costs least. Whatever traces or intercepts operators, such as
torch.compile, gets the same passes as the operators `masking_fast::NAME` and `masking_fast::NAME_backward`.
A loss that learns has operators of its own, `learning_NAME`, since a CUDA graph would replay one module's
addresses for every other.
"""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any, get_type_hints
from weakref import WeakSet

import torch
from torch import Tensor

from masking_fast import learners, operators, value_checks
from masking_fast.backends import GPU_NAMES, KERNEL_DTYPES, KERNELS, choose, reference, replay, rule
from masking_fast.backends.head import Chunked, is_tiled
from masking_fast.backends.jobs import CHANGED_BY_HOOKS, JOBS, Call, Elbo, Gradients, Head, Product
from masking_fast.layout import Layout

_PLAIN = (Tensor, torch.nn.Parameter, type(None))
_LOSSES = (Elbo, Head)


def run(call: Call, state: rule.State | None = None) -> Tensor:
    """A `state` is for a call that `takes_snapshot`."""
    name, count = JOBS[type(call)]
    inputs: tuple[Any, ...] = call[:count]
    obstacle = _obstacle(call.weight if isinstance(call, _LOSSES) else None)
    backend = _head_backend(call, obstacle) if isinstance(call, Head) else choose(inputs[0], obstacle)
    if backend == "reference":
        call = value_checks.checked(call)
        if not _learns(call) and (obstacle or not isinstance(call, Head)):
            return getattr(reference, name)(call)
    if torch.compiler.is_compiling() or _intercepted(inputs):
        operator = getattr(torch.ops.masking_fast, f"learning_{name}" if _learns(call) else name)
        return operator(*flatten(call), backend)[0]
    return _apply(*inputs, (call, backend, state))


def takes_snapshot(logits: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Whether an eager call's first kernel can fill its theta and leak from a state, sparing two launches."""
    if choose(logits) not in GPU_NAMES or len(logits) == 0:
        return False
    return _obstacle(weight) is None and not _intercepted((logits, target, weight))


def eager_backend(tensor: Tensor) -> str | None:
    """The kernels that may be handed this tensor's memory here and now, if any."""
    if not is_plain(tensor) or tensor.dtype not in KERNEL_DTYPES:
        return None
    return None if (backend := choose(tensor)) == "reference" else backend


def is_plain(tensor: Tensor) -> bool:
    """Whether it has memory, and nothing is tracing or transforming what is done with it."""
    return _obstacle(None) is None and not _intercepted([tensor]) and _in_memory(tensor)


def tiles(call: Head) -> bool:
    """Whether a head would run on kernels that keep its logits in registers."""
    return is_tiled(call) and _head_backend(call, _obstacle(call.weight)) == "triton"


def flatten(call: Call) -> list[Any]:
    """A call as its operator's arguments, less the last: the name of the back end."""
    return [item for field in call for item in (field if isinstance(field, Layout) else [field])]


def _learns(call: Call) -> bool:
    return isinstance(call, _LOSSES) and call.learner is not None


def _passes(call: Call, backend: str) -> Any:
    if not isinstance(call, Head):
        return KERNELS[backend]
    if backend == "triton" and is_tiled(call):
        return import_module("masking_fast.backends.triton.tiled")
    return Chunked(KERNELS[backend])


def _head_backend(call: Head, obstacle: str | None) -> str:
    return choose(call.head_weight.T, obstacle, "triton" if is_tiled(call) else None)


def _obstacle(weight: Tensor | None) -> str | None:
    """Why only the reference can serve, if that is so."""
    if torch._C._are_functorch_transforms_active():
        return "kernels do not run under torch.func transforms"
    if torch.autograd.forward_ad._current_level >= 0:
        return "kernels have no forward-mode derivatives"
    if weight is not None and weight.requires_grad:
        return "kernels give no gradient for weight"
    return None


def _intercepted(inputs: Sequence[Any]) -> bool:
    for tensor in inputs:
        if type(tensor) not in _PLAIN:
            return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def _in_memory(tensor: Tensor) -> bool:
    """Autograd also sends zeros that have no memory, negations not yet made, and batches of gradients."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor() and not tensor.is_neg()


def _backward(
    call: Call, backend: str, saved: Tensor, upstream: Tensor, wanted: Sequence[bool], learn: bool
) -> Gradients:
    name, count = JOBS[type(call)]
    if torch.is_grad_enabled() or not _in_memory(upstream):  # the first is create_graph=True
        gradients = replay.backward(call, saved, upstream, wanted)
    else:
        gradients = getattr(_passes(call, backend), f"{name}_backward")(call, saved, upstream, wanted)
    if len(gradients) > count:
        evidence: Any = gradients.pop()
        if learn:
            learners.learn(call.learner, evidence, backend)  # type: ignore[union-attr, arg-type]
    return gradients


def _remember(ctx: Any, call: Call, backend: str, saved: Tensor) -> None:
    count = JOBS[type(call)][1]
    tensors = *call[:count], saved
    # Activation checkpointing makes saved tensors again. By then another back end may serve, which lays
    # `saved` out its own way, and a learner may have moved on from theta and the leak. So it gets neither.
    remade = count - 3 if _learns(call) else count
    ctx.save_for_backward(*tensors[:remade])
    ctx.job = [type(call), call[count:], backend, _forms(tensors[:remade]), tensors[remade:], True]


def _forms(tensors: Sequence[Any]) -> list[Any]:
    return [(x.dtype, x.shape) for x in tensors if x is not None]


def _recall(ctx: Any) -> tuple[Call, str, Tensor, bool]:
    """What `_remember` was given, and whether this is the first backward pass to ask."""
    kind, settings, backend, forms, kept, first = job = ctx.job
    if _forms(remade := ctx.saved_tensors) != forms:
        raise RuntimeError(CHANGED_BY_HOOKS)
    *inputs, saved = remade + kept
    job[4:] = kept if torch._C._autograd._get_current_graph_task_keep_graph() else (), False
    return kind(*inputs, *settings), backend, saved, first


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        call, backend, state = arguments[-1]
        forward = getattr(_passes(call, backend), f"{JOBS[type(call)][0]}_forward")
        result, saved = forward(call) if state is None else forward(call, state)
        _remember(ctx, call, backend, saved)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        call, backend, saved, first = _recall(ctx)
        return *_backward(call, backend, saved, upstream, ctx.needs_input_grad[:-1], first), None


# Function.apply only adds support for torch.func, which never comes this way.
_apply = super(torch.autograd.Function, _Eager).apply  # type: ignore[misc]

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
}
# The saved buffers of the traced forward passes whose backward pass has run.
_spent: WeakSet[torch.UntypedStorage] = WeakSet()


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
        return getattr(_passes(call, arguments[-1]), f"{name}_forward")(call)

    def fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        call, like = unflatten(arguments), arguments[0]
        shape = like.shape if kind not in _LOSSES else () if call.reduction else like.shape[:1]
        dtype = torch.promote_types(like.dtype, torch.float32) if kind in (*_LOSSES, Product) else like.dtype
        size = _passes(call, arguments[-1]).saved_size(call)
        saved = like.new_empty(size, dtype=dtype if kind is Head else torch.float32)
        return like.new_empty(shape, dtype=dtype), saved

    def backward(saved: Tensor, upstream: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
        with torch.no_grad():
            gradients = _backward(unflatten(arguments), arguments[-1], saved, upstream, wanted, _spend(saved))
        return [gradient.contiguous() for gradient in gradients if gradient is not None]

    def fake_backward(saved: Tensor, upstream: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x, want in zip(arguments, wanted, strict=False) if want]

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        _remember(ctx, unflatten(inputs), inputs[-1], output[1])

    def differentiate(ctx: Any, upstream: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        call, backend, saved = _recall(ctx)[:3]
        wanted = list(ctx.needs_input_grad[:count])
        if torch.is_grad_enabled():
            gradients = _backward(call, backend, saved, upstream, wanted, _spend(saved))
        else:
            found = iter(backward_op(saved, upstream, wanted, *flatten(call), backend))
            gradients = [next(found) if want else None for want in wanted]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - count)

    define, title = partial(operators.define, stateful=learning), f"learning_{name}" if learning else name
    forward_op = define(title, f"({schema}, str backend) -> (Tensor, Tensor)", forward, fake_forward)
    backward_schema = f"(Tensor saved, Tensor upstream, bool[] wanted, {schema}, str backend) -> Tensor[]"
    backward_op = define(f"{title}_backward", backward_schema, backward, fake_backward)
    torch.library.register_autograd(forward_op, differentiate, setup_context=setup_context)


for _kind in JOBS:
    _define_operators(_kind, learning=False)
for _kind in _LOSSES:
    _define_operators(_kind, learning=True)
