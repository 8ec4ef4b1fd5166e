"""A transition that learns by itself: what a forward pass reads of it, and what a backward pass adds."""

import copy
import threading
from pathlib import PurePath
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from masking_fast._base import torch_private
from masking_fast.backends import rule
from masking_fast.mask import Classes, Mask
from masking_fast.ops import checks, learners, trusted
from masking_fast.ops.state import StateModule, parts
from masking_fast.sparse.rates import common_flips
from masking_fast.transition import Transition

MOST_FULL_CLASSES = 100  # Up to here every flip is stored beside a mask's, so that data can overrule it.
MOST_CLASSES_WITHOUT_MASK = 2048
_CPU = torch.device("cpu")
_updating = threading.Lock()


def _mask_of(given: Mask | Classes) -> Mask:
    if isinstance(given, Mask):
        return given
    if isinstance(given, str | PurePath):
        raise ValueError(f"mask must be a Mask, got {str(given)!r}; see Mask.from_file")
    if getattr(given, "ndim", 0) > 1:
        raise ValueError(f"mask must be a Mask, got {type(given).__name__}; see Mask.from_dense")
    blank = Mask.identity(given)
    if blank.num_classes > MOST_CLASSES_WITHOUT_MASK:
        raise ValueError(
            f"with no mask every flip is stored, which is done for at most {MOST_CLASSES_WITHOUT_MASK:,} "
            f"classes, got {blank.num_classes:,}; pass a Mask, such as Mask.from_taxonomy or "
            "Mask.from_embeddings"
        )
    return Mask.full(blank.classes or blank.num_classes)


class Estimator(StateModule):
    """The base of the losses that learn."""

    def __init__(
        self,
        mask: Mask | Classes,
        support: Mask | None,
        transition: Any | None,
        learn: bool,
        process_group: "dist.ProcessGroup | None",
        sync: bool,
        weight: Tensor | None,
    ) -> None:
        with _CPU:
            mask = _mask_of(mask)
            widens = support is None and (learn or transition is None)  # The latter may load a learned state.
            if widens and mask.nnz < mask.num_classes**2 <= MOST_FULL_CLASSES**2:
                support = Mask.full(mask.classes or mask.num_classes)
            checks.support_of(mask, support, _CPU)
            support = mask if support is None else support
            if transition is not None and not isinstance(transition, Transition):
                transition = Transition.from_dense(transition)
            start = None if transition is None else transition.on(support)
        if weight is not None:
            checks.class_weights(weight, mask.num_classes, checks.floats("weight", weight))
        super().__init__(mask, support, start, learn, weight)
        self.process_group, self.sync = process_group, sync

    def _attach(self) -> None:
        super()._attach()
        self._handle = learners.register(self)

    @property
    def mask(self) -> Mask:
        return self._mask

    @property
    def support(self) -> Mask:
        return self._support

    def transition(self) -> Transition:
        """The transition as learned so far."""
        self._mend(_CPU)
        s = self.columns.cpu()[self._support.layout().cells().place]
        if self._anchored:
            state = rule.State._make(buffer.cpu() for buffer in parts(self._buffers))
            s = trusted.without_blur(s, state, self._support.layout())
        return Transition(self._support, s, self.leak.item())

    def learned_mask(self) -> Mask:
        """The flips that the data has shown to be common, as a `Mask` for a person to review."""
        self._mend(_CPU)
        cells, state = self._support.indices(), rule.State._make(parts(self._buffers))
        rate, samples = rule.rates((state.counts + state.evidence).cpu().double(), self._support.layout())
        common = common_flips(cells[0], cells[1], rate, samples, by_a_model=True)
        return Mask.from_pairs(cells.T[common], self._mask.classes or self._mask.num_classes)

    def extra_repr(self) -> str:
        return f"{self._mask}, learn={self.learn}"

    def __prepare_scriptable__(self) -> None:
        raise ValueError(
            f"torch.jit.script cannot compile {type(self).__name__}; "
            "delete the criterion from the model first, or use torch.compile"
        )

    # Learning

    def _transition_for(self, logits: Tensor, learns: bool) -> tuple[Tensor, Tensor, bool]:
        """For a forward pass: s in label order, the leak, and whether it learns after all."""
        transformed, compiling = torch_private.transforms_active(), torch.compiler.is_compiling()
        if transformed and learns:
            raise RuntimeError(
                f"{type(self).__name__} cannot learn under torch.func transforms; call eval() first"
            )
        replica = torch_private.is_replica(self)
        if replica and learns:
            raise RuntimeError(
                f"{type(self).__name__} cannot learn inside nn.DataParallel, which discards its replicas' "
                "buffers; call it on the gathered logits, or use DistributedDataParallel"
            )
        # Dynamo is left out because in torch 2.11 it calls every trace an export.
        exporting = compiling and torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        if transformed or exporting or replica:  # These must read the very buffers that they were given.
            return self.columns.to(logits.device, copy=True), self.leak.to(logits.device, copy=True), False
        if compiling:
            columns, leak = learners.snapshot(self._handle, logits.detach(), self._support.nnz)
            return columns, leak, learns
        return *self._snapshot(logits.device), learns

    def _read(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The transition logits and the leak, as the ops take them."""
        self._mend(device)
        place = self._support.layout(device).cells().place
        return self.columns.to(device).index_select(0, place).log(), self.leak.to(device, copy=True)

    def _snapshot(self, device: torch.device) -> tuple[Tensor, Tensor]:
        snapshots = self._snapshots
        if self.learn and self.training and (ddp := torch_private.running_ddp()) is not None:
            self._live_in(ddp)
        with _updating:
            # Activation checkpointing repeats a forward pass inside the backward pass, which may have learned
            # from another call by then. The repeat must see what the first pass saw.
            if snapshots.latest is None or not torch_private.in_backward():
                state = self._state(device)
                if not snapshots.shared:
                    with torch_private.lasting():
                        snapshots.latest, snapshots.shared = (state.columns.data, state.leak.data), True
            return snapshots.latest  # type: ignore[return-value]

    def _live_in(self, ddp: Any) -> None:
        """DDP copies its first rank's buffers to the others, which is wrong for ranks that learn apart."""
        if self.sync and torch_private.is_joining(ddp):
            raise RuntimeError(
                f"{type(self).__name__} makes an all-reduce of its own, which a rank that has left by join() "
                "would miss; pass sync=False, or give every rank as many batches"
            )
        ranks = dist.get_process_group_ranks
        if not (self.sync and {*ranks(ddp.process_group)} <= {*ranks(self.process_group)}):
            torch_private.keep_from_broadcast(ddp, set(parts(self._buffers)))

    def _synchronises(self) -> bool:
        return self.sync and dist.is_available() and dist.is_initialized()

    def _sum_over_ranks(self, tensor: Tensor) -> None:
        if self._synchronises():
            dist.all_reduce(tensor, group=self.process_group)

    def _evidence(self, device: torch.device) -> Tensor:
        state, buffer = self._vetted[1], self._buffers["evidence"]
        if state.evidence.data_ptr() != buffer.data_ptr() or buffer.device != device:  # type: ignore[union-attr]
            state = self._state(device)
        return torch.zeros_like(state.evidence) if self._synchronises() else state.evidence

    def _learn(self, evidence: Tensor) -> None:
        if evidence is not (pending := self._vetted[1].evidence):
            self._sum_over_ranks(evidence)
            pending.add_(evidence)
        if self._refresh_is_due(evidence):
            with _updating:
                self._refresh(evidence.device)

    def _refresh_is_due(self, evidence: Tensor) -> bool:
        """Counts a pass. A CUDA graph cannot replay the host's schedule, so it refreshes at every step."""
        schedule = self._schedule
        schedule.passes += 1
        if schedule.passes >= schedule.due:
            schedule.due = rule.next_refresh(schedule.due, self._support.nnz)
            return True
        return evidence.is_cuda and torch.cuda.is_current_stream_capturing()

    def _refresh(self, device: torch.device) -> None:
        state = self._state(device)
        self._detach_snapshot()
        rule.refresh(state, *self._layout(device))
        if self._anchored:
            trusted.anchor(state, self._support.layout(device))

    def _weigh_checked(
        self, device: torch.device, labels: Any, log_p: Any, unchecked: Any, ignore_index: int, learns: bool
    ) -> tuple[Any, Any, Any]:
        with _updating:
            counts, layout = trusted.as_array(self._state(device).checked), self._support.layout(device)
        if learns and not torch_private.in_backward():  # Activation checkpointing repeats a batch there.
            new = trusted.count(labels, log_p, unchecked, ignore_index, layout)
            self._sum_checked_over_ranks(new if isinstance(new, Tensor) else torch.from_numpy(new))
            trusted.take_in(counts, new, layout)
            vars(self)["_anchored"] = True
        return trusted.weights(counts, layout)

    def _sum_checked_over_ranks(self, counts: Tensor) -> None:
        self._sum_over_ranks(counts)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Estimator":
        twin = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.process_group)] = self.process_group  # a group is shared, and cannot be copied
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin
