"""Runs an op forward and backward, and holds the results to the float64 reference."""

import torch

import masking_fast as mf
from kit.problems import in_float64, leaves

# What float32 arithmetic may lose, relative to the terms that it adds up: about 40 roundings.
ARITHMETIC = 5e-6


def grad_output_like(value):
    """A gradient from above, of both signs, that every dtype holds exactly."""
    steps = torch.randint(-8, 8, value.shape, generator=torch.Generator().manual_seed(1))
    return ((steps + 0.5) / 8 if value.ndim else torch.tensor(0.75)).to(value)


def evaluate(op, problem, grad_output=grad_output_like):
    """The op's value, under "value", and its gradients, under the names of their arguments."""
    inputs = leaves(problem)
    value = op(**problem | inputs)
    gradients = torch.autograd.grad(value, list(inputs.values()), grad_output(value), materialize_grads=True)
    return {"value": value.detach(), **dict(zip(inputs, gradients, strict=True))}


def assert_within(actual, expected, allowed, name):
    """Within `allowed` plus one rounding to the result's dtype. Infinities and NaNs must match."""
    assert actual.shape == expected.shape, name
    limits = torch.finfo(actual.dtype)
    allowed = allowed + limits.eps / 2 * expected.abs() + limits.tiny * max(limits.eps, 1e-3) + 1e-35
    actual = actual.to(expected)
    close = expected.isfinite() & ((actual - expected).abs() <= allowed)
    wrong = ~(close | (actual == expected) | (actual.isnan() & expected.isnan()))
    if wrong.any():
        cell = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{name}: {int(wrong.sum())} of {wrong.numel()} cells are off; at {cell}, "
            f"{actual[cell]:.9g} is not within {allowed[cell]:.2g} of {expected[cell]:.9g}"
        )


def largest(tensor):
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def term_sizes(name, expected, problem):
    """How large the terms are that were summed into each cell of a result: its error grows with them."""
    if name == "value":
        return expected.abs() + 1
    if name == "leak":  # A term from each cell of the product at most, and they can cancel exactly.
        return largest(expected) + 1 + problem["logits"].numel() ** 0.5
    if name != "logits":
        return largest(expected) + 1
    # A gradient cell is posterior − softmax, so the many tiny cells of a long row are checked too.
    logits = problem["logits"]
    axis = min(1, logits.ndim - 1)
    row_size = expected.nan_to_num(0).abs().sum(axis, keepdim=True) + 1
    return expected.abs() + row_size * logits.softmax(axis).nan_to_num(0)


def check(op, problem, *, grad_output=grad_output_like, slack=1.0, negligible=0.0, truth=None):
    """Asserts that `op` gives what `truth` (itself, by default) gives in float64 on the reference.

    `slack` widens the tolerance where the problem itself is ill-conditioned, and errors under
    `negligible` pass in any cell. Returns the results.
    """
    actual = evaluate(op, problem, grad_output)
    exact = in_float64(problem)
    with mf.backend("reference"):
        expected = sizes = evaluate(truth or op, exact, grad_output)
        if (
            truth or op
        ) is mf.transition_product:  # Its gradients add up a term of either sign for each label.
            sizes = evaluate(mf.transition_product, exact, lambda value: grad_output(value).abs())
    for name, result in actual.items():
        assert name == "value" or result.dtype == problem[name].dtype, name
        allowed = (
            slack * ARITHMETIC * term_sizes(name, expected[name].abs().maximum(sizes[name].abs()), exact)
        )
        assert_within(result, expected[name], allowed + negligible, name)
    return actual


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_finite(results, *names):
    for name in names or results:
        assert results[name].isfinite().all(), name
