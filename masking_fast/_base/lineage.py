"""What lies behind a node of autograd's graph."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from masking_fast._base import torch_private


def leaves(root: Any) -> Iterator[Any]:
    """The nodes behind `root` that stand for a leaf tensor, which is their `variable`."""
    pending, seen = [root], {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node


def only_probes() -> bool:
    """Whether the running backward pass wants an input's gradient and no parameter's, as for a saliency map.

    A pass that retains its graph may be the first half of one that trains, as in a pipeline schedule.
    """
    if torch_private.wants_every_gradient() or torch_private.graph_is_retained():
        return False
    behind = leaves(torch_private.running_node())
    kinds = {(isinstance(node.variable, nn.Parameter), torch_private.is_wanted(node)) for node in behind}
    return {(True, False), (False, True)} <= kinds and (True, True) not in kinds
