"""Bad input raises an error that names the argument and the value, and never reaches a kernel."""

import contextlib
import math

import pytest
import torch
from kit.backends import threads
from kit.errors import raises_naming
from kit.problems import for_product, map_tensors

import masking_fast as mf

MASK = mf.Mask.tridiagonal(10)

# For a batch of 6: the arguments to replace, and the words that the error must hold.
BAD_FOR_EVERY_OP = {
    "class-count": ({"logits": torch.zeros(6, 11)}, ["logits", "11", "10"]),
    "integer-logits": ({"logits": torch.zeros(6, 10, dtype=torch.int64)}, ["logits", "int64"]),
    "scalar-logits": ({"logits": torch.tensor(1.0)}, ["logits"]),
    "theta-length": ({"transition_logits": torch.zeros(27)}, ["transition_logits", "27", "28"]),
    "theta-batch": ({"transition_logits": torch.zeros(5, 28)}, ["transition_logits", "5", "6"]),
    "theta-rank": ({"transition_logits": torch.zeros(6, 1, 28)}, ["transition_logits", "6, 1, 28"]),
    "integer-theta": ({"transition_logits": torch.zeros(28).long()}, ["transition_logits", "int64"]),
    "dense-mask": ({"mask": torch.eye(10)}, ["mask", "Tensor"]),
    "negative-leak": ({"leak": -0.25}, ["leak", "-0.25"]),
    "large-leak": ({"leak": 1.5}, ["leak", "1.5"]),
    "nan-leak": ({"leak": math.nan}, ["leak", "nan"]),
    "leak-shape": ({"leak": torch.zeros(6)}, ["leak", "6"]),
}
BAD_FOR_THE_ELBO = BAD_FOR_EVERY_OP | {
    "target-length": ({"target": torch.zeros(7).long()}, ["target", "7", "6"]),
    "target-column": ({"target": torch.zeros(6, 1).long()}, ["target", "6, 1"]),
    "float-labels": ({"target": torch.zeros(6)}, ["target", "float32"]),
    "boolean-labels": ({"target": torch.zeros(6).bool()}, ["target", "bool"]),
    "support-class-count": ({"support": mf.Mask.identity(28)}, ["support", "28", "10"]),
    "support-lacks-the-mask": (
        {"support": mf.Mask.identity(10), "transition_logits": torch.zeros(10)},
        ["support", "mask"],
    ),
    "zero-beta": ({"beta": 0.0}, ["beta", "0.0"]),
    "nan-alpha": ({"alpha": math.nan}, ["alpha", "nan"]),
    "negative-structure-weight": ({"structure_weight": -2.0}, ["structure_weight", "-2.0"]),
}
BAD_FOR_THE_LOSS = BAD_FOR_THE_ELBO | {
    "soft-target-shape": ({"target": torch.zeros(6, 9)}, ["target", "6, 9"]),
    "weight-length": ({"weight": torch.ones(9)}, ["weight", "9", "10"]),
    "weight-rank": ({"weight": torch.ones(2, 5)}, ["weight", "2, 5"]),
    "reduction": ({"reduction": "average"}, ["reduction", "average"]),
    "large-smoothing": ({"label_smoothing": 1.5}, ["label_smoothing", "1.5"]),
    "negative-smoothing": ({"label_smoothing": -0.5}, ["label_smoothing", "-0.5"]),
}


@pytest.fixture
def host_checks(backend):
    if backend.device != "cpu":
        pytest.skip("a GPU reports bad values by a device-side assert")


@pytest.mark.parametrize("fault", BAD_FOR_THE_LOSS)
def test_bad_arguments(backend, draw, fault):
    replaced, words = BAD_FOR_THE_LOSS[fault]
    problem = draw(MASK, 6) | map_tensors(lambda tensor: tensor.to(backend.device), replaced)
    with raises_naming(ValueError, *words):
        mf.masking_loss(**problem)
    if fault in BAD_FOR_THE_ELBO:
        with raises_naming(ValueError, *words):
            mf.masked_elbo(**problem)
    if fault in BAD_FOR_EVERY_OP:
        with raises_naming(ValueError, *words):
            mf.transition_product(**for_product(problem))


@pytest.mark.parametrize("name", ["target", "transition_logits", "weight"])
def test_a_tensor_on_another_device(draw, name):
    problem = draw(MASK, 6, weighted=True)
    with raises_naming(ValueError, name, "meta"):
        mf.masking_loss(**problem | {name: problem[name].to("meta")})


@pytest.mark.usefixtures("host_checks")
@pytest.mark.parametrize("label", [10, -1, 2**32 + 3, -(2**63)])
@pytest.mark.parametrize(
    "options", [{}, {"weighted": True}, {"label_smoothing": 0.1}, {"per_sample": True}], ids=str
)
def test_a_target_out_of_range(draw, options, label):
    problem = draw(MASK, 21, **options)
    problem["target"][17] = label
    with raises_naming(IndexError, "target", str(label)):
        mf.masking_loss(**problem)


@pytest.mark.usefixtures("host_checks")
def test_a_target_out_of_range_in_another_thread_s_share(draw):
    problem = draw(MASK, 20_000)
    problem["target"][-1] = 12345
    with threads(2), raises_naming(IndexError, "target", "12345"):
        mf.masking_loss(**problem)


@pytest.mark.usefixtures("host_checks")
def test_a_target_overwritten_behind_autograd_s_back_is_never_a_stray_index(draw):
    problem = draw(MASK, 21)
    problem["logits"].requires_grad_()
    loss = mf.masking_loss(**problem)
    problem["target"].numpy()[:] = 10**9
    with contextlib.suppress(IndexError):
        loss.backward()
        assert problem["logits"].grad.isfinite().all()


@pytest.mark.usefixtures("host_checks")
def test_the_elbo_ignores_no_target(draw):
    with raises_naming(IndexError, "target", "-100"):
        mf.masked_elbo(**draw(MASK, 6, ignored=1.0))


@pytest.mark.usefixtures("host_checks")
@pytest.mark.parametrize("leak", [-0.25, 1.5])
def test_a_tensor_leak_out_of_range(draw, soft, leak):
    with raises_naming(ValueError, "leak", str(leak)):
        mf.masking_loss(**draw(MASK, 6, soft=soft, leak=leak, tensor_leak=True))


def test_bad_arguments_of_the_structure_ops(backend):
    theta = torch.zeros(28, device=backend.device)
    with raises_naming(ValueError, "transition_logits", "27", "28"):
        mf.transition_structure(theta[1:], MASK)
    with raises_naming(ValueError, "beta", "-1.0"):
        mf.transition_structure(theta, MASK, beta=-1.0)
    with raises_naming(ValueError, "beta", "0.0"):
        mf.tempered_sigmoid(theta, beta=0.0)
    with raises_naming(ValueError, "int64"):
        mf.tempered_sigmoid(theta.long())
