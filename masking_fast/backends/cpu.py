"""The CPU kernels of csrc/cpu. Tensors go over as addresses, as packing.py arranges them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from masking_fast import _kernels  # type: ignore[attr-defined]
from masking_fast._base import chunks
from masking_fast._base.torch_private import lasting
from masking_fast.backends import packing, rule
from masking_fast.backends.jobs import (
    VOTE_SIZE,
    Elbo,
    Gradients,
    Job,
    Product,
    Sigmoid,
    Structure,
    Wanted,
    check_saved,
    is_dense,
)
from masking_fast.backends.packing import ABSENT, AnyJob, address, matrix
from masking_fast.sparse.layout import Layout

WIDEST_HEAD = {"avx512": 512, "avx2": 128}  # for our own matrix products; past it, torch's are quicker
_HUGE_PAGES_FROM = 2**20  # elements
_THREADS_FROM = 2**12  # logits and cells; with fewer, a pass keeps the GIL too
_CPU = torch.device("cpu")
with lasting():
    _SCALAR = torch.zeros((), dtype=torch.float32, device=_CPU)

_BUILDS = dict(_kernels.builds())
_in_use = next(iter(_BUILDS))


def instruction_sets() -> list[str]:
    """The builds of the kernels that this CPU can run, best first."""
    return list(_BUILDS)


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Runs one build in place of the best, in every thread."""
    global _in_use
    if name not in _BUILDS:
        raise ValueError(f"instruction set must be one of {instruction_sets()} on this CPU, got {name!r}")
    previous, _in_use = _in_use, name
    _kernels.use(_BUILDS[name])
    try:
        yield
    finally:
        _in_use = previous
        _kernels.use(_BUILDS[previous])


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A fresh buffer, on huge pages if it is large: faulting in small ones costs more than the kernels."""
    buffer = torch.empty(size=shape, dtype=dtype, device=_CPU)
    if buffer.numel() >= _HUGE_PAGES_FROM:
        _kernels.prefer_huge_pages(buffer.data_ptr(), buffer.nbytes)
    return buffer


def empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype)


def plain(job: AnyJob) -> AnyJob:
    return packing.plain(job, empty_like)


def saved_size(job: Job) -> int:
    """`Saved` in csrc/cpu/batch.h lays it out."""
    if isinstance(job, Product):
        return _kernels.SAVED_HEADER + _columns_size(job, job.layout)
    if not isinstance(job, Elbo):
        return 0
    columns = 0 if job.options.normalised else _columns_size(job, job.options.layout)
    in_lanes = job.options.normalised and (job.pixels > 1 or job.options.layout.classes <= _kernels.SHORT_ROW)
    rows = 0 if is_dense(job) or in_lanes else job.rows
    return VOTE_SIZE * job.most_voters + _kernels.SAVED_HEADER + columns + _kernels.SAVED_PER_ROW * rows


def _columns_size(job: Elbo | Product, layout: Layout) -> int:
    """Of s and ln s."""
    return 2 * (layout.nnz if job.theta.dim() == 1 else job.logits.shape[0] * layout.widest_column)


class _Passes:
    """As `jobs.ElboPasses` describes. `Plan` in csrc/bindings.cpp has the order of the arguments."""

    def __init__(self, job: Elbo) -> None:
        options, size = job.options, job.logits.numel()
        threads = torch.get_num_threads if size + job.theta.numel() >= _THREADS_FROM else None
        self._forward, self._backward = _kernels.elbo_passes(packing.elbo(job), rule.SHARPNESS, threads)
        self._constants = job.theta, job.leak, job.weight, options  # The plan has only their addresses.
        self._reduced, self._saved_size = bool(options.reduction), saved_size(job)
        # A small step's time goes on fetching code, and autograd runs `empty_like` anyway. So every fresh
        # tensor comes from that, through a template that holds no memory.
        self._loss = (
            _SCALAR if options.reduction else _SCALAR.expand(job.target.shape[: job.logits.dim() - 1])
        )
        self._saved = _SCALAR.expand(self._saved_size)
        small = size < _HUGE_PAGES_FROM and job.logits.is_contiguous()
        self._empty_like = torch.empty_like if small else empty_like

    def forward(
        self, logits: Tensor, target: Tensor, guess: Tensor | None = None, buffer: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        loss, saved = torch.empty_like(self._loss), torch.empty_like(self._saved)
        if buffer is None and guess is not None:
            buffer = self._empty_like(logits)
        self._forward(logits, target, saved, guess, buffer, loss)
        return loss, saved, buffer

    def backward(
        self,
        logits: Tensor,
        target: Tensor,
        saved: Tensor,
        grad_output: Tensor,
        wanted: Wanted,
        grad_logits: Tensor | None = None,
        guess: Tensor | None = None,
        evidence: Tensor | None = None,
    ) -> Gradients:
        if guess is not None:  # This is the forward pass's own `saved`, and only the logits are wanted.
            self._backward(
                logits, target, saved, guess, grad_logits, grad_output, 0, evidence, None, None, None
            )
            return {"logits": grad_logits}  # type: ignore[dict-item]
        check_saved(saved, self._saved_size)
        theta, leak, _, _ = self._constants
        inputs: dict[str, Any] = {"logits": logits, "target": target, "theta": theta, "leak": leak}
        given = {} if grad_logits is None else {"logits": grad_logits}
        found = {name: given[name] if name in given else empty_like(inputs[name]) for name in wanted}
        grad_logits, *others = map(found.get, inputs)
        if not self._reduced:
            grad_output = grad_output.reshape(-1)
        stride = 0 if self._reduced else grad_output.stride(0)
        self._backward(logits, target, saved, None, grad_logits, grad_output, stride, evidence, *others)
        return found


elbo = _Passes


def product_forward(job: Product) -> tuple[Tensor, Tensor]:
    out, saved = empty(job.logits.shape, torch.float32), empty((saved_size(job),), torch.float32)
    _kernels.product_forward(torch.get_num_threads(), packing.product(job), matrix(out), saved.data_ptr())
    return out, saved


def product_backward(job: Product, saved: Tensor, grad_output: Tensor, wanted: Wanted) -> Gradients:
    check_saved(saved, saved_size(job))
    grad_output = packing.plain_rows(grad_output, empty_like)
    found = {name: empty_like(getattr(job, name)) for name in wanted}
    out = matrix(found.get("logits")), ABSENT, matrix(found.get("theta")), address(found.get("leak"))
    _kernels.product_backward(
        torch.get_num_threads(), packing.product(job), saved.data_ptr(), matrix(grad_output), *out
    )
    return found


def structure_forward(job: Structure) -> tuple[Tensor, Tensor]:
    return _structure(job, None), empty((0,), torch.float32)


def structure_backward(job: Structure, saved: Tensor, grad_output: Tensor, wanted: Wanted) -> Gradients:
    return {"theta": _structure(job, packing.plain_rows(grad_output, empty_like))}


def sigmoid_forward(job: Sigmoid) -> tuple[Tensor, Tensor]:
    return _sigmoid(job, None), empty((0,), torch.float32)


def sigmoid_backward(job: Sigmoid, saved: Tensor, grad_output: Tensor, wanted: Wanted) -> Gradients:
    return {"s": _sigmoid(job, _flat(grad_output))}


def transpose(batch: Tensor, out: Tensor) -> None:
    _kernels.transpose(torch.get_num_threads(), *packing.matrices(batch, out))


def head_logits(features: Tensor, head_weight: Tensor, head_bias: Tensor | None, out: Tensor) -> None:
    """As `chunks.Products` describes this and the next."""
    if not _is_narrow(features):
        return chunks.TORCH.head_logits(features, head_weight, head_bias, out)
    operands = _contiguous(features, head_weight, head_bias)
    _kernels.head_logits(torch.get_num_threads(), _linear(*operands), out.data_ptr())


def head_gradients(
    grad_logits: Tensor, features: Tensor, head_weight: Tensor, out: list[Tensor | None], adds: bool
) -> None:
    if not _is_narrow(features):
        return chunks.TORCH.head_gradients(grad_logits, features, head_weight, out, adds)
    operands = _contiguous(features, head_weight, None)
    _kernels.head_gradients(
        torch.get_num_threads(), _linear(*operands), grad_logits.data_ptr(), *map(address, out), adds
    )


def _is_narrow(features: Tensor) -> bool:
    return features.dtype == torch.float32 and features.shape[1] <= WIDEST_HEAD.get(_in_use, -1)


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [x if x is None else packing.plain_rows(x.contiguous(), empty_like) for x in tensors]


def _linear(features: Tensor, head_weight: Tensor, head_bias: Tensor | None) -> tuple[int, ...]:
    return len(features), *head_weight.shape, address(features), address(head_weight), address(head_bias)


def _structure(job: Structure, grad_output: Tensor | None) -> Tensor:
    out, draws = empty_like(job.theta), len(job.theta) if job.theta.dim() == 2 else 1
    transition = packing.transition(job.theta, job.layout)
    _kernels.structure(
        torch.get_num_threads(), transition, draws, job.alpha, job.beta, matrix(grad_output), matrix(out)
    )
    return out


def _sigmoid(job: Sigmoid, grad_output: Tensor | None) -> Tensor:
    s, out = _flat(job.s), empty_like(job.s)
    _kernels.tempered_sigmoid(
        torch.get_num_threads(),
        matrix(s),
        len(s),
        job.alpha,
        job.beta,
        matrix(grad_output),
        matrix(out.view(-1)),
    )
    return out


def _flat(tensor: Tensor) -> Tensor:
    return packing.plain_rows(tensor.reshape(-1), empty_like)
