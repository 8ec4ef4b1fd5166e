"""Holds a back end's kernels to the reference on a small input, before they first serve on a device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from masking_fast.backends import reference, replay, rule
from masking_fast.backends.jobs import (
    MEAN,
    NAMES,
    Elbo,
    Head,
    Job,
    LossOptions,
    Product,
    Sigmoid,
    Structure,
    Votes,
    inputs_of,
    kernels_for,
)
from masking_fast.mask import Mask

TILED_HEAD, TRANSPOSE = "tiled head", "transpose"
_OPERANDS = "features", "head_weight", "head_bias"
_ROWS, _CLASSES = 24, 37  # more than one block, and rows that start at every alignment
_SPLIT_CLASSES = 20_001
_CPU = torch.device("cpu")

Results = dict[str, Tensor]


def failure(backend: Any, device: torch.device, kernels: str) -> str | None:
    """What went wrong, if anything. `kernels` is TILED_HEAD, TRANSPOSE, or as `jobs.kernels_for` names them.

    Each set has a check of its own, since Triton takes seconds to compile one that may never be needed.
    """

    def run() -> None:
        sync_mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
        try:
            if sync_mode:
                torch.cuda.set_sync_debug_mode(0)
            with torch.no_grad():
                _check(backend, device, kernels)
        finally:
            if sync_mode:
                torch.cuda.set_sync_debug_mode(sync_mode)

    # A new thread is in none of the caller's modes: autocast, inference, tracing or saved-tensor hooks.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(run).exception()
    return None if error is None else f"it failed its self-check on {device}: {error}"


def _check(backend: Any, device: torch.device, kernels: str) -> None:
    if kernels == TRANSPOSE:
        matrices = _waves(device, 2, _CLASSES, _ROWS)
        backend.transpose(matrices, turned := replay.empty_like(matrices.mT))
        _compare(kernels, {"result": turned}, {"result": matrices.mT.cpu()}, 0)
    elif kernels == TILED_HEAD:
        found = _run(import_module("masking_fast.backends.triton.tiled"), _head(device), _OPERANDS)
        _compare(kernels, found, _expected(_head(_CPU), _OPERANDS), 2e-2)
    else:
        for (name, job, wanted), (_, on_cpu, _) in zip(_jobs(device), _jobs(_CPU), strict=True):
            if kernels_for(job) == kernels:
                _compare(name, _run(backend, job, wanted), _expected(on_cpu, wanted), 1e-3)


def _head(device: torch.device) -> Head:
    loss, shapes = (
        _learning(Mask.tridiagonal(_CLASSES), _ROWS, device),
        [(_ROWS, 16), (_CLASSES, 16), (_CLASSES,)],
    )
    # Quarters up to 1, so that each logit is exact in float16.
    features, weight, bias = ((_waves(device, *shape).round() / 4).half() for shape in shapes)
    return Head(
        features, weight, bias, loss.target, loss.theta, loss.leak, None, loss.options, " ".join(_OPERANDS)
    )


def _jobs(device: torch.device) -> Iterator[tuple[str, Job, tuple[str, ...]]]:
    narrow, logits, both = Mask.tridiagonal(_CLASSES), ("logits",), ("logits", "theta")
    learning = _learning(narrow | Mask.column(_CLASSES, [3]), _ROWS, device)
    smoothed = learning._replace(options=learning.options._replace(smoothing=0.1))
    one_hot = (learning.target[:, None] == torch.arange(_CLASSES, device=device)).float()
    pixels = learning.logits.view(2, -1, _CLASSES).mT.contiguous()
    yield "loss", _learning(narrow, _ROWS, device), logits
    yield "loss with a column", learning, logits
    yield "loss of split rows", _learning(Mask.tridiagonal(_SPLIT_CLASSES), 2, device), logits
    yield "loss of pixels", learning._replace(logits=pixels, target=learning.target.view(2, -1)), logits
    yield "mixed loss", learning._replace(target=one_hot.lerp(one_hot.roll(1, 0), 0.25)), logits
    yield "smoothed loss", smoothed, logits
    for name, job in {
        "loss in theta": learning.with_theta(),
        "smoothed loss in theta": smoothed.with_theta(),
    }.items():
        yield (
            name,
            job._replace(options=job.options._replace(alpha=0.2, beta=0.1, structure_weight=0.1)),
            both,
        )
    theta, layout = learning.with_theta().theta, learning.options.layout
    yield "product", Product(learning.logits, theta, learning.leak, layout), both
    yield "structure", Structure(theta, layout, 0.2, 0.1), ("theta",)
    yield "sigmoid", Sigmoid(theta, -1.0, 0.5), ("s",)


def _learning(mask: Mask, rows: int, device: torch.device) -> Elbo:
    layout, classes = mask.layout(device), mask.num_classes
    columns = reference.log_transition(_waves(device, mask.nnz) / 4, layout).exp()[layout.cells().cell]
    logits = _waves(device, rows, classes) + torch.linspace(0, 4, classes, dtype=torch.float32, device=device)
    target = torch.arange(rows, device=device) * 3 % classes
    options = LossOptions(layout, ignore_index=6, reduction=MEAN, normalised=True, votes=True)
    return Elbo(logits, target, columns, columns.new_full((), 0.02), None, options)


def _waves(device: torch.device, *shape: int) -> Tensor:
    """Varied numbers, with no draw on the random state."""
    return (4 * torch.arange(torch.Size(shape).numel(), device=_CPU).sin()).float().view(shape).to(device)


def _run(backend: Any, job: Job, wanted: tuple[str, ...]) -> Results:
    if not isinstance(job, Elbo):
        result, saved = getattr(backend, f"{NAMES[type(job)]}_forward")(job)
        gradients = getattr(backend, f"{NAMES[type(job)]}_backward")(
            job, saved, torch.ones_like(result), wanted
        )
        votes = Votes.read(saved, job.voters) if isinstance(job, Head) else None
        return {"result": result, **gradients, **_evidence(job, votes)}
    passes, learns = backend.elbo(job), job.options.votes
    guess = torch.tensor([1.0, 0.0], dtype=torch.float32, device=job.logits.device) if learns else None
    evidence = job.logits.new_zeros(rule.evidence_size(job.options.layout)) if learns else None
    loss, saved, grad_logits = passes.forward(job.logits, job.target, guess)
    one = torch.ones_like(loss)
    gradients = passes.backward(job.logits, job.target, saved, one, wanted, grad_logits, guess, evidence)
    return {"result": loss, **gradients, **({} if evidence is None else {"evidence": evidence})}


def _expected(job: Any, wanted: tuple[str, ...]) -> Results:
    job = job._replace(
        **{name: x.float() for name, x in inputs_of(job).items() if name in wanted and x is not None}
    )
    result, loss = getattr(reference, NAMES[type(job)])(job), job.unfused() if isinstance(job, Head) else job
    votes = reference.votes(loss) if isinstance(loss, Elbo) and loss.options.votes else None
    return {
        "result": result,
        **replay.backward(job, torch.ones_like(result), wanted),
        **_evidence(job, votes),
    }


def _evidence(job: Any, votes: Votes | None) -> Results:
    if votes is None:
        return {}
    evidence = votes.weight.new_zeros(rule.evidence_size(job.options.layout))
    rule.count(votes, job.options.layout, evidence)
    return {"evidence": evidence}


def _compare(name: str, actual: Results, expected: Results, tolerance: float) -> None:
    for part, right in expected.items():
        found = actual[part].cpu().float()
        if not torch.allclose(found, right, rtol=tolerance, atol=tolerance / 10 * float(right.abs().max())):
            what = part if part in ("result", "evidence") else f"gradient in {part}"
            raise ArithmeticError(f"the {what} of its {name} differs from the reference")
