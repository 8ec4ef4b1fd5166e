"""The CPU kernels of csrc/cpu. Tensors go over as addresses, in tuples that follow csrc/problem.h.

Whatever is made here for a kernel to read is held in a local name until the kernel returns.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from masking_fast import _kernels  # type: ignore[attr-defined]
from masking_fast.backends import rule
from masking_fast.backends.jobs import Call, Elbo, Gradients, Product, Sigmoid, Structure, check_saved
from masking_fast.layout import Layout, lasting

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_ABSENT = (0, 0, 0)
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


def saved_size(call: Call) -> int:
    if not isinstance(call, (Elbo, Product)):
        return 0
    rows, layout = call.logits.shape[0], call.layout
    log_s = layout.nnz if call.theta.dim() == 1 else rows * layout.widest_column
    return _kernels.SAVED_HEADER + log_s + (rows * _kernels.SAVED_PER_ROW if isinstance(call, Elbo) else 0)


def elbo_forward(call: Elbo) -> tuple[Tensor, Tensor]:
    loss = _SCALAR.clone() if call.reduction else empty(call.logits.shape[:1], torch.float32)
    saved = empty((saved_size(call),), torch.float32)
    held: list[Tensor] = []
    _build.elbo_forward(torch.get_num_threads(), _elbo(call, held), loss.data_ptr(), saved.data_ptr())
    return loss, saved


def elbo_backward(call: Elbo, saved: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
    gradients = _fresh(call, wanted)
    evidence = None if call.learner is None else empty((call.layout.nnz + rule.TOTALS,), torch.float32)
    held: list[Tensor] = []
    _build.elbo_backward(
        torch.get_num_threads(),
        _elbo(call, held),
        _saved(call, saved),
        (upstream.data_ptr(), 0, 0 if call.reduction else upstream.stride(0)),
        _output(gradients[0]),
        _output(gradients[1]),
        _output(gradients[2]),
        _address(gradients[3], held),
        _address(evidence, held),
    )
    return gradients if evidence is None else [*gradients, evidence]


def product_forward(call: Product) -> tuple[Tensor, Tensor]:
    out, saved = empty(call.logits.shape, torch.float32), empty((saved_size(call),), torch.float32)
    held: list[Tensor] = []
    _build.product_forward(torch.get_num_threads(), _model(call, held), _output(out), saved.data_ptr())
    return out, saved


def product_backward(call: Product, saved: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
    logits, theta, leak = gradients = _fresh(call, wanted)
    held: list[Tensor] = []
    outputs = _output(logits), _ABSENT, _output(theta), _address(leak, held), 0
    _build.product_backward(
        torch.get_num_threads(), _model(call, held), _saved(call, saved), _matrix(upstream, held), *outputs
    )
    return gradients


def structure_forward(call: Structure) -> tuple[Tensor, Tensor]:
    return _structure(call, None), empty((0,), torch.float32)


def structure_backward(call: Structure, saved: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
    return [_structure(call, upstream)]


def sigmoid_forward(call: Sigmoid) -> tuple[Tensor, Tensor]:
    return _sigmoid(call, None), empty((0,), torch.float32)


def sigmoid_backward(call: Sigmoid, saved: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
    return [_sigmoid(call, upstream.reshape(-1))]


def update(state: rule.State, layout: Layout, evidence: Tensor) -> None:
    addresses = [buffer.data_ptr() for buffer in state]
    _build.update(torch.get_num_threads(), _support(layout), *addresses, evidence.data_ptr())


def _structure(call: Structure, upstream: Tensor | None) -> Tensor:
    theta, layout, alpha, beta = call
    out = empty(theta.shape, theta.dtype)
    held: list[Tensor] = []
    draws = theta.shape[0] if theta.dim() == 2 else 1
    matrices = _matrix(upstream, held), _output(out)
    _build.structure(torch.get_num_threads(), _transition(theta, layout, held), draws, alpha, beta, *matrices)
    return out


def _sigmoid(call: Sigmoid, upstream: Tensor | None) -> Tensor:
    s, alpha, beta = call
    out = empty(s.shape, s.dtype)
    held: list[Tensor] = []
    matrices = _matrix(upstream, held), _output(out.view(-1))
    _build.tempered_sigmoid(
        torch.get_num_threads(), _matrix(s.reshape(-1), held), s.numel(), alpha, beta, *matrices
    )
    return out


def _fresh(call: Any, wanted: Sequence[bool]) -> Gradients:
    return [empty(x.shape, x.dtype) if want else None for x, want in zip(call, wanted, strict=False)]


def _saved(call: Call, saved: Tensor) -> int:
    check_saved(saved, saved_size(call))
    return saved.data_ptr()


def _address(vector: Tensor | None, held: list[Tensor]) -> int:
    if vector is None:
        return 0
    if not vector.is_contiguous():
        held.append(vector := vector.contiguous())
    return vector.data_ptr()


def _output(fresh: Tensor | None) -> tuple[int, int, int]:
    return _ABSENT if fresh is None else (fresh.data_ptr(), _DTYPES[fresh.dtype], fresh.shape[-1])


def _matrix(matrix: Tensor | None, held: list[Tensor]) -> tuple[int, int, int]:
    """One row or many. Rows may lie any distance apart, but each must be in one piece."""
    if matrix is None:
        return _ABSENT
    strides = matrix.stride()
    if strides[-1] != 1 or matrix.is_neg():
        matrix = empty(matrix.shape, matrix.dtype).copy_(matrix)
        strides = matrix.stride()
    held.append(matrix)
    return matrix.data_ptr(), _DTYPES[matrix.dtype], strides[0]


def _support(layout: Layout) -> tuple[int, ...]:
    return layout.packed.data_ptr(), *layout[1:]


def _transition(theta: Tensor, layout: Layout, held: list[Tensor]) -> tuple[Any, ...]:
    return _support(layout), _matrix(theta, held), theta.dim() == 2


def _model(call: Elbo | Product, held: list[Tensor]) -> tuple[Any, ...]:
    logits = call.logits
    transition = _transition(call.theta, call.layout, held)
    return logits.shape[0], _matrix(logits, held), transition, _address(call.leak, held)


def _elbo(call: Elbo, held: list[Tensor]) -> tuple[Any, ...]:
    target, ignore_index = call.target, call.ignore_index
    hard = target.dim() == 1
    return (
        _model(call, held),
        _address(target, held) if hard else 0,
        _ABSENT if hard else _matrix(target, held),
        _address(call.weight, held),
        ignore_index is not None,
        ignore_index or 0,
        call.smoothing,
        _address(call.allowed, held),
        call.alpha,
        call.beta,
        call.structure_weight,
        call.reduction,
        call.sign,
        call.learner is not None,
    )
