"""The training methods. Each module here is one, found by its file name, with `_` read as `-`.

A module names its subclass of `masking_fast.train.method.Method` in `METHOD`.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from masking_fast._base.errors import require_known

if TYPE_CHECKING:
    from masking_fast.train.method import Method


def method_names() -> list[str]:
    """The values of `--method`. No method is imported."""
    modules = (module.name for module in pkgutil.iter_modules(__path__))
    return sorted(name.replace("_", "-") for name in modules if not name.startswith("_"))


def method_class(name: str) -> "type[Method]":
    require_known("method", name, method_names())
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}").METHOD
