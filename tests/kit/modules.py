"""A loss module on a random transition, and the checks that hold its step to the reference."""

import torch
import torch.nn.functional as F

import masking_fast as mf
from kit import problems
from kit.compare import assert_within, check
from masking_fast.backends import KERNELS, reference, rule
from masking_fast.backends.jobs import MEAN, Elbo, LossOptions, Votes


def batch_of(form, mask, rows=13, **options):
    """The logits, the target, and the loss's keywords."""
    problem = problems.draw(
        mask,
        3 if form == "pixels" else rows,
        positions=(3, 5) if form == "pixels" else (),
        soft=form == "soft",
        ignored=0.0 if form == "mixup" else 0.2,
        weighted=True,
        **options,
    )
    target = problem["target"]
    if form == "mixup":
        target = F.one_hot(target, mask.num_classes).float()
        target = target.lerp(target.roll(1, 0), 0.3)
    return (
        problem["logits"],
        target,
        {"weight": problem["weight"], "label_smoothing": 0.1 * (form == "smoothed")},
    )


def criterion_on(mask, leak=0.05, **options):
    start = torch.rand(mask.nnz, generator=torch.Generator().manual_seed(0)).log()
    transition = mf.Transition(mask, reference.log_transition(start, mask.layout()).exp(), leak)
    return mf.MaskingLoss(mask, support=mask, transition=transition, **options)


def check_module(criterion, logits, target, **tolerances):
    """Holds it to the op in float64, under the transition that it has now."""
    transition, names = criterion.transition(), ("ignore_index", "reduction", "label_smoothing")
    options = {name: getattr(criterion, name) for name in names} | {"leak": transition.leak}
    weight = None if criterion.weight is None else criterion.weight.cpu().double()

    def truth(logits):
        theta, given = transition.values.double().log(), target.cpu()
        return mf.masking_loss(
            logits, given, theta, transition.support, structure_weight=0, weight=weight, **options
        )

    return check(lambda logits: criterion(logits, target), {"logits": logits}, truth=truth, **tolerances)


def job_of(form, mask, device, rows=13):
    logits, target, options = batch_of(form, mask, rows, device=device)
    columns, leak = criterion_on(mask).to(device)._snapshot(logits.device)
    settings = {"smoothing": options["label_smoothing"], "normalised": True, "votes": True}
    return Elbo(
        logits,
        target,
        columns,
        leak,
        None,
        LossOptions(mask.layout(logits.device), ignore_index=-100, reduction=MEAN, **settings),
    )


@torch.no_grad()
def check_votes(backend, job):
    passes, layout = KERNELS[backend.name].elbo(job), job.options.layout
    loss, saved, _ = passes.forward(job.logits, job.target)
    expected = reference.votes(job)
    assert len(expected.top) == job.voters
    torch.testing.assert_close(Votes.read(saved, job.voters), expected)

    evidence, counted = job.leak.new_ones(2, rule.evidence_size(layout))
    passes.backward(job.logits, job.target, saved, torch.ones_like(loss), ["logits"], evidence=evidence)
    rule.count(expected, layout, counted)
    assert_within(evidence, counted.double(), 1e-5 * counted, "evidence")
