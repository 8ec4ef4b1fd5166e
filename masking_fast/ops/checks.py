"""The arguments of the ops, checked and in the form that the back ends take; and results, shaped back."""

import math
from typing import Any

import torch
from torch import Tensor

from masking_fast._base.scalars import fraction, number, positive, unwrapped
from masking_fast.backends.jobs import REDUCTIONS
from masking_fast.mask import Mask
from masking_fast.sparse.layout import Layout, allowed_cells, copy_of_allowed_cells

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_CPU = torch.device("cpu")
_FLOAT32_RANGE = 1e-30, 1e30  # so that a quotient by one cannot overflow


def floats(name: str, tensor: Any, device: torch.device | None = None) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in _FLOATS:
        raise ValueError(f"{name} must be float32, bfloat16, float16 or float64, got {tensor.dtype}")
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor, got {tensor.layout}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but logits is on {device}")
    return tensor


def layout_of(name: str, mask: Any, device: torch.device) -> Layout:
    if not isinstance(mask, Mask):
        raise ValueError(f"{name} must be a Mask, got {type(mask).__name__}; see Mask.from_dense")
    return mask.layout(device)


def support_of(mask: Mask, support: Mask | None, device: torch.device) -> tuple[Layout, Tensor | None]:
    """The layout of the stored cells, and if they are more than the mask's, which of them it allows."""
    if support is None or support is mask:
        return layout_of("mask", mask, device), None
    inner, outer = layout_of("mask", mask, _CPU), layout_of("support", support, _CPU)
    mask.check_same_classes(support, "mask and support")
    find = copy_of_allowed_cells if torch.compiler.is_compiling() else allowed_cells
    return support.layout(device), find(
        inner.packed, outer.packed, outer.classes, inner.nnz, outer.nnz, device
    )


def logit_rows(logits: Tensor, classes: int) -> Tensor:
    """`[C]` or `[B, C, ...]` as `[rows, C]`."""
    shape = logits.shape
    if len(shape) == 0:
        raise ValueError("logits must have shape [C] or [B, C, ...], got []")
    if (found := shape[1] if len(shape) > 1 else shape[0]) != classes:
        raise ValueError(f"logits of shape {list(shape)} have {found} classes, but mask has {classes}")
    return logits if len(shape) == 2 else _as_rows(logits)


def head_operands(
    features: Any, head_weight: Any, head_bias: Any, classes: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`[rows, D]` features, the weight and the bias, cast as `F.linear` would under autocast."""
    shape, device = floats("features", features).shape, features.device
    if floats("head_weight", head_weight).dim() != 2 or len(head_weight) != classes:
        raise ValueError(
            f"head_weight must have shape [{classes}, D], a row for each class of the mask, "
            f"got {list(head_weight.shape)}"
        )
    if len(shape) == 0 or shape[-1] != head_weight.shape[1] or shape[-1] == 0:
        raise ValueError(f"features must have shape [..., {head_weight.shape[1]}], got {list(shape)}")
    if head_bias is not None and floats("head_bias", head_bias).shape != (classes,):
        raise ValueError(f"head_bias must have shape [{classes}], got {list(head_bias.shape)}")
    operands = [features.reshape(-1, shape[-1]), head_weight, head_bias]
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        low = torch.get_autocast_dtype(device.type)
        operands = [x if x is None or x.dtype == torch.float64 else x.to(low) for x in operands]
    rows, head_weight, head_bias = operands
    for name, x in (("head_weight", head_weight), ("head_bias", head_bias)):
        if x is not None and (x.dtype != rows.dtype or x.device != device):
            raise ValueError(f"{name} is {x.dtype} on {x.device}, but features is {rows.dtype} on {device}")
    return rows, head_weight, head_bias


def head_target(target: Any, features: Tensor, classes: int) -> Tensor:
    """Class numbers or, with the classes last, soft targets; with one axis for all the rows."""
    if not isinstance(target, Tensor):
        raise ValueError(f"target must be a tensor, got {type(target).__name__}")
    rows, soft = features.shape[:-1], target.is_floating_point()
    if target.shape != ((*rows, classes) if soft else rows):
        raise ValueError(
            f"target must be integers of shape {list(rows)} or floats of shape {[*rows, classes]}, "
            f"got {target.dtype} of shape {list(target.shape)}"
        )
    return target.reshape(-1, classes) if soft else target.reshape(-1)


def row_shape(logits: Tensor) -> tuple[int, ...]:
    """The shape of one number for each row."""
    return (*logits.shape[:1], *logits.shape[2:]) if logits.dim() > 1 else ()


def like_rows(loss: Tensor, logits: Tensor) -> Tensor:
    """A loss for each row, in the shape of a hard target; or a reduced loss, as it is."""
    return loss if logits.dim() == 2 or loss.dim() == 0 else loss.reshape(row_shape(logits))


def like_logits(rows: Tensor, logits: Tensor) -> Tensor:
    """Undoes `logit_rows`."""
    if logits.dim() <= 2:
        return rows if logits.dim() == 2 else rows[0]
    return rows.reshape(*row_shape(logits), logits.shape[1]).movedim(-1, 1)


def target_rows(target: Any, logits: Tensor, device: torch.device) -> Tensor:
    """`[rows]` class numbers, or `[rows, C]` soft targets."""
    if not isinstance(target, Tensor):
        raise ValueError(f"target must be a tensor, got {type(target).__name__}")
    if target.device != device:
        raise ValueError(f"target is on {target.device}, but logits is on {device}")
    dtype, shape, expected = target.dtype, target.shape, logits.shape
    if dtype == torch.int64 and len(expected) == 2 and len(shape) == 1 and shape[0] == expected[0]:
        return target
    if dtype in _FLOATS and shape == expected:
        floats("target", target)
        return beside(target if len(shape) == 2 else _as_rows(target), logits)
    if dtype in _INTEGERS and (shape == row_shape(logits) or (len(expected) == 1 and shape == (1,))):
        return target.reshape(-1).long()
    raise ValueError(
        f"target must be integers of shape {list(row_shape(logits))} or floats of shape {list(expected)}, "
        f"got {dtype} of shape {list(shape)}"
    )


def theta_rows(theta: Any, logits: Tensor, nnz: int, device: torch.device) -> Tensor:
    """`[nnz]`, or `[rows, nnz]` from one draw for each sample."""
    shape = floats("transition_logits", theta, device).shape
    if len(shape) == 1 and shape[0] == nnz:
        return beside(theta, logits)
    batch = logits.shape[0] if logits.dim() > 1 else 1
    if shape != (batch, nnz):
        raise ValueError(
            f"transition_logits must have shape [{nnz}] or [{batch}, {nnz}], with one value for each cell "
            f"of the support, got {list(shape)}"
        )
    theta = beside(theta, logits)
    return theta if logits.dim() <= 2 else theta.repeat_interleave(math.prod(logits.shape[2:]), dim=0)


def beside(tensor: Tensor, logits: Tensor) -> Tensor:
    """`tensor`, in float64 only if the logits are."""
    return tensor.float() if tensor.dtype == torch.float64 and logits.dtype != torch.float64 else tensor


def leak_tensor(leak: Any, logits: Tensor) -> Tensor | None:
    if not isinstance(leak, Tensor):
        leak = fraction("leak", leak)
        if leak == 0:
            return None
        # Filling it on a GPU would cost a launch, but a compiled graph is best kept on one device.
        device = logits.device if torch.compiler.is_compiling() or not logits.is_cuda else "cpu"
        return logits.new_full((), leak, dtype=_loss_dtype(logits), device=device)
    if floats("leak", leak).numel() != 1:
        raise ValueError(f"leak must be a single number, got shape {list(leak.shape)}")
    return (leak.reshape(()) if leak.dim() else leak).to(logits.device, _loss_dtype(logits))


def class_weights(weight: Any, classes: int, logits: Tensor) -> Tensor | None:
    if weight is None:
        return None
    if floats("weight", weight, logits.device).shape != (classes,):
        raise ValueError(f"weight must have shape [{classes}], one for each class, got {list(weight.shape)}")
    return weight.to(_loss_dtype(logits))


def top_count(k: Any, classes: int) -> int:
    if positive("k", k) > classes:
        raise ValueError(f"k must be at most the {classes} classes, got {k}")
    return int(k)


def tempering(alpha: Any, beta: Any) -> tuple[float, float]:
    least, most = _FLOAT32_RANGE
    alpha = number("alpha", alpha, -most, most, "that is finite")
    return alpha, number("beta", beta, least, most, "above 0 and finite")


def structure_weight(value: Any) -> float:
    return number("structure_weight", value, 0.0, _FLOAT32_RANGE[1], "at least 0 and finite")


def targets_read(ignore_index: Any, label_smoothing: Any, reduction: Any) -> tuple[int, float, int]:
    """The last three arguments of `F.cross_entropy`, in the order of `LossOptions`."""
    return _ignore_index(ignore_index), fraction("label_smoothing", label_smoothing), _reduction(reduction)


def _ignore_index(value: Any) -> int:
    value = value if type(value) is int else unwrapped(value)
    if not isinstance(value, int) or not -(2**63) <= value < 2**63:
        raise ValueError(f"ignore_index must be a 64-bit integer, got {value!r}")
    return value


def _reduction(value: Any) -> int:
    if not isinstance(value, str) or value not in REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {value!r}")
    return REDUCTIONS[value]


def _loss_dtype(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 1 else tensor.movedim(1, -1).flatten(0, -2)
