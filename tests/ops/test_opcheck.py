"""Every operator that torch.compile sees keeps the promises of its schema."""

import pytest
import torch
from torch.library import opcheck

import masking_fast as mf
from masking_fast.backends.jobs import (
    MEAN,
    NAMES,
    NONE,
    Elbo,
    LossOptions,
    Product,
    Sigmoid,
    Structure,
    inputs_of,
)
from masking_fast.ops.fusion import head_job
from masking_fast.ops.traced import flatten

MASK, SUPPORT = mf.Mask.tridiagonal(6), mf.Mask.full(6)
OPS, CPU = torch.ops.masking_fast, torch.device("cpu")


def leaf(*shape, dtype=torch.float32):
    return torch.rand(shape, dtype=dtype, requires_grad=True)


def elbo(**changes):
    options = LossOptions(MASK.layout(), None, 0.05, 0.005, 1e-3, -100, reduction=MEAN)
    options = options._replace(**{name: changes.pop(name) for name in options._fields if name in changes})
    return Elbo(leaf(5, 6), torch.tensor([0, 5, -100, 2, 2]), leaf(16), None, None, options)._replace(
        **changes
    )


JOBS = {
    "hard": elbo,
    "per-sample": lambda: elbo(logits=leaf(5, 6, dtype=torch.bfloat16), theta=leaf(5, 16), reduction=NONE),
    "soft": lambda: elbo(target=leaf(5, 6), leak=leaf(), weight=torch.rand(6), smoothing=0.1),
    "support": lambda: elbo(theta=leaf(36), layout=SUPPORT.layout(), allowed=MASK.to_dense().flatten()),
    "head": lambda: head_job((leaf(5, 3), leaf(6, 3), leaf(6)), elbo()),
    "head-none": lambda: head_job((leaf(5, 3), leaf(6, 3), None), elbo(reduction=NONE)),
    "product": lambda: Product(
        leaf(6, 5, dtype=torch.float16).T.detach().requires_grad_(), leaf(16), leaf(), MASK.layout()
    ),
    "structure": lambda: Structure(leaf(3, 16), MASK.layout(), 0.3, 0.1),
    "sigmoid": lambda: Sigmoid(leaf(2, 3, 4), 0.3, 0.1),
}


@pytest.mark.parametrize("case", JOBS)
def test_jobs(case):
    torch.manual_seed(0)
    job = JOBS[case]()
    name, arguments = NAMES[type(job)], (*flatten(job), "cpu", None)
    assert set(opcheck(getattr(OPS, name).default, arguments).values()) == {"SUCCESS"}

    wanted = " ".join(name for name, x in inputs_of(job).items() if x is not None and x.requires_grad)
    arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
    result, saved = getattr(OPS, name)(*arguments)
    backward = getattr(OPS, f"{name}_backward").default
    assert set(opcheck(backward, (saved, torch.rand_like(result), wanted, *arguments)).values()) == {
        "SUCCESS"
    }


def test_checks_and_snapshot():
    criterion = mf.MaskingLoss(MASK, support=MASK)
    for operator, arguments in (
        (OPS.check_labels, (torch.tensor([0, -100, 5]), 6, -100)),
        (OPS.check_leak, (torch.tensor(0.1),)),
        (OPS.allowed_cells, (MASK.layout().packed, SUPPORT.layout().packed, 6, MASK.nnz, SUPPORT.nnz, CPU)),
        (OPS.copy_on_device, (MASK.layout().packed, CPU)),
        (OPS.snapshot, (criterion._handle, torch.zeros(2, 6), MASK.nnz)),
    ):
        assert set(opcheck(operator.default, arguments).values()) == {"SUCCESS"}
