"""What a back end is asked to do. A job's arguments arrive checked, and in their plainest form.

A back end is a module, or on a GPU the `Passes` of gpu/passes.py. It has:

    elbo(job)                                        the `ElboPasses` of an `Elbo`
    NAME_forward(job) -> (result, saved)             for `product`, `structure` and `sigmoid`
    NAME_backward(job, saved, grad_output, wanted)   their `Gradients`
    saved_size(job)                                  the length of `saved`; sizes may be symbolic
    plain(job)                                       the job as the others take it: see packing.py
    empty_like(tensor), transpose(matrices, out)

linear_loss.py builds the job `Head` on any back end.
"""

import math
from collections.abc import Collection
from itertools import count
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from masking_fast.sparse.layout import Layout

NONE, SUM, MEAN = range(3)
REDUCTIONS = {"none": NONE, "sum": SUM, "mean": MEAN}
CHANGED_BY_HOOKS = "a tensor saved for backward has changed its dtype or shape; check saved-tensor hooks"
MOST_VOTERS, VOTERS_PER_CLASS = 8192, 4  # of one batch: the larger of the two
VOTE_SIZE = 5  # 32-bit words

Gradients = dict[str, Tensor]  # by the name of the input
Wanted = Collection[str]  # the names of the inputs that take a gradient


class LossOptions(NamedTuple):
    """All of a loss's arguments that take no gradient.

    A `normalised` job is that of a loss module. Its `theta` is `[nnz]` float32, and holds s itself in label
    order. It has no structure term, and only its logits take a gradient. If its targets are soft or smoothed,
    its leak is above 0, so no likelihood underflows. Only such a job `votes`.
    """

    layout: Layout
    allowed: Tensor | None = None  # [nnz] bool: the mask, within a wider support
    alpha: float = 0.0
    beta: float = 1.0
    structure_weight: float = 0.0
    ignore_index: int | None = None
    smoothing: float = 0.0
    reduction: int = NONE
    sign: float = 1.0  # 1 for the loss, and -1 for the ELBO
    normalised: bool = False
    votes: bool = False  # whether `saved` opens with the batch's `Votes`


class Elbo(NamedTuple):
    """The loss of some logits.

    A `normalised` job with hard targets and no smoothing may also have contiguous `[B, C, ...]` logits and
    `[B, ...]` targets. Its rows are then the pixels, and with no reduction its loss has the targets' shape.
    """

    logits: Tensor  # [B, C]
    target: Tensor  # [B] int64, or [B, C]
    theta: Tensor  # [nnz] or [B, nnz]
    leak: Tensor | None  # []; a constant stays on the CPU, wherever the logits are
    weight: Tensor | None  # [C]
    options: LossOptions

    @property
    def rows(self) -> int:
        return self.logits.shape[0] * self.pixels

    @property
    def pixels(self) -> int:
        return 1 if self.logits.dim() == 2 else math.prod(self.logits.shape[2:])

    @property
    def voters(self) -> int:
        """How many `Votes` a forward pass saves: those of the rows 0, `voter_stride`, and so on."""
        return -(-self.rows // self.voter_stride) if self.options.votes else 0

    @property
    def most_voters(self) -> int:
        """A bound on `voters` that may be symbolic. `saved` has space for so many."""
        if not self.options.votes:
            return 0
        most = torch.sym_max(MOST_VOTERS, VOTERS_PER_CLASS * self.options.layout.classes)
        return torch.sym_min(self.rows, most)  # type: ignore[return-value]

    @property
    def voter_stride(self) -> int:
        """1, or for a very large batch an odd prime, so that the voters do not line up in an image."""
        least = -(-self.rows // max(self.most_voters, 1))
        if least <= 1 or not self.options.votes:
            return 1
        return next(n for n in count(least | 1, 2) if all(n % d for d in range(3, math.isqrt(n) + 1)))

    def with_theta(self) -> "Elbo":
        """The same loss as a job that is not `normalised`."""
        if not self.options.normalised:
            return self
        theta = self.theta.index_select(0, self.options.layout.cells().place).log()
        return self._replace(theta=theta, options=self.options._replace(normalised=False, votes=False))


class Head(NamedTuple):
    """An `Elbo` whose logits are `F.linear(features, head_weight, head_bias)`. Those three share a dtype."""

    features: Tensor  # [B, D]
    head_weight: Tensor  # [C, D]
    head_bias: Tensor | None  # [C]
    target: Tensor
    theta: Tensor
    leak: Tensor | None
    weight: Tensor | None
    options: LossOptions
    trained: str  # the names of the inputs whose gradient a backward pass may ask for, with spaces between

    @property
    def voters(self) -> int:
        """A place for each row. Those that are not needed hold votes with no weight."""
        return self.features.shape[0] if self.options.votes else 0

    def loss(self, logits: Tensor, rows: slice = slice(None)) -> Elbo:
        """The loss of some rows, given their logits."""
        theta = self.theta[rows] if self.theta.dim() == 2 else self.theta
        return Elbo(logits, self.target[rows], theta, self.leak, self.weight, self.options)

    def unfused(self) -> Elbo:
        return self.loss(torch.nn.functional.linear(self.features, self.head_weight, self.head_bias))


class Product(NamedTuple):
    logits: Tensor
    theta: Tensor
    leak: Tensor | None
    layout: Layout


class Structure(NamedTuple):
    theta: Tensor
    layout: Layout
    alpha: float
    beta: float


class Sigmoid(NamedTuple):
    s: Tensor
    alpha: float
    beta: float


Job = Elbo | Head | Product | Structure | Sigmoid
LOSSES = (Elbo, Head)
NAMES: dict[type, str] = {kind: kind.__name__.lower() for kind in (Elbo, Head, Product, Structure, Sigmoid)}
# The fields that may take a gradient.
INPUTS: dict[type, tuple[str, ...]] = {
    Elbo: ("logits", "target", "theta", "leak", "weight"),
    Head: ("features", "head_weight", "head_bias", "target", "theta", "leak", "weight"),
    Product: ("logits", "theta", "leak"),
    Structure: ("theta",),
    Sigmoid: ("s",),
}


def inputs_of(job: Job) -> dict[str, Tensor | None]:
    return {name: getattr(job, name) for name in INPUTS[type(job)]}


def is_dense(job: Elbo | Head) -> bool:
    """Whether its targets are soft or smoothed, or it has none. Then every label's likelihood is needed."""
    return job.target is None or job.target.is_floating_point() or job.options.smoothing != 0


def kernels_for(job: Job) -> str:
    """A name for the kernels that serve it. A GPU back end checks each such set before its first use."""
    if not isinstance(job, LOSSES):
        return NAMES[type(job)]
    if not job.options.normalised:
        return "dense loss in theta" if is_dense(job) else "loss in theta"
    return "dense loss" if is_dense(job) else "loss of pixels" if job.target.dim() > 1 else "loss"


class Votes(NamedTuple):
    """What some rows say about the transition: one item for each. `Vote` in csrc/problem.h is the same.

    Every field is 0 for a row that is ignored, or whose likelihood is not finite. Ties go to the lower class.
    """

    label: Tensor  # int32: the given label, or a soft target's heaviest
    top: Tensor  # int32: the class with the largest logit
    probability: Tensor  # the softmax at `top`
    leaked: Tensor  # the share of P(label | x) that the leak explains
    weight: Tensor  # 1, or the label's share of a soft target's positive part

    @classmethod
    def read(cls, saved: Tensor, voters: int) -> "Votes":
        words = saved.view(torch.float32)[: voters * VOTE_SIZE].view(voters, VOTE_SIZE)
        label, top, *numbers = words.unbind(1)
        return cls(label.view(torch.int32), top.view(torch.int32), *numbers)

    def packed(self) -> Tensor:
        return torch.stack([field.view(torch.float32) for field in self], 1).flatten()


class ElboPasses(Protocol):
    """Both passes of an `Elbo`, planned once. It keeps the job's tensors but for the logits and the target.

    Each call brings those two, with the shapes, dtypes and strides of the job's. The job is `plain`. An empty
    batch has null addresses, and gives what `F.cross_entropy` gives.

    A `guess` is float32 `[2]` on the logits' device: the `grad_output` that the last backward pass got, and
    how many in a row have differed from the one before. csrc/maths/guess.h says how kernels use it.
    """

    def forward(
        self, logits: Tensor, target: Tensor, guess: Tensor | None = None, buffer: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The loss, `saved`, and `grad_logits`.

        A `guess` comes only with a sum or a mean. With one, the pass may also write `grad_logits` for the
        guessed `grad_output`, into `buffer` if there is one. Otherwise `grad_logits` is `buffer`, untouched.
        """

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
        """Writes the gradient in the logits into `grad_logits`, or with None into a fresh tensor.

        With a `guess`, both it and `grad_logits` are the forward pass's, and only the logits are `wanted`.
        It then writes nothing if the forward pass guessed right, and updates the guess. The bits are the same
        either way. With `evidence`, it adds the saved votes to that, as `rule.count` does. If nothing is
        `wanted` it does only that, and reads neither the logits nor the target.
        """


def check_saved(saved: Tensor, size: int, dtype: torch.dtype = torch.float32) -> None:
    if saved.dtype != dtype or saved.numel() != size or not saved.is_contiguous():
        raise RuntimeError(CHANGED_BY_HOOKS)
