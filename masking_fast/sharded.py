"""`LinearMaskingLoss` with its head split by class across ranks.

Every rank keeps the whole transition, and learns from all ranks' rows. A step makes four matrix products, and
waits for the host to learn the ranks' batch sizes. Beyond the features and their gradient, ranks exchange 2·k
+ 4 numbers for a row whose label has k sources.

Each rank holds 16·D·C / ranks bytes for its head under AdamW, and 8·rows·C / ranks for a chunk of logits. The
transition is not split: it takes 40·(nnz + C) bytes, and about ten floats a cell more during a step.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from masking_fast._base.scalars import positive
from masking_fast.backends import reference, rule, value_checks
from masking_fast.backends.reference import Sources
from masking_fast.head import TopK
from masking_fast.loss import Criterion
from masking_fast.mask import Classes, Mask
from masking_fast.ops import checks, class_parallel, fusion
from masking_fast.sparse.layout import diagonal

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class ShardedLinearMaskingLoss(Criterion):
    """`LinearMaskingLoss` with its head split by class over the ranks of a one-dimensional `mesh`.

    Each rank passes its own rows, and gets their loss and the gradients that DDP would give. Ranks may bring
    different numbers of rows, but must make the same calls. Targets are class numbers, with no smoothing.
    Other keywords are `MaskingLoss`'s, except `process_group` and `sync`.
    """

    def __init__(
        self,
        in_features: int,
        mask: Mask | Classes,
        mesh: "DeviceMesh",
        *,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        from torch.distributed import tensor  # It takes a second to load.

        if getattr(mesh, "ndim", None) != 1:
            raise ValueError(f"mesh must be a DeviceMesh of one dimension, got {mesh!r}")
        # Every rank sees every row's evidence, so there is nothing to synchronise.
        super().__init__(mask, process_group=None, sync=False, **options)
        self._refuse_smoothing()
        self._require_one_mask(mesh)
        self.linear = nn.Linear(
            positive("in_features", in_features), self._mask.num_classes, bias, "meta", dtype
        )
        seed = int(torch.randint(2**62, ())) + mesh.get_local_rank()  # Ranks are often seeded alike.
        generator, bound = torch.Generator(mesh.device_type).manual_seed(seed), in_features**-0.5
        for name, whole in list(self.linear.named_parameters()):
            shard: Any = tensor.empty(
                whole.shape, dtype=whole.dtype, device_mesh=mesh, placements=[tensor.Shard(0)]
            )
            shard.to_local().uniform_(-bound, bound, generator=generator)
            setattr(self.linear, name, nn.Parameter(shard))

    def forward(self, input: Tensor, target: Tensor, checked: Tensor | None = None) -> Tensor:
        """`input` is `[..., in_features]`, and `target` class numbers `[...]`."""
        self._refuse_smoothing()
        if checked is not None:
            return self._with_checked(
                target, checked, partial(self.forward, input), partial(self._cross_entropy, input)
            )
        operands, first, group = self._shard(input)
        job, learner = self._head_loss(operands, input, target)
        if job.target.is_floating_point():
            raise ValueError(f"target must hold class numbers for a sharded head, got {target.dtype}")

        batch, layout, ignore_index = (
            class_parallel.Batch.of(job.target, group),
            job.options.layout,
            job.options.ignore_index,
        )
        everyone = value_checks.labels(batch.gather(job.target), layout.classes, ignore_index)
        live, label = reference.live_labels(everyone, ignore_index)
        assert label is not None
        picks, cell = class_parallel.Picks.of_sources(label, live, layout, first)

        def learn(log_p: Tensor, top: Tensor, probability: Tensor) -> None:
            votes = reference.votes_of(job, Sources(picks.row, cell, log_p), label, live, top, probability)
            evidence = self._evidence(log_p.device)
            rule.count(votes, layout, evidence)
            self._learn(evidence)

        with torch.autocast(input.device.type, enabled=False):
            log_p = class_parallel.LogSoftmaxAt.apply(*operands, batch, picks, learner and learn)
        own, first_row = picks.by_rank(batch).own, sum(batch.counts[: group.rank()])
        loss = reference.elbo(job, Sources(own(picks.row) - first_row, own(cell), log_p))
        return self._with_structure(loss if job.options.reduction else loss.reshape(input.shape[:-1]), job)

    @torch.no_grad()
    def topk(self, features: Tensor, k: int = 1) -> TopK:
        """The likeliest true classes of this rank's rows, by `P(true class | input)`."""
        operands, first, group = self._shard(features)
        found = class_parallel.top_k(*operands, first, checks.top_count(k, self._mask.num_classes), group)
        return TopK(*(part.view(*features.shape[:-1], k) for part in found))

    def to_linear(self) -> nn.Linear:
        """The whole head as a plain `nn.Linear`, on every rank."""
        linear = nn.Linear(
            self.linear.in_features, self.linear.out_features, self.linear.bias is not None, "meta"
        )
        pieces: dict[str, Any] = self.linear.state_dict()
        linear.load_state_dict(
            {name: piece.full_tensor().clone() for name, piece in pieces.items()}, assign=True
        )
        return linear

    def _cross_entropy(self, features: Tensor, labels: Tensor, temperature: Tensor | None) -> Tensor:
        operands, first, group = self._shard(features)
        batch, layout = (
            class_parallel.Batch.of(labels, group),
            diagonal(self._mask.num_classes, labels.device),
        )
        everyone = value_checks.labels(batch.gather(labels), layout.classes, self.ignore_index)
        live, label = reference.live_labels(everyone, self.ignore_index)
        assert label is not None
        picks, _ = class_parallel.Picks.of_sources(label, live, layout, first)
        with torch.autocast(features.device.type, enabled=False):
            log_p = class_parallel.LogSoftmaxAt.apply(
                *fusion.tempered(operands, temperature), batch, picks, None
            )
        return log_p.new_zeros(len(labels)).masked_scatter(labels != self.ignore_index, -log_p)

    def _sum_checked_over_ranks(self, counts: Tensor) -> None:
        weight: Any = self.linear.weight
        dist.all_reduce(counts, group=weight.device_mesh.get_group())

    def _shard(self, features: Tensor) -> tuple[fusion.Operands, int, Any]:
        """The operands of this rank's classes, the number of the first, and the ranks."""
        linear: Any = self.linear
        mesh, weight = linear.weight.device_mesh, linear.weight.to_local()
        bias = None if linear.bias is None else linear.bias.to_local()
        first = -(-self._mask.num_classes // mesh.size()) * mesh.get_local_rank()  # as torch.chunk cuts
        return checks.head_operands(features, weight, bias, len(weight)), first, mesh.get_group()

    def _require_one_mask(self, mesh: "DeviceMesh") -> None:
        """With another mask, a rank would add the logits of other classes to the same sums."""
        stamp = self.get_extra_state()[None].to(mesh.device_type)
        stamps = class_parallel.Batch.of(stamp, mesh.get_group()).gather(stamp)
        if len(others := (stamps != stamps[0]).any(1).nonzero()):
            raise ValueError(
                f"mask and support must be the same on every rank, and differ on rank {int(others[0])}"
            )

    def _refuse_smoothing(self) -> None:
        if self.label_smoothing:
            raise ValueError(
                f"label_smoothing must be 0 for a sharded head, got {self.label_smoothing}: ranks would have "
                "to exchange every logit"
            )
