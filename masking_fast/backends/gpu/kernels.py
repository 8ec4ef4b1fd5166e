"""The kernels that a GPU back end supplies. They run on their tensors' device, and its current stream.

Every job is `plain`, with any alignment. No launch is empty, and all offsets are 64-bit. The formulas are
those of csrc/maths. A transition product comes as an `Elbo` whose target is None.
"""

from typing import Protocol

from torch import Tensor

from masking_fast.backends.gpu.plans import Grain, Plan, Sweep
from masking_fast.backends.jobs import Elbo, Sigmoid, Structure


class Launches(Protocol):
    """The launches of one `Elbo`, as `jobs.ElboPasses` describes its passes. Every buffer arrives unset.

    `scratch` has `plan.forward_scratch` or `plan.backward_scratch` floats, and is None if that is 0.
    """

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
        """`result` is float32: the loss, each row's loss, or the product.

        It asserts the range of each label, and unless the job is `normalised`, that of the leak. In every
        kernel, a stray label is never used as an index. `grad_logits` comes with `guess` or not at all.
        """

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
        """`grad_output` is float32, in the shape of the result. It has any stride if it has one axis.

        `tallies` is `[plan.copies, nnz + TOTALS]` laid flat, and zeroed. Its cells, in the order of theta,
        take the gradient in ln s. Its totals take that in the leak and that in `structure_weight * K`. A row
        with its own theta adds to its own copy, and any other to the copy `block % copies`.
        Unless the job is `normalised`, neither theta nor the leak is read: `saved` holds both.
        """


class Kernels(Protocol):
    GRAIN: Grain

    def elbo(self, job: Elbo, plan: Plan) -> Launches:
        """The caller keeps the job's tensors alive. A leak on the CPU is a constant."""

    def theta_gradient(self, job: Elbo, sweep: Sweep, tallies: Tensor, out: Tensor) -> None:
        """From `[draws, nnz + TOTALS]` tallies and `job.theta`, the structure term included."""

    def structure(self, job: Structure, sweep: Sweep, grad_output: Tensor | None, out: Tensor) -> None:
        """f(softmax(theta)), or with a `grad_output` the gradient in theta. All share one dtype."""

    def sigmoid(self, job: Sigmoid, grad_output: Tensor | None, out: Tensor) -> None:
        """f(s), or with a `grad_output` its gradient. All are flat and share one dtype."""

    def transpose(self, batch: Tensor, out: Tensor) -> None:
        """From `[count, height, width]` to `[count, width, height]`. Both are contiguous."""
