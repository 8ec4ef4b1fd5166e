"""The library's ops. Each forward takes the logits, the target, θ and the mask."""

from functools import partial

import masking_fast as mf
from benchmarks.inputs import ALPHA, BETA, LEAK, SMOOTHING, STRUCTURE_WEIGHT


def loss(logits, target, theta, mask, **options):
    return mf.masking_loss(
        logits,
        target,
        theta,
        mask,
        leak=LEAK,
        alpha=ALPHA,
        beta=BETA,
        structure_weight=STRUCTURE_WEIGHT,
        **options,
    )


FORWARDS = {
    "loss": loss,
    "smoothing": partial(loss, label_smoothing=SMOOTHING),
    "soft": loss,
    "sliced": loss,
    "pixels": loss,
    "per-sample": loss,
    "product": lambda logits, target, theta, mask: mf.transition_product(logits, theta, mask, leak=LEAK),
    "structure": lambda logits, target, theta, mask: mf.transition_structure(theta, mask, ALPHA, BETA),
    "sigmoid": lambda logits, target, theta, mask: mf.tempered_sigmoid(logits, ALPHA, BETA),
}
