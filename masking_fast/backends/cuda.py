"""The CUDA kernels of csrc/cuda, as gpu/kernels.py asks for them. Arguments follow csrc/cuda/work.h."""

from torch import Tensor

from masking_fast import _cuda  # type: ignore[attr-defined]
from masking_fast._base.torch_private import current_stream
from masking_fast.backends import packing
from masking_fast.backends.gpu.plans import Grain, Plan, Sweep
from masking_fast.backends.jobs import Elbo, Sigmoid, Structure
from masking_fast.backends.packing import address, matrices, matrix, transition
from masking_fast.backends.rule import SHARPNESS

GRAIN = Grain(rows=4, cells=4, blocks=4096, holds_rows=True)
LEAST_CAPABILITY = 7, 5


def is_emulated() -> bool:
    return _cuda.EMULATED


class _Launches:
    def __init__(self, job: Elbo, plan: Plan) -> None:
        fixed_leak, leak = 0.0, job.leak
        if leak is not None and leak.is_cpu and not job.options.normalised:
            job, fixed_leak = job._replace(leak=None), leak.item()
        self.device = job.logits.get_device()
        self.stream = current_stream if self.device >= 0 else lambda device: 0
        self.loss = _cuda.Loss(self.device, packing.elbo(job), plan, fixed_leak, SHARPNESS)

    def forward(
        self,
        logits: Tensor,
        target: Tensor | None,
        result: Tensor,
        saved: Tensor,
        scratch: Tensor | None,
        grad_logits: Tensor | None,
        guess: Tensor | None,
    ) -> None:
        buffers = map(address, (logits, target, saved, scratch, grad_logits, guess, result))
        self.loss.forward(self.stream(self.device), *buffers)

    def backward(
        self,
        logits: Tensor,
        target: Tensor | None,
        saved: Tensor,
        scratch: Tensor | None,
        grad_output: Tensor,
        grad_logits: Tensor | None,
        grad_target: Tensor | None,
        tallies: Tensor | None,
        guess: Tensor | None,
        evidence: Tensor | None,
    ) -> None:
        buffers = map(
            address,
            (logits, target, saved, scratch, grad_logits, guess, grad_output, grad_target, tallies, evidence),
        )
        self.loss.backward(
            self.stream(self.device), *buffers, grad_output.stride(0) if grad_output.dim() else 0
        )


elbo = _Launches


def theta_gradient(job: Elbo, sweep: Sweep, tallies: Tensor, out: Tensor) -> None:
    _cuda.theta_gradient(*_queue(out), packing.elbo(job), sweep, tallies.data_ptr(), matrix(out))


def structure(job: Structure, sweep: Sweep, grad_output: Tensor | None, out: Tensor) -> None:
    drawn = transition(job.theta, job.layout), len(job.theta) if job.theta.dim() == 2 else 1
    _cuda.structure(*_queue(out), *drawn, job.alpha, job.beta, sweep, matrix(grad_output), matrix(out))


def sigmoid(job: Sigmoid, grad_output: Tensor | None, out: Tensor) -> None:
    ends = matrix(grad_output), matrix(out)
    _cuda.tempered_sigmoid(*_queue(out), matrix(job.s), job.s.numel(), job.alpha, job.beta, *ends)


def transpose(batch: Tensor, out: Tensor) -> None:
    _cuda.transpose(*_queue(out), *matrices(batch, out))


def _queue(tensor: Tensor) -> tuple[int, int]:
    device = tensor.get_device()
    return device, 0 if device < 0 else current_stream(device)
