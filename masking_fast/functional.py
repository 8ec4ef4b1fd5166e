"""The public ops. docs/maths.md defines their terms."""

from torch import Tensor

from masking_fast.backends.jobs import NONE, Elbo, LossOptions, Product, Sigmoid, Structure
from masking_fast.mask import Mask
from masking_fast.ops import checks, fusion, planes
from masking_fast.ops.dispatch import run


def masking_loss(
    logits: Tensor,
    target: Tensor,
    transition_logits: Tensor,
    mask: Mask,
    *,
    support: Mask | None = None,
    leak: float | Tensor = 0.0,
    alpha: float = 0.05,
    beta: float = 0.005,
    structure_weight: float = 1e-3,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Minus the ELBO. With the identity mask and `structure_weight=0` it equals `F.cross_entropy`.

    Gradients of any order reach the logits, `transition_logits`, a tensor `leak`, soft targets and `weight`.
    A label that cannot occur has a loss of `+inf` and no gradient, unless its soft target is 0. A target out
    of range raises `IndexError`, or on a GPU a device-side assert. Inputs are never written.

    Args:
        logits: `[C]` or `[B, C, ...]`, over the true classes.
        target: the given labels, as class numbers or as probabilities in the shape of `logits`.
        transition_logits: one value for each cell of the support, in row-major order: `[nnz]`, or `[B, nnz]`
            for one transition per sample. The transition is their softmax within each row.
        mask: the flips that you expect.
        support: the cells that are stored, if more than the mask's.
        leak: the share of labels that are drawn uniformly.
        alpha, beta: the threshold and the width of the tempered sigmoid.
        structure_weight: the weight of the structure term.
        weight, ignore_index, reduction, label_smoothing: as in `F.cross_entropy`.

    Returns:
        The loss in float32, or in float64 for float64 logits.
    """
    model = transition_logits, mask, support, leak, alpha, beta, structure_weight
    job = _elbo(
        logits, target, *model, weight, *checks.targets_read(ignore_index, label_smoothing, reduction)
    )
    return checks.like_rows(run(job), logits)


def linear_masking_loss(
    features: Tensor,
    head_weight: Tensor,
    head_bias: Tensor | None,
    target: Tensor,
    transition_logits: Tensor,
    mask: Mask,
    *,
    support: Mask | None = None,
    leak: float | Tensor = 0.0,
    alpha: float = 0.05,
    beta: float = 0.005,
    structure_weight: float = 1e-3,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`masking_loss` of `F.linear(features, head_weight, head_bias)`, with no tensor of all the logits.

    `features` is `[..., D]`, and `target` is class numbers of shape `[...]` or soft targets `[..., C]`.
    """
    classes = checks.layout_of("mask", mask, checks.floats("features", features).device).classes
    operands = checks.head_operands(features, head_weight, head_bias, classes)
    model = transition_logits, mask, support, leak, alpha, beta, structure_weight
    options = weight, *checks.targets_read(ignore_index, label_smoothing, reduction)
    job = _elbo(
        fusion.phantom(operands[0], classes), checks.head_target(target, features, classes), *model, *options
    )
    return fusion.run(operands, job, features.shape[:-1])


def masked_elbo(
    logits: Tensor,
    target: Tensor,
    transition_logits: Tensor,
    mask: Mask,
    *,
    support: Mask | None = None,
    leak: float | Tensor = 0.0,
    alpha: float = 0.05,
    beta: float = 0.005,
    structure_weight: float = 1e-3,
) -> Tensor:
    """Each sample's ELBO: `ln P(given label | x) - structure_weight * K(s)`. No target is ignored."""
    model = transition_logits, mask, support, leak, alpha, beta, structure_weight
    return checks.like_rows(run(_elbo(logits, target, *model, sign=-1.0)), logits)


def transition_product(
    logits: Tensor, transition_logits: Tensor, mask: Mask, *, leak: float | Tensor = 0.0
) -> Tensor:
    """`ln P(given label | x)` for every label, in the shape of `logits`."""
    device = checks.floats("logits", logits).device
    layout = checks.layout_of("mask", mask, device)
    rows = checks.logit_rows(planes.classes_last(logits), layout.classes)
    theta = checks.theta_rows(transition_logits, logits, layout.nnz, device)
    return checks.like_logits(run(Product(rows, theta, checks.leak_tensor(leak, logits), layout)), logits)


def tempered_sigmoid(s: Tensor, alpha: float = 0.05, beta: float = 0.005) -> Tensor:
    """`1 / (1 + exp(-(s - alpha) / beta))`, in the shape and dtype of `s`."""
    return run(Sigmoid(checks.floats("s", s), *checks.tempering(alpha, beta)))


def transition_structure(
    transition_logits: Tensor, support: Mask, alpha: float = 0.05, beta: float = 0.005
) -> Tensor:
    """The tempered sigmoid of the transition, straight from its `[nnz]` or `[B, nnz]` logits."""
    theta = checks.floats("transition_logits", transition_logits)
    layout = checks.layout_of("support", support, theta.device)
    if theta.dim() not in (1, 2) or theta.shape[-1] != layout.nnz:
        raise ValueError(
            f"transition_logits must have shape [{layout.nnz}] or [B, {layout.nnz}], got {list(theta.shape)}"
        )
    return run(Structure(theta, layout, *checks.tempering(alpha, beta)))


def _elbo(
    logits: Tensor,
    target: Tensor,
    theta: Tensor,
    mask: Mask,
    support: Mask | None,
    leak: float | Tensor,
    alpha: float,
    beta: float,
    structure_weight: float,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
    smoothing: float = 0.0,
    reduction: int = NONE,
    sign: float = 1.0,
) -> Elbo:
    device = checks.floats("logits", logits).device
    layout, allowed = checks.support_of(mask, support, device)
    return Elbo(
        checks.logit_rows(planes.classes_last(logits), layout.classes),
        checks.target_rows(planes.classes_last(target), logits, device),
        checks.theta_rows(theta, logits, layout.nnz, device),
        checks.leak_tensor(leak, logits),
        checks.class_weights(weight, layout.classes, logits),
        LossOptions(
            layout,
            allowed,
            *checks.tempering(alpha, beta),
            checks.structure_weight(structure_weight),
            ignore_index,
            smoothing,
            reduction,
            sign,
        ),
    )
