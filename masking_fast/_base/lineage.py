"""What lies behind a node of autograd's graph."""

import sys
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

    PyTorch's pipeline schedules split a pass that trains in two. The first half looks like a probe that
    retains its graph, and the second never comes back to the loss.
    """
    if torch_private.wants_every_gradient():
        return False
    if torch_private.graph_is_retained() and "torch.distributed.pipelining" in sys.modules:
        return False
    behind = leaves(torch_private.running_node())
    kinds = {(isinstance(node.variable, nn.Parameter), torch_private.is_wanted(node)) for node in behind}
    return {(True, False), (False, True)} <= kinds and (True, True) not in kinds
