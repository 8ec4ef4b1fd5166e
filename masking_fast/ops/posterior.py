"""Bayes' rule from a given label back to the true class, in time and memory of O(B·C + nnz)."""

import torch
from torch import Tensor

from masking_fast.backends import reference
from masking_fast.sparse.layout import Layout


class Joint:
    """From logits, scores whose softmax is P(y | x, j). Ignored or impossible labels say nothing."""

    def __init__(self, columns: Tensor, leak: Tensor, layout: Layout, ignore_index: int) -> None:
        self.classes, self.ignore_index, cells = layout.classes, ignore_index, layout.cells()
        self.true, self.given = cells.row_of.long(), cells.label_of.long()
        floor = leak / layout.classes
        self.on_cells = floor.addcmul(columns.index_select(0, cells.place), 1 - leak).log()
        self.elsewhere = floor.log()
        # Asking would wait for the GPU, or break a graph.
        self.all_possible = leak.is_cpu and not torch.compiler.is_compiling() and bool(floor > 0)

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        logits = reference.widen(logits)
        scores = self._log_columns(target).to(logits.dtype) + logits
        if self.all_possible:
            return scores
        return scores.where(scores.amax(1, keepdim=True) > -torch.inf, logits)

    def _log_columns(self, target: Tensor) -> Tensor:
        """ln P(j | y) as `[B, C]`, through a table with a row for each label that is there, and two more."""
        classes, count = self.classes, min(self.classes, len(target))
        unused, ignored = count, count + 1
        label = target.where(target != self.ignore_index, classes)
        slots = torch.arange(count, device=target.device)
        if count < classes:
            slots = label.new_full((classes + 1,), unused).scatter(0, label, slots)[:classes]
        table = self.elsewhere.repeat(count + 2, classes)
        table.view(-1).scatter_(0, slots.index_select(0, self.given) * classes + self.true, self.on_cells)
        table[ignored] = 0
        return table.index_select(0, torch.nn.functional.pad(slots, (0, 1), value=ignored)[label])
