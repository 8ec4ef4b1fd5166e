"""The kernels that a GPU back end supplies. They run on the current device and stream.

Every tensor has a last stride of 1 and any alignment, no launch is empty, and all offsets are 64-bit. The
formulas are those of csrc/maths. A transition product comes as an `Elbo` whose target is None.
"""

from enum import IntFlag
from typing import NamedTuple, Protocol

from torch import Tensor

from masking_fast.backends.gpu.plans import BackwardPlan, ForwardPlan, Grain, Sweep
from masking_fast.backends.jobs import Elbo, Sigmoid, Structure
from masking_fast.backends.rule import State
from masking_fast.sparse.layout import Layout


class Forward(NamedTuple):
    call: Elbo
    plan: ForwardPlan
    saved: Tensor
    scratch: Tensor
    result: Tensor  # float32: the loss, each row's loss, or the product
    leak: Tensor | None
    fixed_leak: float  # where `leak` is None
    odds: Tensor | None  # if given, `call.theta` and `call.leak` are to be written: ln odds, and the leak


class Backward(NamedTuple):
    """Of `call`, `theta` gives only its rank and `leak` is not read: `saved` holds both.

    `tallies` is `[plan.copies, nnz + TOTALS]` laid flat, zeroed, in the order of theta. A row with its own
    theta adds to its own copy, and any other to the copy `block % copies`. Where the call learns, the cells
    take the votes and the totals are those of the evidence. Otherwise the cells take the gradient in ln s,
    and the first two totals are the gradient in the leak and that in `structure_weight * K`.
    """

    call: Elbo
    plan: BackwardPlan
    saved: Tensor
    scratch: Tensor | None
    grad_output: Tensor  # float32, in the shape of the result; of any stride if it has one axis
    logits_gradient: Tensor | None
    target_gradient: Tensor | None
    tallies: Tensor | None


class Stage(IntFlag):
    COUNT = 1
    MIX = 2


class Kernels(Protocol):
    """Each method is one launch. A forward pass has one more before it, which normalises theta.

    That saves ln s and the leak, asserts the leak's range, and zeroes the tickets and the votes' room. With
    a structure weight it also writes the parts of K.
    """

    GRAIN: Grain

    def hard_forward(self, work: Forward) -> None:
        """The loss for hard targets. Saves the sums of each row and of its column, and the denominator.

        It asserts each label's range. Here and in every kernel, a stray label is never used as an index.
        """

    def dense_forward(self, work: Forward) -> None:
        """The same for soft or smoothed targets, or the product. Saves no column's sums."""

    def hard_backward(self, work: Backward) -> None:
        """A multiple of the softmax over each row, then its label's sources written again in full."""

    def dense_backward(self, work: Backward) -> None:
        """By label, each one's slope goes to the scratch; then by true class, they are gathered."""

    def theta_gradient(self, call: Elbo, sweep: Sweep, tallies: Tensor, out: Tensor) -> None:
        """From `[draws, nnz + TOTALS]` tallies and `call.theta`, the structure term included."""

    def structure(self, call: Structure, sweep: Sweep, grad_output: Tensor | None, out: Tensor) -> None:
        """f(softmax(theta)), or with an `grad_output` the gradient in theta. All share one dtype."""

    def sigmoid(self, call: Sigmoid, grad_output: Tensor | None, out: Tensor) -> None:
        """f(s), or with an `grad_output` its gradient. All are flat and share one dtype."""

    def update(
        self, state: State, layout: Layout, evidence: Tensor, sweep: Sweep, scratch: Tensor, stages: Stage
    ) -> None:
        """COUNT adds the evidence to the cells' counts, and MIX writes the odds, the totals and the leak.

        COUNT leaves in `scratch` each row's votes, and then `[3, sweep.parts]` sums over the rows, for MIX.
        Both run in one launch only where there is one part.
        """

    def transpose(self, batch: Tensor, out: Tensor) -> None:
        """From `[count, height, width]` to `[count, width, height]`. Both are contiguous."""
