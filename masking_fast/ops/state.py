"""A learned transition's buffers: how they start, move and are saved, and how they are mended.

Other tools reach into a module's buffers. `from_pretrained` replaces them with uninitialised memory, FSDP
casts them to 16 bits, and torch.distributed.checkpoint writes into a `state_dict()`. `_mend` allows for each.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from masking_fast._base import torch_private
from masking_fast._base.modules import keeping_values
from masking_fast.backends import rule
from masking_fast.mask import Mask
from masking_fast.ops import checks
from masking_fast.ops.posterior import KeptJoint
from masking_fast.ops.stamp import Stamp
from masking_fast.sparse.layout import Layout
from masking_fast.transition import Transition

_VERSION_1 = ("counts", "prior", "least_tilt", "prior_leak", "odds", "leak")  # its buffers
_STAMP = "_extra_state"
_CPU = torch.device("cpu")
parts = itemgetter(*rule.State._fields)


class _Snapshots:
    latest: tuple[Tensor, Tensor] | None = None  # `columns` and `leak`, as the last forward pass saw them
    shared = False  # whether those still share the buffers' memory
    joint: KeptJoint | None = None  # of the last posterior on the CPU


class _Schedule:
    """The host's count of learning passes. It is no attribute of the module, as those are slow to set."""

    def __init__(self, nnz: int, passes: int = 0) -> None:
        self.passes, self.due = passes, 0
        last_gap = rule.next_refresh(passes, nnz) - passes  # Gaps never shrink, so the rest are this long.
        while self.due <= passes and (due := rule.next_refresh(self.due, nnz)) < self.due + last_gap:
            self.due = due
        self.due += ((passes - self.due) // last_gap + 1) * last_gap


class StateModule(nn.Module):
    """Its buffers are the fields of `rule.State`, and the class weights."""

    columns: Tensor
    leak: Tensor
    weight: Tensor | None
    _anchored = False  # whether it has counted checked labels
    _start_weight: Tensor | None = None  # the class weights as given, unless they were made with no values

    def __init__(
        self, mask: Mask, support: Mask, start: Transition | None, learn: bool, weight: Tensor | None
    ) -> None:
        super().__init__()
        self._mask, self._support, self._start, self.learn = mask, support, start, learn
        self._attach()
        self._begin(device := torch.get_default_device())
        if weight is not None and not (weight.is_meta or weight.requires_grad):
            self._start_weight = weight.to(_CPU, copy=True)
            weight = weight.to(device) if weight.is_cpu else weight
        self.register_buffer("weight", weight)

    def reset_parameters(self) -> None:
        """Forgets all that was learned."""
        self._mend()
        self._begin(self.columns.device)

    def _attach(self) -> None:
        """Makes what no copy shares and no pickle holds."""
        self._steps: dict[Any, Any] = {}  # planned by `MaskingLoss`, on the present snapshot
        self._snapshots = _Snapshots()
        self._vetted: tuple[list[Any], Any] = [], None  # where the buffers were, and the state found there
        self._assigned: set[str] = set()  # what a loader has assigned while the module was on the meta device
        self._lent: dict[str, tuple[Tensor, Tensor]] = {}  # the latest `state_dict()`, and a copy of it

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        own.get("_steps", {}).clear()  # Each was planned for the settings as they were.
        if (old := own.get("_buffers", {}).get(name)) is not None and old.is_meta:
            self._assigned.add(name)
        if name == "learn" and "_vetted" in own:
            own["_vetted"] = [], self._vetted[1]
        super().__setattr__(name, value)

    def _layout(self, device: torch.device) -> tuple[Layout, Tensor | None]:
        """The support's, and which of its cells the mask has if that is not all of them."""
        layout, allowed = checks.support_of(self._mask, self._support, device)
        return layout, None if self._mask.nnz == layout.nnz else allowed

    # Starting and mending

    def _begin(self, device: torch.device, state: rule.State | None = None) -> None:
        """Makes new buffers, which hold `state` or else the start."""
        self._detach_snapshot()
        with torch.inference_mode(False), _CPU:
            state = state or rule.start(*self._layout(_CPU), self._start, self.learn)
            for name, buffer in state._asdict().items():
                self.register_buffer(name, buffer.to(device))
        self._shapes, self._schedule = [buffer.shape for buffer in state], _Schedule(self._support.nnz)
        self._anchored, self._assigned, self._lent = False, set(), {}
        self._remember()

    def _materialise(self, device: torch.device, weight_too: bool) -> None:
        """Starts a module that was on the meta device. Unknown class weights are NaN until loaded."""
        self._begin(device)
        if weight_too and self.weight is not None:
            with torch.inference_mode(False):
                unknown = torch.full_like(self.weight, torch.nan, device=device)
                given = self._start_weight
                self._buffers["weight"] = unknown if given is None else unknown.copy_(given)

    def _weight_is_meta(self) -> bool:
        return self.weight is not None and self.weight.is_meta

    def _remember(self) -> None:
        """Keeps the buffers' memory, in case it is replaced with a cast."""
        with torch.inference_mode(False):
            self._vetted = [], rule.State._make(buffer.detach() for buffer in parts(self._buffers))

    def _accept(self) -> None:
        """Call this once a saved state is in the buffers."""
        self._remember()
        self._anchored = not self.columns.is_meta and bool(self.get_buffer("checked").any())

    def _mend(self, device: torch.device | None = None) -> None:
        """Call this before the buffers are read. Given a `device`, a module with no values starts there."""
        if torch.compiler.is_compiling() or torch_private.transforms_active():
            return  # What is traced holds no values. A compiled loss comes back here when it runs.
        if "columns" in self._assigned:
            assigned, self._assigned = self._assigned, set()
            if _STAMP in assigned:
                self._accept()
            else:  # The file held no state of ours.
                self._materialise(self.columns.device, "weight" in assigned)
        if device is not None and device.type != "meta" and self.columns.is_meta:
            self._materialise(device, self._weight_is_meta())
        buffers, remembered = parts(self._buffers), self._vetted[1]
        if _has_moved(buffers[0], remembered[0]):  # A cast takes them all.
            for buffer, kept in zip(buffers, remembered, strict=True):
                if _is_rounded(buffer, kept):  # Counts would overflow, or stop growing.
                    with torch.inference_mode(False):
                        buffer.data = kept.to(buffer.device)
        if lent := self._lent:
            self._lent = {}
            stamp, before = lent[_STAMP]
            if stamp.tolist() != before.tolist():  # No operator, which a fake tensor mode would intercept.
                self._take_back(lent)

    def _take_back(self, lent: dict[str, tuple[Tensor, Tensor]]) -> None:
        """A state has been loaded into `state_dict()`, and so into the buffers. Another mask's is undone."""
        try:
            self.set_extra_state(lent.pop(_STAMP)[0])
        except ValueError:
            for tensor, before in lent.values():
                tensor.copy_(before)
        self._accept()

    def train(self, mode: bool = True) -> Any:
        self._mend()  # `from_pretrained` ends with this call.
        return super().train(mode)

    def _state(self, device: torch.device) -> rule.State:
        """The buffers, on `device` and fit for a kernel to write, whatever has been done to them."""
        buffers: dict[str, Any] = self._buffers
        if self._lent:
            self._mend()
        where, state = self._vetted
        if where == [device, *map(Tensor.data_ptr, parts(buffers))]:
            return state
        self._mend(device)
        self._detach_snapshot()
        with torch.inference_mode(False):
            for name, shape in zip(rule.State._fields, self._shapes, strict=True):
                buffer = buffers[name]
                if buffer.shape != shape:
                    raise ValueError(
                        f"the buffer {name} must have shape {list(shape)}, got {list(buffer.shape)}"
                    )
                buffers[name] = buffer.to(device, torch.float32, copy=buffer.is_inference()).contiguous()
            state = rule.State._make(buffer.detach() for buffer in parts(buffers))
        self._refuse_garbage(state)
        if self.learn:  # Its passes work in linear space, and a fixed transition may have left no leak.
            state.leak.clamp_(min=rule.LEAST_LEAK)
        self._layout(device)  # The index is copied now, and not within a CUDA graph's capture.
        self._vetted = [device, *map(Tensor.data_ptr, state)], state
        return state

    def _refuse_garbage(self, state: rule.State) -> None:
        name, weight = type(self).__name__, self.weight
        if not rule.is_sound(state, self._mask.num_classes):
            raise ValueError(f"this {name}'s buffers hold no transition; call its reset_parameters()")
        if self._start_weight is None and weight is not None and _has_values(weight) and weight.isnan().any():
            raise ValueError(
                f"this {name}'s weight was made on the meta device, as inside from_pretrained, and has no "
                "values; make it with device='cpu', or load a state that holds it"
            )

    def _detach_snapshot(self) -> None:
        """Call this before `columns` or `leak` is written. Forward passes that are still to have their
        backward pass hold the latest snapshot, which shares their memory until now."""
        self._steps.clear()
        if self._snapshots.shared:
            self._snapshots.shared = False
            with torch_private.lasting():
                for tensor in self._snapshots.latest or ():
                    tensor.data = tensor.clone()

    # Moving, copying and saving

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._mend()
        was_meta, weight_was_meta = self.columns.is_meta, self._weight_is_meta()
        for child in self.children() if recurse else ():
            child._apply(fn)
        super()._apply(keeping_values(fn), recurse=False)
        if was_meta and not self.columns.is_meta:
            self._materialise(self.columns.device, weight_was_meta)
        self._remember()
        self._layout(self.columns.device)  # the index moves too
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._mend()
        return super().__getstate__() | dict.fromkeys(["_steps", "_snapshots", "_vetted", "_lent"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_steps": {}})
        self._attach()
        if "odds" in self._buffers:
            vars(self).pop("_seen", None)
            old = {name: self._buffers.pop(name) for name in _VERSION_1}
            self._begin(old["odds"].device, self._migrated(old, self._support))  # type: ignore[union-attr]
        self._remember()

    def get_extra_state(self) -> Tensor:
        return Stamp.of(self._mask, self._support, self._schedule.passes).tensor()

    def set_extra_state(self, state: Tensor) -> None:
        stamp = Stamp.read(state)
        if stamp.version == 1:
            raise ValueError(
                "this loss's state was saved by masking-fast 0.1, and only load_state_dict can convert it; "
                "read the file into a dict, and pass it that"
            )
        stamp.support_among(self._mask, self._support)
        self._schedule = _Schedule(self._support.nnz, stamp.passes)
        if self._assigned or self.columns.is_meta:
            self._assigned.add(_STAMP)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._mend()
        own: dict[str, Tensor] = {}
        super()._save_to_state_dict(own, "", keep_vars)
        if not keep_vars:  # A loader may write into these before its state can be refused.
            self._detach_snapshot()
            self._lent = {name: (tensor, tensor.clone()) for name, tensor in own.items()}
        destination.update({prefix + name: tensor for name, tensor in own.items()})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Whatever is refused is refused before any buffer is overwritten.
        for name in {*rule.State._fields, *_VERSION_1}:
            if isinstance(saved := state_dict.get(prefix + name), Tensor) and not saved.is_meta:
                if not saved.isfinite().all():
                    raise ValueError(f"the saved {prefix}{name} is not finite; it must be kept in float32")
                state_dict[prefix + name] = saved.clone()  # With `assign`, two losses would learn into it.
        if (saved := state_dict.get(prefix + _STAMP)) is not None:
            stamp = Stamp.read(saved)
            # Version 1 stored only the mask's cells, unless it was told otherwise.
            support = stamp.support_among(self._mask, self._support, *[self._mask] * (stamp.version == 1))
            if stamp.version == 1:
                state = self._migrated({name: state_dict.pop(prefix + name) for name in _VERSION_1}, support)
                state_dict.update({prefix + name: part for name, part in state._asdict().items()})
                state_dict[prefix + _STAMP] = Stamp.of(self._mask, self._support).tensor()
        self._mend(_CPU)
        self._detach_snapshot()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._accept()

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


def _has_values(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta


def _has_moved(buffer: Tensor, kept: Tensor) -> bool:
    return _has_values(buffer) and _has_values(kept) and buffer.data_ptr() != kept.data_ptr()


def _is_rounded(buffer: Tensor, kept: Tensor) -> bool:
    """Whether `buffer` is what a cast to 16 bits, and perhaps back, has made of `kept`."""
    if buffer.dtype == kept.dtype and torch.equal(buffer, kept.to(buffer)):
        return False
    casts = (kept.to(dtype).to(buffer) for dtype in (torch.float16, torch.bfloat16))
    return any(torch.equal(buffer, cast) for cast in casts)
