"""MASKING for noisy labels: a drop-in PyTorch loss on fused kernels.

Names load on first use, so that importing the package does not import torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from masking_fast.audit.advice import advise_from_trusted
    from masking_fast.audit.findings import audit_labels
    from masking_fast.backends import backend
    from masking_fast.classifier import MaskingClassifier as MaskingClassifier
    from masking_fast.functional import (
        linear_masking_loss,
        masked_elbo,
        masking_loss,
        tempered_sigmoid,
        transition_product,
        transition_structure,
    )
    from masking_fast.head import LinearMaskingLoss
    from masking_fast.hugging_face import MaskingTrainer as MaskingTrainer
    from masking_fast.loss import MaskingLoss
    from masking_fast.mask import Mask
    from masking_fast.plus import MaskingPlus
    from masking_fast.sharded import ShardedLinearMaskingLoss
    from masking_fast.transition import Transition

__all__ = [
    "LinearMaskingLoss",
    "Mask",
    "MaskingLoss",
    "MaskingPlus",
    "ShardedLinearMaskingLoss",
    "Transition",
    "advise_from_trusted",
    "audit_labels",
    "backend",
    "linear_masking_loss",
    "masked_elbo",
    "masking_loss",
    "tempered_sigmoid",
    "transition_product",
    "transition_structure",
]

_MODULES = {
    "LinearMaskingLoss": "head",
    "Mask": "mask",
    "MaskingLoss": "loss",
    "MaskingPlus": "plus",
    "ShardedLinearMaskingLoss": "sharded",
    "Transition": "transition",
    "advise_from_trusted": "audit.advice",
    "audit_labels": "audit.findings",
    "backend": "backends",
}
# These need scikit-learn and Transformers, and so are not in __all__.
_OPTIONAL = {"MaskingClassifier": "classifier", "MaskingTrainer": "hugging_face"}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("masking-fast")
    if name in _OPTIONAL:
        return getattr(import_module(f"{__name__}.{_OPTIONAL[name]}"), name)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # All at once: torch.compile cannot trace an import, and may be the first to use the other names.
    for public in __all__:
        globals()[public] = getattr(import_module(f"{__name__}.{_MODULES.get(public, 'functional')}"), public)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _unpickle(kind: str, *fields: Any) -> Any:
    """Pickled masks and transitions name this function. It checks their fields as it would a caller's."""
    if kind not in ("Mask", "Transition"):
        raise ValueError(f"a pickle asks for {kind!r}, which is neither a Mask nor a Transition")
    return __getattr__(kind)._from_fields(*fields)


def _allow_unpickling() -> None:
    """Lets `torch.load(weights_only=True)` read masks and transitions."""
    import_module("torch").serialization.add_safe_globals([_unpickle])


if sys.modules.get("torch"):  # Otherwise the first use of any name does this.
    _allow_unpickling()
