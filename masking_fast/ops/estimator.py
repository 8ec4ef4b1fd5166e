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

from masking_fast.backends import KERNELS, reference, rule
from masking_fast.backends.jobs import Elbo
from masking_fast.mask import Mask
from masking_fast.ops import checks, dispatch, learners
from masking_fast.transition import Transition

FORMAT_VERSION = 1
_HASH = 16  # bytes
_CPU = torch.device("cpu")
_parts = itemgetter(*rule.State._fields)
_updating = threading.Lock()  # kernels write the state without the interpreter's lock


class Estimator(nn.Module):
    """The base of the losses that learn. Its buffers are the fields of `rule.State`."""

    odds: Tensor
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
        self.reset_parameters()
        self._attach()

    @property
    def mask(self) -> Mask:
        return self._mask

    @property
    def support(self) -> Mask:
        return self._support

    def reset_parameters(self) -> None:
        """Forgets all that was learned."""
        with torch.inference_mode(False):
            state = rule.start(*checks.support_of(self._mask, self._support, _CPU), self._start, self.learn)
            if "odds" in self._buffers:
                state = rule.State._make(buffer.to(self.odds.device) for buffer in state)
        self._shapes = [buffer.shape for buffer in state]
        for name, buffer in state._asdict().items():
            self.register_buffer(name, buffer)

    def transition(self) -> Transition:
        """The transition as learned so far."""
        log_s = reference.log_transition(self.odds.cpu().double().log(), self._support.layout())
        return Transition(self._support, log_s.exp(), self.leak.item())

    def extra_repr(self) -> str:
        return f"{self._mask}, learn={self.learn}"

    # Learning

    def _arguments(
        self, logits: Tensor, target: Tensor, weight: Tensor | None, nnz: int, trained: bool | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None, rule.State | None]:
        """For a forward pass: theta, the leak, the handle to learn by if it learns, and `_run`'s state.

        For logits that are yet to be made, `trained` says whether they will take a gradient.
        """
        differentiable = logits.requires_grad if trained is None else trained
        learns = self.learn and self.training and differentiable and torch.is_grad_enabled()
        transformed = torch._C._are_functorch_transforms_active()
        if transformed and learns:
            raise RuntimeError(
                f"{type(self).__name__} cannot learn under torch.func transforms; call eval() first"
            )
        compiling = torch.compiler.is_compiling()
        # Dynamo is left out because in torch 2.11 it calls every trace an export.
        exporting = compiling and torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        if transformed or exporting:
            return *self._read(logits.device), None, None
        state = None
        if compiling:
            theta, leak = learners.snapshot(self._handle, logits.detach(), nnz)
        elif trained is None and dispatch.takes_snapshot(logits, target, weight) and not self._repeats():
            state = self._state(logits.device)
            theta, leak = torch.empty_like(state.odds), torch.empty_like(state.leak)
        else:
            theta, leak = self._snapshot(logits.device)
        return theta, leak, self._handle if learns else None, state

    def _run(self, call: Elbo, state: rule.State | None) -> Tensor:
        """With a `state`, the call's theta and leak are its snapshot only once the kernels have run."""
        loss = dispatch.run(call, state)
        if state is not None:
            self._seen[:] = [(call.theta, call.leak)]
        return loss

    def _read(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Theta and the leak by plain operators, for whatever needs to see where they come from."""
        return self.odds.to(device).log(), self.leak.to(device, copy=True)

    def _attach(self) -> None:
        self._handle = learners.register(self)
        self._seen: list[tuple[Tensor, Any]] = []  # the latest snapshot
        self._vetted: tuple[list[Any], Any] = [], None  # where the buffers were, and the state found there

    def _state(self, device: torch.device) -> rule.State:
        """The buffers, on `device` and fit for a kernel to write, whatever has been done to them."""
        buffers: dict[str, Any] = self._buffers
        where, state = self._vetted
        if where == [device, *map(Tensor.data_ptr, _parts(buffers))]:
            return state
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

    def _repeats(self) -> bool:
        # Activation checkpointing repeats a forward pass inside the backward pass, which may have learned
        # from another call by then. The repeat must see what the first pass saw.
        return torch._C._current_graph_task_id() >= 0 and bool(self._seen)

    def _snapshot(self, device: torch.device) -> tuple[Tensor, Tensor]:
        with _updating:
            if not self._repeats():
                state = self._state(device)
                self._seen[:] = [(state.odds.log(), state.leak.clone())]
            return self._seen[0]

    def _sum_over_ranks(self, tensor: Tensor) -> None:
        if self.sync and dist.is_available() and dist.is_initialized():
            dist.all_reduce(tensor, group=self.process_group)

    def _learn(self, evidence: Tensor, backend: str) -> None:
        self._sum_over_ranks(evidence)
        device = evidence.device
        with _updating:
            KERNELS[backend].update(self._state(device), self._support.layout(device), evidence)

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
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
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
