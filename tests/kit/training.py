"""Batches with known label noise, and one training step, for the tests of `MaskingLoss`."""

import torch
import torch.nn.functional as F

from kit import oracle


def true_transition(mask):
    """Uneven rates on the mask, with the diagonal the likeliest cell of each row."""
    true, given = mask.indices()
    rates = torch.rand(mask.nnz, generator=torch.Generator().manual_seed(0))
    return oracle.transition(rates + 1.2 * (true == given), mask)


def noisy_batch(transition, batch=64, *, seed=0, margin=6.0, device="cpu"):
    """The logits of a classifier that knows the true classes, and labels flipped by `transition`."""
    generator = torch.Generator().manual_seed(seed)
    classes = len(transition)
    true = torch.randint(classes, (batch,), generator=generator)
    given = torch.multinomial(transition[true], 1, generator=generator)[:, 0]
    logits = margin * F.one_hot(true, classes) + torch.randn(batch, classes, generator=generator)
    return logits.to(device), given.to(device)


def step(criterion, logits, target, *, scale=1.0):
    """Forward and backward. Returns the loss and its gradient."""
    logits = logits.detach().requires_grad_()
    loss = criterion(logits, target)
    (scale * loss).sum().backward()
    return loss.detach(), logits.grad


def learned(criterion):
    return criterion.transition().to_dense().cpu()


def samples_seen(state):
    """By a loss, or its state_dict."""
    state = state if isinstance(state, dict) else state.state_dict()
    return float(state["counts"][-1] + state["evidence"][-1])


def snapshot(criterion):
    return {name: value.clone() for name, value in criterion.state_dict().items()}


def assert_learned_the_same(actual, expected, rtol=1e-5):
    torch.testing.assert_close(learned(actual), learned(expected), rtol=rtol, atol=1e-7)


def distance(a, b):
    """Total variation, as a mean over rows."""
    return float((a - b).abs().sum(1).mean() / 2)
