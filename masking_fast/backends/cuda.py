"""The CUDA kernels of csrc/cuda, as gpu/kernels.py asks for them. Arguments follow csrc/cuda/work.h."""

from collections.abc import Callable

import torch
from torch import Tensor

from masking_fast import _cuda  # type: ignore[attr-defined]
from masking_fast.backends.gpu.kernels import Backward, Forward, Stage
from masking_fast.backends.gpu.plans import Grain, Sweep
from masking_fast.backends.jobs import Elbo, Sigmoid, Structure
from masking_fast.backends.packing import Held, address, elbo, matrices, matrix, output, support, transition
from masking_fast.backends.rule import State
from masking_fast.sparse.layout import Layout

GRAIN = Grain(rows=4, cells=4, blocks=2048)


def is_emulated() -> bool:
    return _cuda.EMULATED


def hard_forward(work: Forward) -> None:
    _forward(_cuda.hard_forward, work)


def dense_forward(work: Forward) -> None:
    _forward(_cuda.dense_forward, work)


def hard_backward(work: Backward) -> None:
    _backward(_cuda.hard_backward, work)


def dense_backward(work: Backward) -> None:
    _backward(_cuda.dense_backward, work)


def theta_gradient(call: Elbo, sweep: Sweep, tallies: Tensor, out: Tensor) -> None:
    held = Held()
    _cuda.theta_gradient(*_queue(out), elbo(call, held), sweep, tallies.data_ptr(), output(out))


def structure(call: Structure, sweep: Sweep, grad_output: Tensor | None, out: Tensor) -> None:
    theta, layout, alpha, beta = call
    held = Held()
    drawn = transition(theta, layout, held), len(theta) if theta.dim() == 2 else 1
    _cuda.structure(*_queue(out), *drawn, alpha, beta, sweep, matrix(grad_output, held), output(out))


def sigmoid(call: Sigmoid, grad_output: Tensor | None, out: Tensor) -> None:
    s, alpha, beta = call
    held = Held()
    ends = matrix(grad_output, held), output(out)
    _cuda.tempered_sigmoid(*_queue(out), matrix(s, held), s.numel(), alpha, beta, *ends)


def update(
    state: State, layout: Layout, evidence: Tensor, sweep: Sweep, scratch: Tensor, stages: Stage
) -> None:
    addresses = map(Tensor.data_ptr, (*state, evidence))
    _cuda.update(*_queue(evidence), support(layout), *addresses, sweep, scratch.data_ptr(), stages)


def transpose(batch: Tensor, out: Tensor) -> None:
    _cuda.transpose(*_queue(out), *matrices(batch, out))


def _forward(launch: Callable[..., None], work: Forward) -> None:
    call, plan, saved, scratch, result, leak, fixed_leak, odds = work
    held = Held()
    launch(
        *_queue(saved),
        plan,
        elbo(call, held),
        saved.data_ptr(),
        scratch.data_ptr(),
        result.data_ptr(),
        address(leak, held),
        fixed_leak,
        address(odds, held),
    )


def _backward(launch: Callable[..., None], work: Backward) -> None:
    call, plan, saved, scratch, grad_output, logits_gradient, target_gradient, tallies = work
    held = Held()
    launch(
        *_queue(saved),
        plan,
        elbo(call, held),
        saved.data_ptr(),
        address(scratch, held),
        grad_output.data_ptr(),
        grad_output.stride(0) if grad_output.dim() else 0,
        output(logits_gradient),
        output(target_gradient),
        address(tallies, held),
    )


def _queue(tensor: Tensor) -> tuple[int, int]:
    """The tensor's device and its current stream. The public call would make a Stream object each time."""
    device = tensor.get_device()
    return device, 0 if device < 0 else torch._C._cuda_getCurrentRawStream(device)
