"""The less usual calls, each beside the same maths in eager PyTorch: `python -m benchmarks.calls`.

Each pair must agree before it is timed. The peers learn nothing, and our modules do.
"""

import time
from functools import partial

import torch
import torch.nn.functional as F
import typer

import masking_fast as mf
from benchmarks import cases, ours, peers, speed
from benchmarks.cases import Case
from benchmarks.contestants import training_step
from benchmarks.inputs import LEAK, Inputs
from benchmarks.table import print_head, print_row

SIZES = (96, 37), (700, 3000)
FULL_SIZES = (96, 37), (700, 600)
CHECKED_EVERY = 50  # rows


class Setting:
    """A case's inputs, with a module and the peers' tables that hold the same transition."""

    def __init__(self, case):
        self.inputs = inputs = Inputs.of(case)
        self.logits, self.target, self.mask = inputs.logits, inputs.target, inputs.mask
        self.tables = peers.Tables(self.mask, "cpu")
        s = self.tables.pad(inputs.theta.detach()).softmax(-2)
        self.fixed = peers.Fixed.of(s.to(torch.promote_types(s.dtype, self.logits.dtype)), self.tables)
        self.transition = mf.Transition(self.mask, self.tables.unpad(s), LEAK)

    def module(self):
        return mf.MaskingLoss(self.mask, transition=self.transition)

    def peer(self, logits, target):
        return peers.loss(logits, target, self.fixed, self.tables)


def with_module(setting, call, peer):
    """The module starts from the peer's transition, and is timed once it has aged."""
    criterion = setting.module().eval()
    torch.testing.assert_close(call(criterion)(), peer(), rtol=1e-3, atol=1e-5)
    return call(ours.aged(criterion.train(), "cpu")), peer


def loss(setting):
    batch = setting.logits, setting.target
    return with_module(setting, lambda own: training_step(own, *batch), training_step(setting.peer, *batch))


def validation(setting):
    def call(forward):
        return torch.no_grad()(partial(forward, setting.logits, setting.target))

    return with_module(setting, call, call(setting.peer))


def checked(setting):
    logits, target = setting.logits, setting.target
    true = target.where(torch.arange(len(target)) % CHECKED_EVERY == 0, -100)

    def peer(logits, target, true):
        known = true != -100
        softmax, sources = logits.softmax(1), setting.tables.sources[target]
        emitted = (softmax.gather(1, sources) * setting.fixed.flips[target]).sum(1)
        unchecked = peers.with_leak(emitted, setting.tables).masked_fill(known, 0).sum()
        return (F.cross_entropy(logits[known], true[known], reduction="sum") - unchecked) / len(target)

    def steps(forward):
        return training_step(forward, logits, target, true)

    return with_module(setting, steps, steps(peer))


def posterior(setting):
    logits, target = setting.logits.detach(), setting.target
    log_columns = setting.transition.to_dense().T.contiguous().log()
    return with_module(
        setting,
        lambda own: partial(own.posterior, logits, target),
        lambda: (logits + log_columns[target]).softmax(1),
    )


def soft_with_theta(setting):
    logits, target, classes = setting.logits, setting.target, setting.mask.num_classes
    theta = setting.inputs.theta.requires_grad_()

    def peer(logits, target, theta):
        emitted = logits.softmax(1) @ theta.view(classes, classes).softmax(1)
        return -(target * peers.with_leak(emitted, setting.tables)).sum() / len(logits)

    own = partial(mf.masking_loss, mask=setting.mask, leak=LEAK, structure_weight=0.0)
    steps = [training_step(forward, logits, target, theta) for forward in (own, peer)]
    torch.testing.assert_close(*(step() for step in steps), rtol=1e-3, atol=1e-5)
    return steps


CALLS = {
    "`MaskingLoss` under `no_grad`": (validation, SIZES, {}),
    "`MaskingLoss` with `checked=`": (checked, SIZES, {}),
    "`MaskingLoss` in float64": (loss, SIZES, {"dtype": "float64"}),
    "`posterior`": (posterior, SIZES, {}),
    "`masking_loss`, soft targets, full mask, gradient of θ": (
        soft_with_theta,
        FULL_SIZES,
        {"mask": "full", "op": "soft"},
    ),
}


def main():
    torch.set_num_threads(cases.THREADS)
    print_head("call", "B × C", "ours, ms", "same maths")
    for name, (steps_of, sizes, options) in CALLS.items():
        for batch, classes in sizes:
            steps = steps_of(Setting(Case(batch, classes, **options)))
            own, peer = speed.seconds(
                dict(zip((cases.MODULE, cases.EAGER), steps, strict=True)), time.perf_counter
            ).values()
            print_row(name, f"{batch:,} × {classes:,}", f"{1e3 * own:.3f}", f"{peer / own:.2f}")


if __name__ == "__main__":
    typer.run(main)
