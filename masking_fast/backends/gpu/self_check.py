"""Holds a back end to the reference on a small input, before it first serves on a device."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from masking_fast.backends import replay, rule
from masking_fast.backends.gpu.passes import Passes
from masking_fast.backends.jobs import REDUCTIONS, Elbo
from masking_fast.mask import Mask

_ROWS, _CLASSES = 21, 37  # more than one block, and rows that start at every alignment


def failure(passes: Passes, device: torch.device) -> str | None:
    """What went wrong, if anything."""
    # A new thread is in none of the caller's modes: autocast, inference, tracing or saved-tensor hooks.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(_compare, passes, device).exception()
    return None if error is None else f"it failed its self-check on {device}: {error}"


def _compare(passes: Passes, device: torch.device) -> None:
    sync_mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    try:
        if sync_mode:
            torch.cuda.set_sync_debug_mode(0)
        actual = {name: result.cpu() for name, result in _results(passes, device).items()}
    finally:
        if sync_mode:
            torch.cuda.set_sync_debug_mode(sync_mode)
    for name, expected in _results(replay, torch.device("cpu")).items():
        if not torch.allclose(actual[name], expected, rtol=1e-3, atol=1e-5):
            raise ArithmeticError(f"{name} differs from the reference")


def _results(backend: Any, device: torch.device) -> dict[str, Tensor]:
    mask = Mask.tridiagonal(_CLASSES) | Mask.column(_CLASSES, [3])
    layout = mask.layout(device)
    state = rule.State._make(buffer.to(device) for buffer in rule.start(mask.layout(), None, None, True))
    steps = torch.arange(_ROWS * _CLASSES, device=device)  # no random state is drawn on
    logits, theta = 4 * steps.float().sin().view(_ROWS, _CLASSES), steps[: layout.nnz].float().cos()
    inputs = logits, steps[:_ROWS] * 3 % _CLASSES, theta, state.leak.clone(), None
    hard = Elbo(*inputs, layout, None, 0.2, 0.1, 0.1, 6, 0.0, REDUCTIONS["sum"], 1.0, None)
    calls = {"hard": hard, "smoothed": hard._replace(smoothing=0.1), "learning": hard._replace(learner=steps)}

    results: dict[str, Tensor] = {}
    for name, call in calls.items():
        loss, saved = backend.elbo_forward(call)
        wanted = True, False, call.learner is None, False, False
        with torch.no_grad():
            gradients = backend.elbo_backward(call, saved, torch.ones_like(loss), wanted)
        results |= {f"the {name} loss": loss, f"the {name} loss's gradient in the logits": gradients[0]}
        if call.learner is None:
            results[f"the {name} loss's gradient in theta"] = gradients[2]
        else:
            backend.update(state, layout, gradients[-1])
    return results | {"the learned transition": state.odds, "the learned leak": state.leak}
