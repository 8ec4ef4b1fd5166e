"""The Triton kernels, as gpu/kernels.py describes them: here each is given its arguments and launched."""

from typing import Any

from torch import Tensor

from masking_fast.backends import rule
from masking_fast.backends.gpu.plans import WARP, Grain, Sweep
from masking_fast.backends.jobs import Elbo, Sigmoid, Structure
from masking_fast.backends.triton import dense, hard, language, support
from masking_fast.backends.triton.sigmoid import tempered_sigmoid
from masking_fast.backends.triton.transpose import transpose_tiles

Backward = Forward = Stage = Any
GRAIN = Grain(rows=1, cells=1, blocks=8192, holds_rows=False)
LEAST_CAPABILITY = 8, 0
_SIGMOID_BLOCK = 2048
_FORWARD_REGISTERS, _DENSE_REGISTERS = 96, 128  # given no limit, ptxas spills a few to fit one more block
_ASSERTS = {"debug": True, "sanitize_overflow": False}  # Triton drops asserts unless it is debugging


def is_emulated() -> bool:
    return language.INTERPRETED.value


def _normalise(work: Forward) -> None:
    call, plan, snapshot = work.call, work.plan, work.odds is not None
    support.normalise[plan.sweep.blocks, plan.sweep.parts](
        **_sweep(call.theta if work.odds is None else work.odds, call, plan.sweep),
        leak=work.leak,
        fixed_leak=work.fixed_leak,
        theta_snapshot=call.theta if snapshot else None,
        leak_snapshot=call.leak if snapshot else None,
        allowed=call.allowed,
        saved=work.saved,
        scratch=work.scratch,
        structure_weight=call.structure_weight,
        log_s_at=plan.saved.log_s,
        costs_at=plan.scratch.costs,
        **_ASSERTS,
    )


def hard_forward(work: Forward, tabled: bool = False) -> None:
    grid = work.plan.grid
    _normalise(work)
    hard.forward[grid.blocks, grid.splits](
        **_forward(work),
        stretches_at=work.plan.scratch.stretches,
        stretch=grid.stretch,
        TABLED=tabled,
        maxnreg=_FORWARD_REGISTERS,
    )


def dense_forward(work: Forward) -> None:
    _normalise(work)
    dense.forward[work.plan.grid.blocks, 1](**_forward(work), **_dense(work.call))


def hard_backward(work: Backward, tabled: bool = False) -> None:
    grid, logits, gradient = work.plan.grid, work.call.logits, work.logits_gradient
    congruent = gradient is not None and not (
        (logits.data_ptr() - gradient.data_ptr()) % 16
        or (logits.stride(0) - gradient.stride(0)) * logits.itemsize % 16
    )
    hard.backward[grid.blocks, grid.splits](
        **_backward(work), stretch=grid.stretch, CONGRUENT=congruent and not tabled, TABLED=tabled
    )


def dense_backward(work: Backward) -> None:
    dense.backward[work.plan.grid.blocks, 1](
        **_backward(work), **_dense(work.call), scratch=work.scratch, target_gradient=work.target_gradient
    )


def theta_gradient(call: Elbo, sweep: Sweep, tallies: Tensor, out: Tensor) -> None:
    tallies = tallies.view(-1, call.layout.nnz + rule.TOTALS)
    _theta_gradient(call, sweep, tallies, out, call.allowed, call.structure_weight, tallied=True)


def structure(call: Structure, sweep: Sweep, grad_output: Tensor | None, out: Tensor) -> None:
    if grad_output is None:
        support.structure[sweep.blocks, sweep.parts](**_sweep(call.theta, call, sweep), out=out)
    else:
        _theta_gradient(call, sweep, grad_output, out, None, 0.0, tallied=False)


def sigmoid(call: Sigmoid, grad_output: Tensor | None, out: Tensor) -> None:
    size = out.numel()
    tempered_sigmoid[-(-size // _SIGMOID_BLOCK), 1](
        call.s, grad_output, out, size, call.alpha, call.beta, _SIGMOID_BLOCK, **language.options(8)
    )


def transpose(batch: Tensor, out: Tensor) -> None:
    count, height, width = batch.shape
    rows, columns = (32, 128) if width > height else (128, 32)
    tiles = count * -(-height // rows) * -(-width // columns)
    transpose_tiles[tiles, 1](batch, out, height, width, rows, columns, **language.options(8))


def _theta_gradient(
    call: Elbo | Structure,
    sweep: Sweep,
    grad_output: Tensor,
    out: Tensor,
    allowed: Tensor | None,
    structure_weight: float,
    tallied: bool,
) -> None:
    support.theta_gradient[sweep.blocks, sweep.parts](
        **_sweep(call.theta, call, sweep),
        allowed=allowed,
        grad_output=grad_output,
        grad_output_stride=grad_output.stride(0),
        out=out,
        structure_weight=structure_weight,
        TALLIED=tallied,
    )


def _sweep(theta: Tensor, call: Elbo | Structure, sweep: Sweep) -> dict[str, Any]:
    return {
        "theta": theta,
        "theta_stride": theta.stride(0),
        "draws": len(theta) if theta.dim() == 2 else 1,
        "packed": call.layout.packed,
        "classes": call.layout.classes,
        "nnz": call.layout.nnz,
        "alpha": call.alpha,
        "beta": call.beta,
        "LANES": sweep.lanes,
        "HEIGHT": sweep.height,
        "STACK": sweep.stack,
        **language.options(sweep.lanes * sweep.height * sweep.stack // WARP),
    }


def _rows(work: Forward | Backward) -> dict[str, Any]:
    call, grid, saved = work.call, work.plan.grid, work.plan.saved
    return {
        "logits": call.logits,
        "logits_stride": call.logits.stride(0),
        "labels": None if call.target is None or call.target.dim() == 2 else call.target,
        "weight": call.weight,
        "packed": call.layout.packed,
        "saved": work.saved,
        "rows": len(call.logits),
        "classes": call.layout.classes,
        "nnz": call.layout.nnz,
        "per_sample": call.theta.dim() - 1,
        "ignores": int(call.ignore_index is not None),
        "ignore_index": call.ignore_index or 0,
        "sign": call.sign,
        "log_s_at": saved.log_s,
        "row_sums_at": saved.row_sums,
        "LANES": grid.lanes,
        "HEIGHT": grid.height,
        "DEPTH": grid.depth,
        **language.options(grid.lanes * grid.height // WARP),
    }


def _forward(work: Forward) -> dict[str, Any]:
    return _rows(work) | {
        "scratch": work.scratch,
        "result": work.result,
        "structure_weight": work.call.structure_weight,
        "reduction": work.call.reduction,
        "costs_at": work.plan.scratch.costs,
        "totals_at": work.plan.scratch.totals,
        "parts": work.plan.sweep.parts,
        **_ASSERTS,
    }


def _backward(work: Backward) -> dict[str, Any]:
    return _rows(work) | {
        "grad_output": work.grad_output,
        "grad_output_stride": work.grad_output.stride(0) if work.grad_output.dim() else 0,
        "gradient": work.logits_gradient,
        "tallies": work.tallies,
        "copies": work.plan.copies,
        "LEARNS": work.call.learner is not None,
    }


def _dense(call: Elbo) -> dict[str, Any]:
    soft = call.target if call.target is not None and call.target.dim() == 2 else None
    return {
        "soft": soft,
        "soft_stride": 0 if soft is None else soft.stride(0),
        "smoothing": call.smoothing,
        "maxnreg": _DENSE_REGISTERS,
    }
