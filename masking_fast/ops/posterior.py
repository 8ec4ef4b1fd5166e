"""Bayes' rule from a given label back to the true class, in time and memory of O(B·C + nnz)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from masking_fast._base.torch_private import lasting
from masking_fast.backends import reference, value_checks
from masking_fast.sparse.layout import Layout

MOST_KEPT_CELLS = 2**22  # of a `KeptJoint`'s table, unless the support itself has half as many
# It keeps only each label's sources if there are so many classes, and so many for each source.
LEAST_CLASSES_FOR_SOURCES, CLASSES_PER_SOURCE = 256, 16
LEAST_IN_PLACE = 2**14


class Joint:
    """From logits, scores whose softmax is P(y | x, j). Ignored or impossible labels say nothing."""

    def __init__(self, columns: Tensor, leak: Tensor, layout: Layout, ignore_index: int) -> None:
        self.layout, self.ignore_index, floor = layout, ignore_index, leak / layout.classes
        self.on_cells, self.elsewhere = floor.addcmul(columns, 1 - leak).log(), floor.log()  # in label order
        # Asking would wait for the GPU, or break a graph.
        self.all_possible = leak.is_cpu and not torch.compiler.is_compiling() and floor.item() > 0

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        scores = self._scores(logits, target)
        if self.all_possible:
            return scores
        return scores.where(scores.amax(1, keepdim=True) > -torch.inf, logits)

    def posterior(self, logits: Tensor, target: Tensor) -> Tensor:
        return self(logits, target).softmax(1)

    def _scores(self, logits: Tensor, target: Tensor) -> Tensor:
        logits = reference.widen(logits)
        return self._log_columns(self._label(target)).to(logits.dtype) + logits

    def _label(self, target: Tensor) -> Tensor:
        """The target, checked, with C in place of an ignored label."""
        target = value_checks.labels(target, self.layout.classes, self.ignore_index)
        return target.masked_fill(target == self.ignore_index, self.layout.classes)

    def _log_columns(self, label: Tensor) -> Tensor:
        """ln P(j | y) as `[B, C]`, through a table with a row for each label, and a last one of zeros.

        Where the support is sparse, the labels that are not in the batch share one row.
        """
        classes, count = self.layout.classes, min(self.layout.classes, len(label))
        if self.layout.nnz == classes**2:
            return F.pad(self.on_cells.view(classes, classes), (0, 0, 0, 1)).index_select(0, label)
        unused, ignored, cells = count, count + 1, self.layout.cells()
        slots = torch.arange(count, device=label.device)
        if count < classes:
            slots = label.new_full((classes + 1,), unused).scatter(0, label, slots)[:classes]
        places = slots.index_select(0, cells.label_of.index_select(0, cells.cell)) * classes + cells.source
        table = self.elsewhere.expand((count + 2) * classes).scatter(0, places, self.on_cells)
        table = table.view(count + 2, classes)
        table[ignored] = 0
        return table.index_select(0, F.pad(slots, (0, 1), value=ignored)[label])


class KeptJoint(Joint):
    """A `Joint` for many eager calls on the CPU. It works out each label's terms once, where they fit."""

    def __init__(self, columns: Tensor, leak: Tensor, layout: Layout, ignore_index: int) -> None:
        self.columns, self.leak = bytearray(columns.numpy().tobytes()), leak.item()
        classes, widest, most = layout.classes, layout.widest_column, max(MOST_KEPT_CELLS, 2 * layout.nnz)
        narrow = classes >= max(LEAST_CLASSES_FOR_SOURCES, CLASSES_PER_SOURCE * widest)
        self.sources = self.terms = None  # a row for each label, and a last one for an ignored label
        with lasting():
            super().__init__(columns, leak, layout, ignore_index)
            labels = torch.arange(classes, device=columns.device)
            if self.all_possible and narrow and classes * widest <= most:
                # The softmax ignores what is added to a whole row, so only the sources need a term.
                place, present = reference.column_places(labels, layout)
                self.sources = F.pad(layout.cells().source[place].long(), (0, 0, 0, 1))
                terms = (self.on_cells[place] - self.elsewhere) * present
            elif classes**2 <= most:
                terms = self._log_columns(labels)
            else:
                return
            self.terms = F.pad(terms, (0, 0, 0, 1))
            self.of_labels = self.terms[:classes]
            self.of_labels[labels == ignore_index] = 0

    def holds(self, columns: Tensor, leak: Tensor, ignore_index: int) -> bool:
        """It compares values, since a write through `.data` or by a collective leaves no other trace."""
        return (
            ignore_index == self.ignore_index
            and leak.item() == self.leak
            and self.columns == columns.numpy().data
        )

    def posterior(self, logits: Tensor, target: Tensor) -> Tensor:
        scores = self._scores(logits, target) if self.all_possible else self(logits, target)
        # In place if it is large, since a fresh buffer's page faults take longer than the softmax.
        in_place = scores.numel() >= LEAST_IN_PLACE and scores.is_contiguous() and not scores.requires_grad
        return torch.softmax(scores, 1, out=scores) if in_place else scores.softmax(1)

    def _scores(self, logits: Tensor, target: Tensor) -> Tensor:
        if self.terms is None:
            terms = self._log_columns(self._label(target))
        else:
            try:
                terms = self.of_labels.index_select(0, target)
            except IndexError:  # A label is ignored, or out of range.
                terms = self.terms.index_select(0, target := self._label(target))
        if self.sources is not None:
            logits = reference.widen(logits)
            return logits.scatter_add(1, self.sources.index_select(0, target), terms.to(logits.dtype))
        return terms + logits if logits.dtype == torch.float64 else terms.add_(logits)
