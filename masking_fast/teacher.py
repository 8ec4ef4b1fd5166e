"""A copy of a model whose weights are an average of that model's recent ones."""

import copy
import inspect
import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel

from masking_fast._base.lineage import leaves
from masking_fast._base.torch_private import BatchNorm, uncompiled

FADE = 20  # The average reaches back over about a twentieth of the training so far.


class Teacher(nn.Module):
    """The averaged model. It takes no gradient and has no dropout.

    Its BatchNorm layers use the batch's statistics when the model's do, so it reads nothing that differs
    between ranks. Every other buffer is copied from the model. The average of 16-bit weights is kept in
    float32, where small updates are not rounded away, and is cast back for each forward pass.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise ValueError(f"model must be an nn.Module, got {type(model).__name__}")
        model = _unwrapped(model)
        _refuse_shards(model)
        self.model = copy.deepcopy(model).requires_grad_(False)
        for weight in self.model.parameters():
            if weight.is_floating_point() and weight.element_size() < 4:
                weight.data = weight.data.float()
        self.followed = [model]  # In a list, it is not registered as a submodule.
        self.progress = _scalar(0.0)  # Not a buffer: the state_dict holds it as extra state.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"progress": _scalar(float(state["progress"]))})

    @torch.no_grad()
    def forward(self, inputs: Any, progress: float | Tensor) -> Tensor:
        """Updates the average, given the share of training that is over, and returns its logits."""
        [model] = self.followed
        if isinstance(progress, Tensor):
            self.progress = self.progress.to(progress.device)
        # Until progress has left 0, the share is 1 and the teacher is a plain copy.
        share: Any = (1 - (self.progress / progress).nan_to_num(0) ** FADE).clamp(min=0)
        share = share.item() if share.is_cpu else share
        self.progress.fill_(progress)
        weights, layers = dict(model.named_parameters()), dict(model.named_modules())
        for name, average in self.model.named_parameters():
            if average.is_floating_point():
                average.lerp_(weights[name].to(average.dtype), share)
            else:
                average.copy_(weights[name])
        for name, own in self.model.named_modules():
            if own.training != (mode := layers[name].training and isinstance(own, BatchNorm)):
                own.training = mode
            for key, buffer in () if mode else own.named_buffers(recurse=False):
                buffer.copy_(layers[name].get_buffer(key))
        return self._logits(inputs)

    @torch.no_grad()
    def rehearse(self, inputs: Any) -> Tensor:
        """Logits from the copy as it stands, so that what would fail later in training fails now."""
        _refuse_shards(self.followed[0])
        self.model.eval()
        return self._logits(inputs)

    def follows(self, logits: Tensor) -> bool:
        """Whether `logits` were computed from any weight of the followed model."""
        weights = set(self.followed[0].parameters())
        return any(node.variable in weights for node in leaves(logits.grad_fn))

    def _logits(self, inputs: Any) -> Tensor:
        if inputs is None:
            raise ValueError("other_view must be given in training: the same samples, for the teacher")
        if callable(inputs):
            output = inputs(self._run)
        elif _are_keywords(inputs, self.model):
            output = self._run(**inputs)
        else:
            output = self._run(inputs)
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        if not isinstance(logits, Tensor):
            raise ValueError(
                f"model must give logits, not a {type(output).__name__}; "
                "pass other_view as a function that picks them out, such as lambda model: model(x)[0]"
            )
        return logits.float()

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        """The averaged model's output, computed in the followed model's dtypes."""
        theirs = _tensors(self.followed[0])
        cast = {
            name: own.to(theirs[name].dtype)
            for name, own in _tensors(self.model).items()
            if own.dtype != theirs.get(name, own).dtype
        }
        return functional_call(self.model, cast, args, kwargs) if cast else self.model(*args, **kwargs)

    def get_extra_state(self) -> Tensor:
        return self.progress.to("cpu", torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.progress.copy_(state)


def _scalar(value: float) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=torch.float32, device="cpu")


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def _are_keywords(inputs: Any, model: nn.Module) -> bool:
    """True for a mapping that fits the arguments of `forward`. Any other is the model's single argument."""
    if not isinstance(inputs, Mapping):
        return False
    try:
        inspect.signature(model.forward).bind(**inputs)
    except TypeError:
        return False
    return True


def _refuse_shards(model: nn.Module) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Importing it is slow, and its users have done so.
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    if any(isinstance(layer, kinds) for layer in model.modules()):
        raise ValueError(
            "the teacher needs a whole copy of the model, and FSDP has sharded it; "
            "use DistributedDataParallel, or MaskingLoss, which works under FSDP"
        )


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of torch.compile and DistributedDataParallel."""
    inner = model.module if isinstance(model, DistributedDataParallel) else uncompiled(model)
    return model if inner is model else _unwrapped(inner)
