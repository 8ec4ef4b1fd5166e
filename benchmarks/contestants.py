"""One step, forward and backward, of each contestant; and the check that the peers do our maths."""

from functools import cache, partial

import torch
import torch.nn.functional as F

import masking_fast as mf
from benchmarks import cases, head, ours, peers
from benchmarks.inputs import SMOOTHING
from masking_fast.backends import GPU_NAMES, cpu

SAME_MATHS = (cases.OURS_COMPILED, cases.EAGER, cases.COMPILED, cases.DENSE, cases.UNFUSED, *GPU_NAMES)


def training_step(forward, *arguments):
    """A function that runs `forward` and its backward pass, and returns the value and the gradients."""
    leaves = [argument for argument in arguments if getattr(argument, "requires_grad", False)]
    grad_output = cache(torch.ones)

    def step():
        value = forward(*arguments)
        ones = grad_output(value.shape, dtype=value.dtype, device=value.device)
        return value, *torch.autograd.grad(value, leaves, ones, allow_unused=True)

    return step


def floor_step(logits):
    """Reads the logits twice and writes a fresh buffer once, from the allocator that our gradient uses."""
    flat = logits.detach().flatten()
    # As float32 words, whatever they hold: that is the fastest read that PyTorch has.
    words = flat[: len(flat) // 2 * 2].view(torch.float32)
    return lambda: (words.sum(), cpu.empty(flat.shape, flat.dtype).copy_(flat))


def build(name, case, inputs):
    logits, target = inputs.logits, inputs.target
    if case.width:
        forward, theta = head.forward_of(name, case, inputs)
        return training_step(forward, logits, target, theta, *inputs.head)
    if name == cases.FLOOR:
        return floor_step(logits)
    smoothing = SMOOTHING if case.op == "smoothing" else 0.0
    if name == cases.MODULE:
        return training_step(mf.MaskingLoss(inputs.mask, label_smoothing=smoothing), logits, target)
    if name == cases.CROSS_ENTROPY:
        return training_step(partial(F.cross_entropy, label_smoothing=smoothing), logits, target)
    if name in (cases.OURS, cases.OURS_COMPILED):
        forward, theta, cells = ours.FORWARDS[case.op], inputs.theta, inputs.mask
    else:
        forward = peers.dense_loss if name == cases.DENSE else peers.FORWARDS[case.op]
        cells = peers.Tables(inputs.mask, logits.device)
        theta = cells.pad(inputs.theta.detach()).requires_grad_()
    if name in (cases.COMPILED, cases.OURS_COMPILED):
        forward = torch.compile(forward, fullgraph=True, dynamic=False)
    return training_step(forward, logits, target, theta, cells)


def digest(results, inputs):
    """A step's results in our layout, cut down to what is cheap to compare."""
    value, logits_gradient, theta_gradient = results[:3]
    if theta_gradient is not None and theta_gradient.shape != inputs.theta.shape:
        tables = peers.Tables(inputs.mask, value.device)
        theta_gradient = tables.unpad(theta_gradient)
        value = tables.unpad(value) if value.ndim == 3 else value
    parts = {"value": value, "gradient of the logits": logits_gradient, "gradient of θ": theta_gradient}
    return {key: part.detach().flatten()[: 2**20].double() for key, part in parts.items() if part is not None}


def assert_same_maths(name, case, actual, expected):
    tolerance = 1e-3 if case.dtype == "float32" else 5e-2
    for key, truth in expected.items():
        error = float((actual[key] - truth).norm() / truth.norm())
        assert error < tolerance, f"{name} differs from ours in the {key}, by {error:.2g} of its size"


def checked_steps(case, inputs, names=None, build=build):
    """Each contestant's step, run once (so compiled) and, if it claims our maths, held to our results."""
    torch.compiler.reset()
    steps = {name: build(name, case, inputs) for name in names or case.contestants}
    expected = digest(steps[cases.OURS](), inputs)
    for name, step in steps.items():
        if name in SAME_MATHS:
            assert_same_maths(name, case, digest(step(), inputs), expected)
        else:
            step()
    return steps
