"""Registers functions as operators in `torch.ops.masking_fast`, which compiled code calls as they are."""

from collections.abc import Callable
from typing import Any

import torch

# torch.library.custom_op would cost several times as much for each call.
_library = torch.library.Library("masking_fast", "FRAGMENT")


def define(
    name: str,
    schema: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    stateful: bool = False,
) -> Any:
    """`function` may not write to its arguments or return them; `fake` gives its results' shapes.

    A `stateful` one is left out of the compiler's CUDA graphs, which reuse memory and replay addresses.
    """
    tags = [torch.Tag.pt2_compliant_tag, *([torch.Tag.cudagraph_unsafe] if stateful else [])]
    _library.define(name + schema, tags=tags)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"masking_fast::{name}", fake, lib=_library)
    return getattr(torch.ops.masking_fast, name).default
