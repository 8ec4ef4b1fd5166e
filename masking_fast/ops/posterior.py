"""Bayes' rule from a given label back to the true class, in time and memory of O(B·C + nnz)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from masking_fast.backends import reference
from masking_fast.sparse.layout import Layout


class Joint:
    """From logits, scores whose softmax is P(y | x, j). Ignored or impossible labels say nothing."""

    def __init__(self, columns: Tensor, leak: Tensor, layout: Layout, ignore_index: int) -> None:
        self.layout, self.ignore_index, floor = layout, ignore_index, leak / layout.classes
        self.on_cells, self.elsewhere = floor.addcmul(columns, 1 - leak).log(), floor.log()  # in label order
        # Asking would wait for the GPU, or break a graph.
        self.all_possible = leak.is_cpu and not torch.compiler.is_compiling() and floor.item() > 0

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        logits = reference.widen(logits)
        scores = self._log_columns(target).to(logits.dtype) + logits
        if self.all_possible:
            return scores
        return scores.where(scores.amax(1, keepdim=True) > -torch.inf, logits)

    def _log_columns(self, target: Tensor) -> Tensor:
        """ln P(j | y) as `[B, C]`, through a table with a row for each label, and a last one of zeros.

        Where the support is sparse, the labels that are not in the batch share one row.
        """
        classes, count = self.layout.classes, min(self.layout.classes, len(target))
        label = target.masked_fill(target == self.ignore_index, classes)
        if self.layout.nnz == classes**2:
            return F.pad(self.on_cells.view(classes, classes), (0, 0, 0, 1)).index_select(0, label)
        unused, ignored, cells = count, count + 1, self.layout.cells()
        slots = torch.arange(count, device=target.device)
        if count < classes:
            slots = label.new_full((classes + 1,), unused).scatter(0, label, slots)[:classes]
        table, given = self.elsewhere.repeat(count + 2, classes), cells.label_of.index_select(0, cells.cell)
        table.view(-1).scatter_(0, slots.index_select(0, given) * classes + cells.source, self.on_cells)
        table[ignored] = 0
        return table.index_select(0, F.pad(slots, (0, 1), value=ignored)[label])
