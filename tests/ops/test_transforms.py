"""`torch.func` and forward-mode differentiation, with no back end forced."""

import pytest
import torch
from kit import masks, oracle
from kit.problems import draw
from kit.training import step
from torch.autograd import forward_ad

import masking_fast as mf

MASK = masks.ladder(7)
PROBLEM = draw(MASK, 5)
LOGITS, TARGET, THETA = PROBLEM["logits"], PROBLEM["target"], PROBLEM["transition_logits"]


def per_sample_gradients(loss):
    gradient = torch.func.grad(lambda z, y, theta: loss(z[None], y[None], theta), argnums=(0, 2))
    return torch.func.vmap(gradient, in_dims=(0, 0, None))(LOGITS, TARGET, THETA)


def forward_mode(loss):
    with forward_ad.dual_level():
        value = loss(forward_ad.make_dual(LOGITS, LOGITS.cos()), TARGET, THETA)
        return forward_ad.unpack_dual(value).tangent


TRANSFORMS = {
    "grad": lambda loss: torch.func.grad(loss, argnums=(0, 2))(LOGITS, TARGET, THETA),
    "jacrev": lambda loss: torch.func.jacrev(loss)(LOGITS, TARGET, THETA),
    "jacfwd": lambda loss: torch.func.jacfwd(loss)(LOGITS, TARGET, THETA),
    "hessian": lambda loss: torch.func.hessian(loss)(LOGITS, TARGET, THETA),
    "ensemble": lambda loss: torch.func.vmap(lambda z: loss(z, TARGET, THETA))(
        torch.stack([LOGITS, -LOGITS])
    ),
    "forward-mode": forward_mode,
}


def bound(op):
    return lambda logits, target, theta: op(logits, target, theta, MASK, leak=0.1)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(name):
    transform = TRANSFORMS[name]
    torch.testing.assert_close(transform(bound(mf.masking_loss)), transform(bound(oracle.masking_loss)))


def test_per_sample_gradients():
    gradient = torch.func.grad(bound(oracle.masking_loss), argnums=(0, 2))
    rows = [gradient(z[None], y[None], THETA) for z, y in zip(LOGITS, TARGET, strict=True)]
    expected = torch.cat([row[0] for row in rows]), torch.stack([row[1] for row in rows])
    torch.testing.assert_close(per_sample_gradients(bound(mf.masking_loss)), expected)


def test_the_module_under_func_grad():
    expected = step(mf.MaskingLoss(MASK), LOGITS, TARGET)[1]
    torch.testing.assert_close(torch.func.grad(mf.MaskingLoss(MASK).eval())(LOGITS, TARGET), expected)
