"""A transition that learns by itself: its state, and how that moves, is copied and is saved."""

import copy
import threading
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from masking_fast._base import torch_private
from masking_fast._base.modules import keeping_dtype
from masking_fast.backends import rule
from masking_fast.mask import Classes, Mask
from masking_fast.ops import checks, learners, trusted
from masking_fast.ops.stamp import Stamp
from masking_fast.sparse.layout import Layout
from masking_fast.sparse.rates import common_flips
from masking_fast.transition import Transition

MOST_FULL_CLASSES = 100  # Up to here every flip is stored beside a mask's, so that data can overrule it.
MOST_CLASSES_WITHOUT_MASK = 2048
_VERSION_1 = ("counts", "prior", "least_tilt", "prior_leak", "odds", "leak")  # its buffers
_CPU = torch.device("cpu")
_parts = itemgetter(*rule.State._fields)
_updating = threading.Lock()


class _Snapshots:
    latest: tuple[Tensor, Tensor] | None = None  # `columns` and `leak`, as the last forward pass saw them
    shared = False  # whether those still share the buffers' memory


class _Schedule:
    """The host's count of learning passes. It is no attribute of the module, as those are slow to set."""

    def __init__(self, nnz: int, passes: int = 0) -> None:
        self.passes, self.due = passes, 0
        while self.due <= passes:
            self.due = rule.next_refresh(self.due, nnz)


def _is_narrowed(buffer: Tensor, original: Tensor) -> bool:
    """FSDP casts buffers to 16 bits behind their module's back. Counts would overflow, or stop growing."""
    comparable = buffer.dtype != original.dtype and buffer.device == original.device
    return comparable and torch.equal(buffer, original.to(buffer.dtype))


def _mask_of(given: Mask | Classes) -> Mask:
    if isinstance(given, Mask):
        return given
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


class Estimator(nn.Module):
    """The base of the losses that learn. Its buffers are the fields of `rule.State`."""

    columns: Tensor
    leak: Tensor
    _anchored = False  # whether it has counted checked labels

    def __init__(
        self,
        mask: Mask | Classes,
        support: Mask | None,
        transition: Any | None,
        learn: bool,
        process_group: "dist.ProcessGroup | None",
        sync: bool,
    ) -> None:
        super().__init__()
        with _CPU:
            mask = _mask_of(mask)
            widens = support is None and (learn or transition is None)  # The latter may load a learned state.
            if widens and mask.nnz < mask.num_classes**2 <= MOST_FULL_CLASSES**2:
                support = Mask.full(mask.classes or mask.num_classes)
            checks.support_of(mask, support, _CPU)
            self._mask, self._support = mask, mask if support is None else support
            if transition is not None and not isinstance(transition, Transition):
                transition = Transition.from_dense(transition)
            self._start = None if transition is None else transition.on(self._support)
        self.learn, self.process_group, self.sync = learn, process_group, sync
        self._attach()
        self._begin(torch.get_default_device())

    @property
    def mask(self) -> Mask:
        return self._mask

    @property
    def support(self) -> Mask:
        return self._support

    def reset_parameters(self) -> None:
        """Forgets all that was learned."""
        self._begin(self.columns.device)

    def transition(self) -> Transition:
        """The transition as learned so far."""
        s = self.columns.cpu()[self._support.layout().cells().place]
        if self._anchored:
            state = rule.State._make(buffer.cpu() for buffer in _parts(self._buffers))
            s = trusted.without_blur(s, state, self._support.layout())
        return Transition(self._support, s, self.leak.item())

    def learned_mask(self) -> Mask:
        """The flips that the data has shown to be common, as a `Mask` for a person to review."""
        cells, state = self._support.indices(), rule.State._make(_parts(self._buffers))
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
        # Dynamo is left out because in torch 2.11 it calls every trace an export.
        exporting = compiling and torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        if transformed or exporting:  # These need to see where the tensors come from.
            return self.columns.to(logits.device, copy=True), self.leak.to(logits.device, copy=True), False
        if compiling:
            columns, leak = learners.snapshot(self._handle, logits.detach(), self._support.nnz)
            return columns, leak, learns
        return *self._snapshot(logits.device), learns

    def _read(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The transition logits and the leak, as the ops take them."""
        place = self._support.layout(device).cells().place
        return self.columns.to(device).index_select(0, place).log(), self.leak.to(device, copy=True)

    def _begin(self, device: torch.device, state: rule.State | None = None) -> None:
        """Makes new buffers, which hold `state` or else the start."""
        self._detach_snapshot()
        with torch.inference_mode(False), _CPU:
            state = state or rule.start(*self._layout(_CPU), self._start, self.learn)
            for name, buffer in state._asdict().items():
                self.register_buffer(name, buffer.to(device))
        self._shapes, self._schedule = [buffer.shape for buffer in state], _Schedule(self._support.nnz)

    def _layout(self, device: torch.device) -> tuple[Layout, Tensor | None]:
        """The support's, and which of its cells the mask has if that is not all of them."""
        layout, allowed = checks.support_of(self._mask, self._support, device)
        return layout, None if self._mask.nnz == layout.nnz else allowed

    def _attach(self) -> None:
        self._handle = learners.register(self)
        self._steps: dict[Any, Any] = {}  # planned by `MaskingLoss`, on the present snapshot
        self._snapshots = _Snapshots()
        self._vetted: tuple[list[Any], Any] = [], None  # where the buffers were, and the state found there

    def _state(self, device: torch.device) -> rule.State:
        """The buffers, on `device` and fit for a kernel to write, whatever has been done to them."""
        buffers: dict[str, Any] = self._buffers
        where, state = self._vetted
        if where == [device, *map(Tensor.data_ptr, _parts(buffers))]:
            return state
        self._detach_snapshot()
        if self.columns.is_meta and device.type != "meta":  # It has learned nothing yet.
            self._begin(device)
        with torch.inference_mode(False):
            for name, shape in zip(rule.State._fields, self._shapes, strict=True):
                buffer = buffers[name]
                if state is not None and _is_narrowed(buffer, kept := getattr(state, name)):
                    buffer = kept
                if buffer.shape != shape:
                    raise ValueError(
                        f"the buffer {name} must have shape {list(shape)}, got {list(buffer.shape)}"
                    )
                buffers[name] = buffer.to(device, torch.float32, copy=buffer.is_inference()).contiguous()
            state = rule.State._make(buffer.detach() for buffer in _parts(buffers))
        if not rule.is_sound(state, self._mask.num_classes):
            raise ValueError(
                f"this {type(self).__name__}'s buffers hold no transition, as after to_empty() or a "
                "from_pretrained() whose file lacks them; call its reset_parameters()"
            )
        self._layout(device)  # The index is copied now, and not within a CUDA graph's capture.
        self._vetted = [device, *map(Tensor.data_ptr, state)], state
        return state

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

    def _detach_snapshot(self) -> None:
        """Call this before `columns` or `leak` is written. Forward passes that are still to have their
        backward pass hold the latest snapshot, which shares their memory until now."""
        self._steps.clear()
        if self._snapshots.shared:
            self._snapshots.shared = False
            with torch_private.lasting():
                for tensor in self._snapshots.latest or ():
                    tensor.data = tensor.clone()

    def _live_in(self, ddp: Any) -> None:
        """DDP copies its first rank's buffers to the others, which is wrong for ranks that learn apart."""
        if self.sync and torch_private.is_joining(ddp):
            raise RuntimeError(
                f"{type(self).__name__} makes an all-reduce of its own, which a rank that has left by join() "
                "would miss; pass sync=False, or give every rank as many batches"
            )
        ranks = dist.get_process_group_ranks
        if not (self.sync and {*ranks(ddp.process_group)} <= {*ranks(self.process_group)}):
            torch_private.keep_from_broadcast(ddp, set(_parts(self._buffers)))

    def _synchronises(self) -> bool:
        return self.sync and dist.is_available() and dist.is_initialized()

    def _sum_over_ranks(self, tensor: Tensor) -> None:
        if self._synchronises():
            dist.all_reduce(tensor, group=self.process_group)

    def _evidence(self, device: torch.device) -> Tensor:
        state, buffer = self._vetted[1], self._buffers["evidence"]
        if state is None or state.evidence.data_ptr() != buffer.data_ptr() or buffer.device != device:  # type: ignore[union-attr]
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

    def _weigh_checked(self, given: Tensor, true: Tensor, losses: Tensor, learns: bool) -> Tensor:
        with _updating:
            counts, layout = self._state(losses.device).checked, self._support.layout(losses.device)
        if learns and not torch_private.in_backward():  # Activation checkpointing repeats a batch there.
            self._sum_checked_over_ranks(new := trusted.count(given, true, losses, layout))
            trusted.take_in(counts, new, layout)
            vars(self)["_anchored"] = True
        return trusted.weights(counts, layout)

    def _sum_checked_over_ranks(self, counts: Tensor) -> None:
        self._sum_over_ranks(counts)

    # Moving, copying and saving

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Estimator":
        for child in self.children() if recurse else ():
            child._apply(fn)
        super()._apply(keeping_dtype(fn), recurse=False)
        self._layout(self.columns.device)  # the index moves too
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_steps": None, "_snapshots": None, "_vetted": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_steps": {}})
        self._attach()
        if "odds" in self._buffers:
            vars(self).pop("_seen", None)
            old = {name: self._buffers.pop(name) for name in _VERSION_1}
            self._begin(old["odds"].device, self._migrated(old, self._support))  # type: ignore[union-attr]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Estimator":
        twin = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.process_group)] = self.process_group  # a group is shared, and cannot be copied
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def get_extra_state(self) -> Tensor:
        return Stamp.of(self._mask, self._support, self._schedule.passes).tensor()

    def set_extra_state(self, state: Tensor) -> None:
        stamp = Stamp.read(state)
        stamp.support_among(self._mask, self._support)
        self._schedule = _Schedule(self._support.nnz, stamp.passes)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Copies, because torch.distributed.checkpoint writes into them before a state can be refused.
        for name in () if keep_vars else rule.State._fields:
            saved, kept = destination[prefix + name], getattr(self._vetted[1], name, None)
            destination[prefix + name] = (
                kept if kept is not None and _is_narrowed(saved, kept) else saved
            ).clone()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Whatever is refused is refused before any buffer is overwritten.
        for name in {*rule.State._fields, *_VERSION_1}:
            saved = state_dict.get(prefix + name)
            if isinstance(saved, Tensor) and not saved.is_meta and not saved.isfinite().all():
                raise ValueError(f"the saved {prefix}{name} is not finite; it must be kept in float32")
        if (saved := state_dict.get(f"{prefix}_extra_state")) is not None:
            stamp = Stamp.read(saved)
            # Version 1 stored only the mask's cells, unless it was told otherwise.
            support = stamp.support_among(self._mask, self._support, *[self._mask] * (stamp.version == 1))
            if stamp.version == 1:
                state = self._migrated({name: state_dict.pop(prefix + name) for name in _VERSION_1}, support)
                state_dict.update({prefix + name: part for name, part in state._asdict().items()})
                state_dict[f"{prefix}_extra_state"] = Stamp.of(self._mask, self._support).tensor()
        if self.columns.is_meta:
            self._begin(_CPU)
        self._detach_snapshot()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._anchored = not self.columns.is_meta and bool(self.get_buffer("checked").any())

    def _migrated(self, old: dict[str, Any], support: Mask) -> rule.State:
        """From version 1's buffers on `support`: a state that starts from what they had learned."""
        with _CPU:
            odds, true = old["odds"].cpu().double(), support.indices()[0]
            sure_samples, seen = true.bincount(odds), old["counts"][-1].item()
            learned = Transition(support, odds / sure_samples[true], old["leak"].item()).on(self._support)
            layout, allowed = self._layout(_CPU)
            state = rule.start(
                layout, allowed, learned if seen or not self.learn else self._start, self.learn
            )
            if seen:
                rule.assume_seen(state, layout, sure_samples.float(), seen)
        return state
