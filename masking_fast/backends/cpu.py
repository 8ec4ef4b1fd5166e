"""The CPU kernels of csrc/cpu. Tensors go over as addresses, as packing.py arranges them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from masking_fast import _kernels  # type: ignore[attr-defined]
from masking_fast._base import chunks
from masking_fast.backends import rule
from masking_fast.backends.jobs import Call, Elbo, Gradients, Product, Sigmoid, Structure, check_saved
from masking_fast.backends.packing import (
    ABSENT,
    Held,
    address,
    elbo,
    matrices,
    matrix,
    model,
    output,
    support,
    transition,
)
from masking_fast.sparse.layout import Layout, lasting

WIDEST_HEAD = 512  # for our own matrix products; past it, their sums outgrow the cache
_HUGE_PAGES_FROM = 2**20  # elements
_CPU = torch.device("cpu")
with lasting():
    _SCALAR = torch.zeros((), dtype=torch.float32, device=_CPU)  # the quickest way to a fresh one is a clone

_BUILDS = dict(_kernels.cpu_kernels())
_build = next(iter(_BUILDS.values()))


def instruction_sets() -> list[str]:
    """The builds of the kernels that this CPU can run, best first."""
    return list(_BUILDS)


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Runs one build in place of the best, in every thread."""
    global _build
    if name not in _BUILDS:
        raise ValueError(f"instruction set must be one of {instruction_sets()} on this CPU, got {name!r}")
    previous, _build = _build, _BUILDS[name]
    try:
        yield
    finally:
        _build = previous


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A fresh buffer, on huge pages if it is large: faulting in small ones costs more than the kernels."""
    buffer = torch.empty(size=shape, dtype=dtype, device=_CPU)
    if buffer.numel() >= _HUGE_PAGES_FROM:
        _kernels.prefer_huge_pages(buffer.data_ptr(), buffer.nbytes)
    return buffer


def empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype)


class _Held(Held):
    room_for = staticmethod(empty_like)


def saved_size(call: Call) -> int:
    if not isinstance(call, (Elbo, Product)):
        return 0
    rows, layout = call.logits.shape[0], call.layout
    log_s = layout.nnz if call.theta.dim() == 1 else rows * layout.widest_column
    return _kernels.SAVED_HEADER + log_s + (rows * _kernels.SAVED_PER_ROW if isinstance(call, Elbo) else 0)


def elbo_forward(call: Elbo) -> tuple[Tensor, Tensor]:
    loss = _SCALAR.clone() if call.reduction else empty(call.logits.shape[:1], torch.float32)
    saved = empty((saved_size(call),), torch.float32)
    held = _Held()
    _build.elbo_forward(torch.get_num_threads(), elbo(call, held), loss.data_ptr(), saved.data_ptr())
    return loss, saved


def elbo_backward(
    call: Elbo, saved: Tensor, grad_output: Tensor, wanted: Sequence[bool], room: Tensor | None = None
) -> Gradients:
    gradients = _fresh(call, wanted) if room is None else [room, *_fresh(call[1:], wanted[1:])]
    evidence = None if call.learner is None else empty((call.layout.nnz + rule.TOTALS,), torch.float32)
    held = _Held()
    _build.elbo_backward(
        torch.get_num_threads(),
        elbo(call, held),
        _saved(call, saved),
        (grad_output.data_ptr(), 0, 0 if call.reduction else grad_output.stride(0)),
        output(gradients[0]),
        output(gradients[1]),
        output(gradients[2]),
        address(gradients[3], held),
        address(evidence, held),
    )
    return gradients if evidence is None else [*gradients, evidence]


def product_forward(call: Product) -> tuple[Tensor, Tensor]:
    out, saved = empty(call.logits.shape, torch.float32), empty((saved_size(call),), torch.float32)
    held = _Held()
    _build.product_forward(torch.get_num_threads(), model(call, held), output(out), saved.data_ptr())
    return out, saved


def product_backward(call: Product, saved: Tensor, grad_output: Tensor, wanted: Sequence[bool]) -> Gradients:
    logits, theta, leak = gradients = _fresh(call, wanted)
    held = _Held()
    outputs = output(logits), ABSENT, output(theta), address(leak, held), 0
    _build.product_backward(
        torch.get_num_threads(), model(call, held), _saved(call, saved), matrix(grad_output, held), *outputs
    )
    return gradients


def structure_forward(call: Structure) -> tuple[Tensor, Tensor]:
    return _structure(call, None), empty((0,), torch.float32)


def structure_backward(
    call: Structure, saved: Tensor, grad_output: Tensor, wanted: Sequence[bool]
) -> Gradients:
    return [_structure(call, grad_output)]


def sigmoid_forward(call: Sigmoid) -> tuple[Tensor, Tensor]:
    return _sigmoid(call, None), empty((0,), torch.float32)


def sigmoid_backward(call: Sigmoid, saved: Tensor, grad_output: Tensor, wanted: Sequence[bool]) -> Gradients:
    return [_sigmoid(call, grad_output.reshape(-1))]


def update(state: rule.State, layout: Layout, evidence: Tensor) -> None:
    addresses = [buffer.data_ptr() for buffer in state]
    _build.update(torch.get_num_threads(), support(layout), *addresses, evidence.data_ptr())


def transpose(batch: Tensor, out: Tensor) -> None:
    _build.transpose(torch.get_num_threads(), *matrices(batch, out))


def head_logits(features: Tensor, head_weight: Tensor, head_bias: Tensor | None, out: Tensor) -> None:
    """As `chunks.Products` describes this and the next."""
    if not _is_narrow(features):
        return chunks.TORCH.head_logits(features, head_weight, head_bias, out)
    held = _Held()
    _build.head_logits(
        torch.get_num_threads(), _linear(features, head_weight, head_bias, held), out.data_ptr()
    )


def head_gradients(slopes: Tensor, features: Tensor, head_weight: Tensor, out: Gradients, adds: bool) -> None:
    if not _is_narrow(features):
        return chunks.TORCH.head_gradients(slopes, features, head_weight, out, adds)
    held = _Held()
    head, addresses = _linear(features, head_weight, None, held), [address(x, held) for x in out]
    _build.head_gradients(torch.get_num_threads(), head, slopes.data_ptr(), *addresses, adds)


def _is_narrow(features: Tensor) -> bool:
    vectorised = _build is not _BUILDS["portable"]
    return vectorised and features.dtype == torch.float32 and features.shape[1] <= WIDEST_HEAD


def _linear(features: Tensor, head_weight: Tensor, head_bias: Tensor | None, held: Held) -> tuple[int, ...]:
    return len(features), *head_weight.shape, *(address(x, held) for x in (features, head_weight, head_bias))


def _structure(call: Structure, grad_output: Tensor | None) -> Tensor:
    theta, layout, alpha, beta = call
    out = empty(theta.shape, theta.dtype)
    held = _Held()
    draws = theta.shape[0] if theta.dim() == 2 else 1
    ends = matrix(grad_output, held), output(out)
    _build.structure(torch.get_num_threads(), transition(theta, layout, held), draws, alpha, beta, *ends)
    return out


def _sigmoid(call: Sigmoid, grad_output: Tensor | None) -> Tensor:
    s, alpha, beta = call
    out = empty(s.shape, s.dtype)
    held = _Held()
    flat, ends = s.reshape(-1), (matrix(grad_output, held), output(out.view(-1)))
    _build.tempered_sigmoid(torch.get_num_threads(), matrix(flat, held), s.numel(), alpha, beta, *ends)
    return out


def _fresh(call: Any, wanted: Sequence[bool]) -> Gradients:
    return [empty(x.shape, x.dtype) if want else None for x, want in zip(call, wanted, strict=False)]


def _saved(call: Call, saved: Tensor) -> int:
    check_saved(saved, saved_size(call))
    return saved.data_ptr()
