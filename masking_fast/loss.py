"""The drop-in loss."""

import hashlib
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from masking_fast import checks, learners, value_checks
from masking_fast.backends import KERNELS, reference, rule
from masking_fast.backends.jobs import Elbo
from masking_fast.dispatch import run
from masking_fast.mask import Mask
from masking_fast.transition import Transition

FORMAT_VERSION = 1
_CPU = torch.device("cpu")
_parts = itemgetter(*rule.State._fields)


class MaskingLoss(nn.Module):
    """Cross-entropy for noisy labels: the loss of the given labels under a transition that it learns.

    It has no parameters. Like BatchNorm it keeps its state in buffers, and in `train()` mode it improves
    them in each backward pass. Score clean validation data with plain cross-entropy.

    Args:
        mask: the flips that are held possible.
        transition: a start value, as a `Transition` or a `[C, C]` matrix whose rows are true classes.
        learn: if false, the transition stays as given, and no leak is added to it.
        support: a wider set of cells to store, so that data can overrule the mask.
        process_group, sync: where torch.distributed is set up, the ranks of this group learn together.
        structure_weight: the weight of the structure term in the value returned. It changes no gradient.
        weight, ignore_index, reduction, label_smoothing: as in `nn.CrossEntropyLoss`.
    """

    weight: Tensor | None
    counts: Tensor
    prior: Tensor
    least_tilt: Tensor
    theta: Tensor
    leak: Tensor

    def __init__(
        self,
        mask: Mask,
        *,
        transition: Transition | Any | None = None,
        learn: bool = True,
        support: Mask | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        sync: bool = True,
        structure_weight: float = 0.0,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        layout, allowed = checks.support_of(mask, support, _CPU)
        self.mask, self.support = mask, mask if support is None else support
        self.learn, self.process_group, self.sync = learn, process_group, sync
        self.structure_weight, self.ignore_index = structure_weight, ignore_index
        self.reduction, self.label_smoothing = reduction, label_smoothing
        self._settings()
        self.alpha = min(0.05, 1 / (4 * mask.layout().widest_row))
        self.beta = self.alpha / 10
        if weight is not None:
            checks.class_weights(weight, layout.classes, checks.floats("weight", weight))

        if transition is not None:
            if not isinstance(transition, Transition):
                transition = Transition.from_dense(transition)
            transition = transition.on(self.support)
        with torch.inference_mode(False):
            state = rule.start(layout, allowed, transition, learn)._asdict()
        self._shapes = {name: buffer.shape for name, buffer in state.items()}
        for name, buffer in state.items():
            self.register_buffer(name, buffer)
        self.register_buffer("weight", weight)
        self._attach()

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        device = checks.floats("logits", input).device
        layout, allowed = checks.support_of(self.mask, self.support, device)
        rows, weight = checks.logit_rows(input, layout.classes), self._buffers["weight"]
        learns = self.learn and self.training and input.requires_grad and torch.is_grad_enabled()
        if torch._C._are_functorch_transforms_active():
            if learns:
                raise RuntimeError("MaskingLoss cannot learn under torch.func transforms; call eval() first")
            theta, leak = self.theta.to(device, copy=True), self.leak.to(device, copy=True)
        elif torch.compiler.is_compiling():
            theta, leak = learners.snapshot(self._handle, rows.detach(), layout.nnz)
        else:
            theta, leak = self._snapshot(device)
        call = Elbo(
            rows,
            checks.target_rows(target, input, device),
            theta,
            leak.double() if input.dtype == torch.float64 else leak,
            None if weight is None else checks.class_weights(weight.to(device), layout.classes, input),
            layout,
            allowed,
            self.alpha,
            self.beta,
            *self._settings(),
            1.0,
            self._handle if learns else None,
        )
        return checks.like_rows(run(call), input)

    def transition(self) -> Transition:
        """The transition as learned so far."""
        s = reference.log_transition(self.theta.cpu().double(), self.support.layout()).exp()
        return Transition(self.support, s, self.leak.item())

    def posterior(self, logits: Tensor, target: Tensor) -> Tensor:
        """`P(true class | input, given label)`, in the shape of `logits`."""
        device = checks.floats("logits", logits).device
        layout = self.support.layout(device)
        rows, label = checks.logit_rows(logits, layout.classes), checks.target_rows(target, logits, device)
        if label.is_floating_point():
            raise ValueError(f"target must hold class numbers for a posterior, got {target.dtype}")
        label = value_checks.labels(label, layout.classes, self.ignore_index)
        theta, leak = self.theta.to(device, copy=True), self.leak.to(device, copy=True)
        return checks.like_logits(
            reference.posterior(rows, label, theta, leak, layout, self.ignore_index), logits
        )

    def extra_repr(self) -> str:
        return f"{self.mask}, learn={self.learn}"

    def _settings(self) -> tuple[float, int, float, int]:
        """Checked at each use, since they may be set at any time."""
        return (
            checks.structure_weight(self.structure_weight),
            checks.ignore_index(self.ignore_index),
            checks.fraction("label_smoothing", self.label_smoothing),
            checks.reduction(self.reduction),
        )

    # Learning

    def _attach(self) -> None:
        self._handle = learners.register(self)
        self._seen: list[tuple[Tensor, Tensor]] = []  # the latest snapshot
        self._vetted: tuple[list[Any], Any] = [], None  # where the buffers were, and the state found there

    def _state(self, device: torch.device) -> rule.State:
        """The buffers, on `device` and fit for a kernel to write, whatever has been done to them."""
        buffers: dict[str, Any] = self._buffers
        where, state = self._vetted
        if where == [device, *map(Tensor.data_ptr, _parts(buffers))]:
            return state
        with torch.inference_mode(False):
            for name, shape in self._shapes.items():
                buffer = buffers[name]
                if buffer.shape != shape:
                    raise ValueError(
                        f"the buffer {name} must have shape {list(shape)}, got {list(buffer.shape)}"
                    )
                buffers[name] = buffer.to(device, torch.float32, copy=buffer.is_inference()).contiguous()
            state = rule.State._make(buffer.detach() for buffer in _parts(buffers))
        self._vetted = [device, *map(Tensor.data_ptr, state)], state
        return state

    def _snapshot(self, device: torch.device) -> tuple[Tensor, Tensor]:
        # Activation checkpointing repeats a forward pass inside the backward pass, which may have learned
        # from another call by then. The repeat must see what the first pass saw.
        if torch._C._current_graph_task_id() < 0 or not self._seen:
            state = self._state(device)
            self._seen[:] = [(state.theta.clone(), state.leak.clone())]
        return self._seen[0]

    def _learn(self, evidence: Tensor, backend: str) -> None:
        if self.sync and dist.is_available() and dist.is_initialized():
            dist.all_reduce(evidence, group=self.process_group)
        device = evidence.device
        KERNELS[backend].update(self._state(device), self.support.layout(device), evidence)

    # Moving, copying and saving

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MaskingLoss":
        def keep_dtype(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        return super()._apply(keep_dtype, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach()

    def get_extra_state(self) -> Tensor:
        """The format version, then a hash of the mask and the support."""
        digest = hashlib.sha256(self.mask.digest() + self.support.digest()).digest()
        return torch.tensor([FORMAT_VERSION, *digest], dtype=torch.uint8, device=_CPU)

    def set_extra_state(self, state: Tensor) -> None:
        theirs, ours = state.tolist(), self.get_extra_state().tolist()
        if theirs[0] != FORMAT_VERSION:
            raise ValueError(
                f"this MaskingLoss state has format version {theirs[0]}, and this release reads version "
                f"{FORMAT_VERSION}; upgrade masking-fast"
            )
        if theirs != ours:
            raise ValueError(
                f"this MaskingLoss state was saved with another mask or support than {self.mask}"
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if (stamp := state_dict.get(f"{prefix}_extra_state")) is not None:
            self.set_extra_state(stamp)  # before any buffer is overwritten
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
