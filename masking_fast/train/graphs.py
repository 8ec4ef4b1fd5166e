"""A forward and backward pass as a CUDA graph. A small step is mostly the cost of launching its kernels."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from masking_fast._base.errors import InputError
from masking_fast.train import ranks

WARM_UP = 2  # Eager passes, in which kernels are chosen and buffers are made.

Backprop = Callable[[Sequence[Tensor], Tensor, float | Tensor], Tensor]
"""From a batch's views and labels, and the share of the run that is over: sets the grads, gives the loss."""


def require_capturable(method: str, capturable: bool) -> None:
    if not capturable:
        raise InputError(f"--cuda-graph cannot replay {method}, as that method is not marked `capturable`")
    if ranks.world().device.type != "cuda" or ranks.world().num_processes > 1:
        raise InputError("--cuda-graph needs one process on a CUDA GPU")


class Graphed:
    """Stands in for `backprop`, and replays it for batches of `batch_size`. Gradients must be None at a call.

    Every call is a real pass: nothing is computed twice, and random draws follow the generator's seed.
    """

    def __init__(self, backprop: Backprop, parameters: Iterable[nn.Parameter], batch_size: int) -> None:
        self.backprop, self.parameters, self.batch_size = backprop, list(parameters), batch_size
        self.stream = torch.cuda.Stream()
        self.done = torch.zeros((), device="cuda")
        self.passes = 0
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self, views: Sequence[Tensor], labels: Tensor, done: float) -> Tensor:
        self.done.fill_(done)
        if len(labels) != self.batch_size:
            return self.backprop(views, labels, self.done)
        self.passes += 1
        if self.passes <= WARM_UP:
            return self._warm_up(views, labels)
        if self.passes == WARM_UP + 1:
            self._capture(views, labels)
        for buffer, value in zip([*self.views, self.labels], [*views, labels], strict=True):
            buffer.copy_(value)
        self.graph.replay()
        for parameter, grad in zip(self.parameters, self.grads, strict=True):
            parameter.grad = grad
        return self.loss.clone()

    def _warm_up(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        """On the stream that will be captured, since cuBLAS keeps a workspace for each stream."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            loss = self.backprop(views, labels, self.done)
        torch.cuda.current_stream().wait_stream(self.stream)
        return loss

    def _capture(self, views: Sequence[Tensor], labels: Tensor) -> None:
        self.views, self.labels = [view.clone() for view in views], labels.clone()
        # Meanwhile the loader's thread may pin memory, which the default mode forbids in any thread.
        with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
            self.loss = self.backprop(self.views, self.labels, self.done)
        self.grads = [parameter.grad for parameter in self.parameters]
