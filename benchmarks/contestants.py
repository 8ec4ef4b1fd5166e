"""One step, forward and backward, of each contestant; and the check that the peers do our maths."""

from functools import cache, partial

import torch
import torch.nn.functional as F

import masking_fast as mf
from benchmarks import cases, head, ours, peers
from benchmarks.inputs import SMOOTHING
from masking_fast.backends import GPU_NAMES, KERNELS

SAME_MATHS = (cases.EAGER, cases.COMPILED, cases.DENSE, cases.UNFUSED, *GPU_NAMES)


def training_step(forward, *arguments):
    """A function that runs `forward` and `backward()`, and returns the value and the gradients."""
    leaves = [argument for argument in arguments if getattr(argument, "requires_grad", False)]
    grad_output = cache(torch.ones)

    def step():
        value = forward(*arguments)
        value.backward(
            grad_output(value.shape, dtype=value.dtype, device=value.device) if value.ndim else None
        )
        gradients = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return value.detach(), *gradients

    return step


def copy_step(logits):
    """Into a fresh buffer. On the CPU that comes as our gradient's does, on huge pages."""
    empty_like = KERNELS["cpu"].empty_like if logits.is_cpu and "cpu" in KERNELS else torch.empty_like
    source = logits.detach()
    return lambda: empty_like(source).copy_(source)


def compiled(forward):
    return torch.compile(forward, fullgraph=True, dynamic=False)


def build(name, case, inputs):
    logits, target = inputs.logits, inputs.target
    if case.width:
        forward, theta = head.forward_of(name, case, inputs)
        forward = compiled(forward) if name == cases.COMPILED_CROSS_ENTROPY else forward
        return training_step(forward, logits, target, theta, *inputs.head)
    if name == cases.COPY:
        return copy_step(logits)
    if name == cases.OURS:
        return training_step(ours.FORWARDS[case.op], logits, target, inputs.theta, inputs.mask)

    smoothing = SMOOTHING if case.op == "smoothing" else 0.0
    if name in (cases.MODULE, cases.MODULE_COMPILED):
        criterion = ours.aged(mf.MaskingLoss(inputs.mask, label_smoothing=smoothing), logits.device)
        return training_step(criterion if name == cases.MODULE else compiled(criterion), logits, target)
    if name in cases.CROSS_ENTROPIES:
        loss = partial(F.cross_entropy, label_smoothing=smoothing) if smoothing else F.cross_entropy
        return training_step(
            loss if name == cases.CROSS_ENTROPY else compiled(lambda *pair: loss(*pair)), logits, target
        )

    tables = peers.Tables(inputs.mask, logits.device)
    forward, theta = peers.FORWARDS[case.op], tables.pad(inputs.theta.detach())
    if name == cases.DENSE:
        forward, theta = peers.dense_loss, peers.Fixed.dense(theta.softmax(-2), tables)
    else:
        theta = (
            peers.Fixed.of(theta.softmax(-2), tables) if case.op in cases.LOSSES else theta.requires_grad_()
        )
    return training_step(
        compiled(forward) if name == cases.COMPILED else forward, logits, target, theta, tables
    )


def digest(results, inputs):
    """A step's results in our layout, cut down to what is cheap to compare."""
    value, logits_gradient, *others = results
    theta_gradient = next(iter(others), None)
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
