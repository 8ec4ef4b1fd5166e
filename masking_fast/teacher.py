"""A copy of a model whose weights are an average of that model's recent ones."""

import copy
import inspect
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel

from masking_fast._base.lineage import leaves
from masking_fast._base.torch_private import BatchNorm, is_under_fsdp, uncompiled

FADE = 20  # The average reaches back over about a twentieth of the training so far.


class Teacher(nn.Module):
    """The averaged model. It takes no gradient and has no dropout.

    Its BatchNorm layers use the batch's statistics when the model's do, so it reads nothing that differs
    between ranks. Every other buffer is copied from the model. The average of 16-bit weights is kept in
    float32, where small updates are not rounded away, and is cast back for each forward pass. Every rank
    holds the whole average, even of a model that FSDP2 has sharded.
    """

    _gathers = False  # whether FSDP had sharded the followed model by the first step

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise ValueError(f"model must be an nn.Module, got {type(model).__name__}")
        model = _unwrapped(model)
        if _is_sharded(model):
            raise ValueError(
                "the teacher needs a whole copy of the model, and FSDP has sharded it; "
                "make MaskingPlus before calling fully_shard"
            )
        self.model = copy.deepcopy(model).requires_grad_(False)
        for weight in self.model.parameters():
            if weight.is_floating_point() and weight.element_size() < 4:
                weight.data = weight.data.float()
        self.followed = [model]  # In a list, it is not registered as a submodule.
        self.progress = _scalar(0.0)  # Not a buffer: the state_dict holds it as extra state.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"progress": _scalar(float(state["progress"]))})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Teacher":
        if self.is_meta():  # It will have no values, so it must start again.
            self.progress.zero_()
        return super()._apply(fn, recurse)

    def is_meta(self) -> bool:
        return any(weight.is_meta for weight in self.model.parameters())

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
        weights, layers = dict(model.named_parameters(remove_duplicate=False)), dict(model.named_modules())
        for name, average in self.model.named_parameters():
            if average.is_floating_point():
                average.lerp_(_whole(weights[name]).to(average.dtype), share)
            else:
                average.copy_(_whole(weights[name]))
        for name, own in self.model.named_modules():
            if own.training != (mode := layers[name].training and isinstance(own, BatchNorm)):
                own.training = mode
            for key, buffer in () if mode else own.named_buffers(recurse=False):
                buffer.copy_(layers[name].get_buffer(key))
        return self._logits(inputs)

    @torch.no_grad()
    def rehearse(self, inputs: Any) -> Tensor:
        """Logits from the copy as it stands, so that what would fail later in training fails now."""
        if _is_sharded(self.model):
            raise ValueError(
                "FSDP has sharded the teacher; keep MaskingPlus outside the module that is sharded"
            )
        theirs, self._gathers = _tensors(self.followed[0], once=False), _is_sharded(self.followed[0])
        for name, weight in self.model.named_parameters():
            if name not in theirs or weight.shape != theirs[name].shape:
                raise ValueError(
                    f"the model's {name} has been renamed or reshaped since MaskingPlus copied it; make "
                    "MaskingPlus after such a change; to shard the model, use fully_shard"
                )
        if not self.progress:  # Nothing is averaged yet, and the copy may be of a model with no values.
            for name, own in _tensors(self.model).items():
                own.copy_(_whole(theirs[name]))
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
        [model] = self.followed
        dtypes = {name: tensor.dtype for name, tensor in _tensors(model, once=False).items()}
        if self._gathers:  # FSDP casts the inputs, and only the weights that it has gathered just now.
            floats = {name: x.dtype for name, x in model.named_parameters() if x.is_floating_point()}
            narrowest = min(floats.values(), key=lambda dtype: dtype.itemsize)
            dtypes |= dict.fromkeys(floats, narrowest)
            args = tuple(_cast(value, narrowest) for value in args)
            kwargs = {name: _cast(value, narrowest) for name, value in kwargs.items()}
        cast = {
            name: own.to(dtypes[name])
            for name, own in _tensors(self.model).items()
            if own.dtype != dtypes.get(name, own.dtype)
        }
        return functional_call(self.model, cast, args, kwargs) if cast else self.model(*args, **kwargs)

    def get_extra_state(self) -> Tensor:
        return self.progress.cpu().double()

    def set_extra_state(self, state: Tensor) -> None:
        self.progress.copy_(state)


def _scalar(value: float) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=torch.float32, device="cpu")


def _tensors(model: nn.Module, once: bool = True) -> dict[str, Tensor]:
    """Unless `once`, a tied tensor stands under each of its names, as `to_empty` unties the teacher's."""
    return dict(
        chain(model.named_parameters(remove_duplicate=once), model.named_buffers(remove_duplicate=once))
    )


def _are_keywords(inputs: Any, model: nn.Module) -> bool:
    """True for a mapping that fits the arguments of `forward`. Any other is the model's single argument."""
    if not isinstance(inputs, Mapping):
        return False
    try:
        inspect.signature(model.forward).bind(**inputs)
    except TypeError:
        return False
    return True


def _is_sharded(model: nn.Module) -> bool:
    return any(map(is_under_fsdp, model.modules()))


def _whole(tensor: Any) -> Tensor:
    """Gathers a DTensor's shards from all ranks."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of torch.compile and DistributedDataParallel."""
    inner = model.module if isinstance(model, DistributedDataParallel) else uncompiled(model)
    return model if inner is model else _unwrapped(inner)
