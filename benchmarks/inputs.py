"""The tensors of one case, which all its contestants share."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import masking_fast as mf
from benchmarks.cases import LOSSES

LEAK, ALPHA, BETA, STRUCTURE_WEIGHT, SMOOTHING = 0.02, 0.05, 0.005, 1e-3, 0.1

MASKS = {
    "tridiagonal": mf.Mask.tridiagonal,
    "block": lambda classes: mf.Mask.block(classes, 5),
    "groups": lambda classes: mf.Mask.from_groups(torch.randperm(classes) // 20),
    "long-tail": lambda classes: mf.Mask.block(classes, 20),
    "full": mf.Mask.full,
    "column": lambda classes: mf.Mask.column(classes, [3, 5]),
}


@dataclass
class Inputs:
    mask: mf.Mask
    logits: torch.Tensor
    target: torch.Tensor
    theta: torch.Tensor
    head: tuple = ()  # its weight and bias; `logits` then holds the features

    @classmethod
    def of(cls, case, device="cpu"):
        torch.manual_seed(0)
        mask = MASKS[case.mask](case.classes)
        shape = case.batch, case.width or case.classes
        stored = {
            "sliced": (case.batch, case.classes + 47),
            "pixels": (case.batch // 4096, case.classes, 64, 64),
        }
        logits = torch.empty(stored.get(case.op, shape), dtype=getattr(torch, case.dtype), device=device)
        logits = logits.normal_(std=2)[:, : shape[1]]
        if case.op == "soft":
            target = torch.randn(shape, device=device).softmax(1)
        elif case.mask == "long-tail":  # Zipf's law, with the commonest classes first
            target = (case.classes ** torch.rand(case.batch)).long() - 1
        else:
            # The labels of random cells, as noise gives them: on a column mask most have C sources.
            target = mask.indices()[1][torch.randint(mask.nnz, (case.batch,))].view(logits[:, 0].shape)
        if case.op == "mixup":
            target = F.one_hot(target.to(device), case.classes).float()
            target = target.lerp(target.roll(1, 0), 0.3)
        per_sample = case.op in ("per-sample", "structure")
        theta = torch.randn((case.batch, mask.nnz) if per_sample else (mask.nnz,), device=device)
        head = (
            torch.nn.Linear(case.width, case.classes, True, device, logits.dtype).parameters()
            if case.width
            else ()
        )
        theta.requires_grad_(case.op not in LOSSES)
        return cls(mask, logits.requires_grad_(), target.to(device), theta, tuple(head))

    def sizes(self):
        """nnz, and B·k: the sources of each row's label, added up."""
        sources, target = self.mask.indices()[1].bincount(), self.target.cpu()
        gathered = self.logits.numel() if target.is_floating_point() else int(sources[target].sum())
        return {"nnz": self.mask.nnz, "gathered": gathered}
