"""A model on its device, from pixels to logits."""

from collections.abc import Iterator, Sequence

import torch
from accelerate.utils import broadcast
from torch import Tensor, nn

from masking_fast._base import chunks
from masking_fast.data.dataset import Split
from masking_fast.data.pipeline import Pipeline
from masking_fast.train import hardware, ranks
from masking_fast.train.last_layer import LastLayer, find_last_layer
from masking_fast.train.models import LINEAR, ModelCard, normalise


class Classifier(nn.Module):
    """Takes uint8 `[B, H, W, 3]` on any device, runs in mixed precision, and gives float32 logits."""

    def __init__(self, model: nn.Module, card: ModelCard, precision: str, batch_size: int) -> None:
        super().__init__()
        self.card, self.batch_size = card, batch_size
        self.device, self.dtype = ranks.world().device, hardware.DTYPES[precision]
        self.memory_format = hardware.memory_format(self.device, precision)
        self.model = hardware.lay_out(model.to(self.device), self.memory_format)
        self.moments = card.moments().to(self.device)
        if self.device.type == "cpu":
            hardware.drop_idle_strides(model, card.example())
        self.fused: LastLayer | None = None

    def fuse_head(self) -> None:
        """If a batch's logits are more than one chunk, set `fused`, and predict a chunk at a time."""
        last = find_last_layer(self.model, self.card.example().to(self.device))
        if last is not None and self.batch_size > (chunk := chunks.most_rows(last.layer.weight)):
            self.fused, self.batch_size = last, chunk

    def mixed_precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def inputs(self, pixels: Tensor) -> Tensor:
        """What the model takes."""
        pixels = pixels.to(self.device, non_blocking=True)
        if self.card.model == LINEAR:
            return pixels
        return normalise(pixels, self.moments).contiguous(memory_format=self.memory_format)

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = self.inputs(pixels)
        with self.mixed_precision():
            return self.model(inputs).float()

    @torch.no_grad()
    def predictions(self, images: Pipeline, rows: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of `rows` and their logits, on the CPU."""
        self.eval()
        batches = torch.tensor(rows).split(self.batch_size) if rows else ()
        for batch, pixels in zip(batches, images.plain(batches), strict=True):
            logits = self(pixels).cpu()
            if not logits.isfinite().all():
                raise FloatingPointError("non-finite predictions")
            yield batch, logits

    def accuracy(self, split: Split, images: Pipeline) -> float:
        """Each process scores its own rows, with the first process's BatchNorm statistics."""
        broadcast(list(self.model.buffers()))

        def correct() -> int:
            batches = self.predictions(images, ranks.own_rows(len(split)))
            return sum(int((logits.argmax(1) == split.labels[rows]).sum()) for rows, logits in batches)

        return sum(ranks.on_each(correct)) / len(split)
