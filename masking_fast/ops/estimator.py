"""A transition that learns by itself: its state, and how that moves, is copied and is saved."""

import copy
import hashlib
import json
import threading
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from masking_fast._base import torch_private
from masking_fast.backends import reference, rule
from masking_fast.mask import Mask
from masking_fast.ops import checks, learners
from masking_fast.transition import Transition

FORMAT_VERSION = 1
_HASH = 16  # bytes
_CPU = torch.device("cpu")
_parts = itemgetter(*rule.State._fields)
_updating = threading.Lock()


class _Snapshots:
    latest: tuple[Tensor, Tensor] | None = None  # `columns` and `leak`, as the last forward pass saw them
    shared = False  # whether those still share the buffers' memory


class Estimator(nn.Module):
    """The base of the losses that learn. Its buffers are the fields of `rule.State`."""

    odds: Tensor
    columns: Tensor
    leak: Tensor

    def __init__(
        self,
        mask: Mask,
        support: Mask | None,
        transition: Any | None,
        learn: bool,
        process_group: "dist.ProcessGroup | None",
        sync: bool,
    ) -> None:
        super().__init__()
        checks.support_of(mask, support, _CPU)
        self._mask, self._support = mask, mask if support is None else support
        self.learn, self.process_group, self.sync = learn, process_group, sync
        if transition is not None and not isinstance(transition, Transition):
            transition = Transition.from_dense(transition)
        self._start = None if transition is None else transition.on(self._support)
        self._attach()
        self.reset_parameters()

    @property
    def mask(self) -> Mask:
        return self._mask

    @property
    def support(self) -> Mask:
        return self._support

    def reset_parameters(self) -> None:
        """Forgets all that was learned."""
        self._detach_snapshot()
        with torch.inference_mode(False):
            state = rule.start(*checks.support_of(self._mask, self._support, _CPU), self._start, self.learn)
            if "odds" in self._buffers:
                state = rule.State._make(buffer.to(self.odds.device) for buffer in state)
        self._shapes = [buffer.shape for buffer in state]
        for name, buffer in state._asdict().items():
            self.register_buffer(name, buffer, persistent=name not in ("columns", "evidence"))

    def transition(self) -> Transition:
        """The transition as learned so far."""
        log_s = reference.log_transition(self.odds.cpu().double().log(), self._support.layout())
        return Transition(self._support, log_s.exp(), self.leak.item())

    def extra_repr(self) -> str:
        return f"{self._mask}, learn={self.learn}"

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
            return *learners.snapshot(self._handle, logits.detach(), self._support.nnz), learns
        return *self._snapshot(logits.device), learns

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
        with torch.inference_mode(False):
            for name, shape in zip(rule.State._fields, self._shapes, strict=True):
                buffer = buffers[name]
                if buffer.shape != shape:
                    raise ValueError(
                        f"the buffer {name} must have shape {list(shape)}, got {list(buffer.shape)}"
                    )
                buffers[name] = buffer.to(device, torch.float32, copy=buffer.is_inference()).contiguous()
            state = rule.State._make(buffer.detach() for buffer in _parts(buffers))
        if not rule.is_sound(state):
            raise ValueError(
                f"this {type(self).__name__}'s buffers hold no transition, as after to_empty() or a "
                "from_pretrained() whose file lacks them; call its reset_parameters()"
            )
        self._vetted = [device, *map(Tensor.data_ptr, state)], state
        return state

    def _snapshot(self, device: torch.device) -> tuple[Tensor, Tensor]:
        snapshots = self._snapshots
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

    def _synchronises(self) -> bool:
        return self.sync and dist.is_available() and dist.is_initialized()

    def _sum_over_ranks(self, tensor: Tensor) -> None:
        if self._synchronises():
            dist.all_reduce(tensor, group=self.process_group)

    def _evidence(self, device: torch.device) -> Tensor:
        evidence = self._state(device).evidence
        return torch.zeros_like(evidence) if self._synchronises() else evidence

    @torch.no_grad()
    def _learn(self, evidence: Tensor) -> None:
        state = self._state(evidence.device)
        if evidence is not state.evidence:
            self._sum_over_ranks(evidence)
            state.evidence.add_(evidence)
        with _updating:
            self._detach_snapshot()
            rule.refresh(state, self._support.layout(evidence.device))

    # Moving, copying and saving

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Estimator":
        def keep_dtype(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        for child in self.children() if recurse else ():
            child._apply(fn)
        super()._apply(keep_dtype, recurse=False)
        checks.support_of(self._mask, self._support, self.odds.device)  # the index moves too
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_steps": None, "_snapshots": None, "_vetted": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_steps": {}})
        self._attach()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Estimator":
        twin = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.process_group)] = self.process_group  # a group is shared, and cannot be copied
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def get_extra_state(self) -> Tensor:
        """The format version, a hash of the mask and the support, and one of the class names or zeros."""
        cells = hashlib.sha256(self._mask.digest() + self._support.digest()).digest()
        classes = self._mask.classes
        names = hashlib.sha256(json.dumps(classes).encode()).digest() if classes else bytes(_HASH)
        return torch.tensor([FORMAT_VERSION, *cells[:_HASH], *names[:_HASH]], dtype=torch.uint8, device=_CPU)

    def set_extra_state(self, state: Tensor) -> None:
        (version, *theirs), (_, *ours) = state.tolist(), self.get_extra_state().tolist()
        if version != FORMAT_VERSION:
            raise ValueError(
                f"this loss's state has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}; upgrade masking-fast"
            )
        if theirs[:_HASH] != ours[:_HASH]:
            raise ValueError(f"this loss's state was saved with another mask or support than {self._mask}")
        if theirs != ours and any(theirs[_HASH:]) and any(ours[_HASH:]):
            raise ValueError("this loss's state was saved with a mask of other class names, or another order")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Whatever is refused is refused before any buffer is overwritten.
        if (stamp := state_dict.get(f"{prefix}_extra_state")) is not None:
            self.set_extra_state(stamp)
        for name in rule.State._fields:
            saved = state_dict.get(prefix + name)
            if isinstance(saved, Tensor) and not saved.is_meta and not saved.isfinite().all():
                raise ValueError(f"the saved {prefix}{name} is not finite; it must be kept in float32")
        self._detach_snapshot()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self.columns = rule.columns_of(self.odds, self._support.layout(self.odds.device))
