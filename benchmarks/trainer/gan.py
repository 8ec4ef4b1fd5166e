"""`masking-gan` against its dense PyTorch form, without the backbone: `python -m benchmarks.trainer.gan`.

"ops" goes from drawn transition logits to the likelihood and f(s), and back. "whole" is all that the method
adds to a step: that, the generator, the critic and their optimisers.
"""

from unittest.mock import patch

import torch
import typer
from torch.profiler import ProfilerActivity, profile

from benchmarks.table import print_head, print_row
from benchmarks.trainer.turns import median_seconds
from masking_fast.data.dataset import Dataset, Split
from masking_fast.train.methods.masking_gan import MaskingGan
from masking_fast.train.settings import Settings
from masking_fast.train.task import set_task

BATCH = 128


class DenseGan(MaskingGan):
    """The same networks and updates on `[B, C, C]` tensors, with one softmax for both of its uses."""

    def __init__(self, task):
        self.classes = len(task.dataset.classes)
        with patch("masking_fast.train.theta.MOST_FULL_CLASSES", self.classes):
            super().__init__(task)

    def likelihood_and_structure(self, logits, labels, theta):
        s = self._dense(theta)
        column = s[torch.arange(len(s)), :, labels]
        return -(logits.softmax(1) * column).sum(1).log().mean(), self._tempered(s)

    def structure(self, theta):
        return self._tempered(self._dense(theta))

    def _dense(self, theta):
        return theta.view(-1, self.classes, self.classes).softmax(2)

    def _tempered(self, s):
        return ((s - self.alpha) / self.beta).sigmoid().flatten(1)


def parts(kind, classes):
    logits, labels = torch.randn(BATCH, classes, requires_grad=True), torch.randint(classes, (BATCH,))
    split = Split([""] * BATCH, [], labels)
    dataset = Dataset([str(number) for number in range(classes)], split, split)
    method = kind(set_task(dataset, Settings(noise="block")))
    [optimizer] = method.optimizers(150_000)
    theta = method.draw(BATCH).detach().requires_grad_()
    grad_output = torch.ones(()), torch.randn_like(theta)

    def ops():
        torch.autograd.grad(
            method.likelihood_and_structure(logits, labels, theta), (logits, theta), grad_output
        )

    def whole():
        method(logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        method.after_step(0)

    return {"ops": ops, "whole": whole}


def peak_bytes(call):
    """The most that torch holds during the call, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events]).cumsum(0).max().item()


def main(threads: int = 1):
    torch.set_num_threads(threads)
    print_head("classes", "part", "dense, ms", "ours, ms", "ratio", "dense, MB", "ours, MB")
    for classes, turns in ((10, 200), (100, 40), (1000, 2)):
        dense, ours = parts(DenseGan, classes), parts(MaskingGan, classes)
        for part in dense:
            calls = {"dense": dense[part], "ours": ours[part]}
            theirs, own = median_seconds(calls, turns).values()
            sizes = [f"{peak_bytes(call) / 1e6:,.1f}" for call in calls.values()]
            times = f"{1e3 * theirs:,.2f}", f"{1e3 * own:,.2f}", f"{theirs / own:.1f}"
            print_row(f"{classes:,}", part, *times, *sizes)


if __name__ == "__main__":
    typer.run(main)
