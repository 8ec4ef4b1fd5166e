"""The fused head gives what `F.linear` and then the loss give in float64."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from kit import heads, masks
from kit.backends import threads
from kit.compare import evaluate, grad_output_like
from kit.problems import LOSS_FEATURES, in_float64
from kit.training import assert_learned_the_same

import masking_fast as mf
from masking_fast.backends import linear_loss
from masking_fast.backends.jobs import LossOptions

MASK = mf.Mask.tridiagonal(13)


@pytest.fixture
def draw(backend, monkeypatch):
    heads.shrink_chunks(monkeypatch)
    return partial(heads.draw, device=backend.device)


def check(problem, grad_output=grad_output_like):
    """A 16-bit gradient is rounded in the logits, in each chunk's product, and at the end."""
    actual = evaluate(mf.linear_masking_loss, problem, grad_output)
    with mf.backend("reference"):
        expected = evaluate(heads.unfused, in_float64(problem), grad_output)
    for name, truth in expected.items():
        assert name == "value" or actual[name].dtype == problem[name].dtype
        allowed = max(2 * torch.finfo(actual[name].dtype).eps, 2e-5) * float(truth.abs().max()) + 1e-6
        torch.testing.assert_close(
            actual[name].to(truth), truth, rtol=0, atol=allowed, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize(
    "feature", ["plain", "weighted", "per-sample-structure", "smoothed-with-all", "soft-with-all"]
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_features(draw, feature, reduction):
    check(draw(MASK, 7, reduction=reduction, **LOSS_FEATURES[feature]))


@pytest.mark.parametrize("bias", [True, False])
def test_dtypes(draw, dtype, bias):
    check(draw(MASK, 7, dtype=dtype, bias=bias, reduction="sum", **LOSS_FEATURES["tensor-leak"]))


@pytest.mark.parametrize(
    ("batch", "classes", "width"),
    [(5, 1, 1), (11, 63, 15), (13, 65, 17), (14, 97, 48), (195, 200, 65), (205, 1031, 131), (9, 33, 512)],
)
@pytest.mark.large
def test_shapes_around_the_tiles_of_the_products(draw, monkeypatch, batch, classes, width):
    heads.shrink_chunks(monkeypatch, batch - 1)
    problem = draw(mf.Mask.tridiagonal(classes), batch, width, leak=0.1, structure_weight=0.0)
    problem["head_weight"] /= 8
    with threads(3):
        check(problem)


@pytest.mark.parametrize("frozen", heads.OPERANDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_frozen_operand(draw, frozen, dtype):
    problem = draw(MASK, 7, dtype=dtype)
    everything = evaluate(mf.linear_masking_loss, problem)
    found = evaluate(partial(mf.linear_masking_loss, **{frozen: problem.pop(frozen)}), problem)
    torch.testing.assert_close(found, {name: x for name, x in everything.items() if name != frozen})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_so_do_those_of_rows_whose_sources_share_the_probability(draw, dtype):
    problem = draw(mf.Mask.block(8, 4), 8, 8, dtype=dtype, reduction="none", structure_weight=0.0)
    family = torch.arange(8, device=problem["target"].device) // 4
    features = (7 * (family[:, None] == family)).to(dtype) + problem["features"]
    changes = {"features": features, "head_weight": torch.eye(8).to(features), "target": 4 * family}
    check(problem | changes | {"transition_logits": torch.zeros_like(problem["transition_logits"])})


@pytest.mark.parametrize(
    ("mask", "width", "tiled"),
    [
        (mf.Mask.block(2000, 5), 128, True),
        (mf.Mask.block(1000, 5), 128, False),
        (mf.Mask.block(9000, 50), 16, False),
        (mf.Mask.block(9000, 5), 272, False),
    ],
)
def test_a_head_is_tiled_only_where_that_keeps_little_for_each_row(monkeypatch, mask, width, tiled):
    monkeypatch.setattr(linear_loss, "obstacle", lambda *_: None)
    features, options = torch.empty(1, width).half(), LossOptions(mask.layout())
    job = SimpleNamespace(features=features, target=torch.tensor([0]), options=options)
    assert linear_loss.is_tiled(job) == tiled


def test_a_sixteen_bit_head_compiles(draw):
    torch.compiler.reset()
    compiled = torch.compile(mf.linear_masking_loss, fullgraph=True, backend="aot_eager", dynamic=True)
    problem = draw(MASK, 7, dtype=torch.bfloat16, leak=0.1)
    torch.testing.assert_close(evaluate(compiled, problem), evaluate(mf.linear_masking_loss, problem))


def test_a_sixteen_bit_head_learns_as_its_logits_would(backend, draw):
    actual, expected = mf.MaskingLoss(MASK), mf.MaskingLoss(MASK)
    problem = draw(MASK, 7, dtype=torch.bfloat16, ignored=0.2)
    operands = [problem[name].requires_grad_() for name in heads.OPERANDS]
    actual.fused(*operands, problem["target"]).backward()
    with mf.backend("reference"):
        expected(torch.nn.functional.linear(*operands).float().cpu(), problem["target"].cpu()).backward()
    assert_learned_the_same(actual, expected, rtol=1e-4)


def test_a_module_learns_once_from_all_its_chunks(backend, draw):
    fused, linear, criterion = heads.twins(MASK)
    problem = draw(MASK, 7, ignored=0.2)
    fused.to(backend.device)(problem["features"], problem["target"]).backward()
    with mf.backend("reference"):
        criterion(linear(problem["features"].cpu()), problem["target"].cpu()).backward()
    assert_learned_the_same(fused, criterion, rtol=1e-4)
    torch.testing.assert_close(fused.linear.weight.grad.cpu(), linear.weight.grad)


@pytest.fixture
def small_tiles(backend, monkeypatch):
    """Both axes take several blocks, of several steps."""
    if backend.name != "triton":
        pytest.skip("only Triton tiles a head")
    from masking_fast.backends.triton import tiled

    monkeypatch.setattr(tiled, "LEAST_STEPS", 2)
    monkeypatch.setattr(tiled, "_tilings", lambda call: [tiled.Tiling(16, 16, 4, 2)] * 2)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("dtype", "width", "feature", "reduction"),
    [(torch.bfloat16, 20, "per-sample-structure", "none"), (torch.float16, 7, "weighted", "mean")],
    ids=str,
)
def test_a_tiled_head_of_several_blocks(draw, dtype, width, feature, reduction):
    options = LOSS_FEATURES[feature] | {"ignored": 0.2, "reduction": reduction}
    check(draw(masks.scattered_groups(43, 11), 35, width, dtype=dtype, **options))


@pytest.mark.usefixtures("small_tiles")
def test_an_ignored_row_of_a_tiled_head_may_hold_anything(draw):
    problem = draw(MASK, 7, dtype=torch.bfloat16, leak=0.1)
    problem["target"][2:4] = -100
    expected = evaluate(mf.linear_masking_loss, problem)
    problem["features"][2], problem["features"][3] = torch.nan, torch.inf
    torch.testing.assert_close(evaluate(mf.linear_masking_loss, problem), expected)


@pytest.mark.large
@pytest.mark.parametrize("width", [48, 100, 256])
def test_sixteen_bit_heads_of_each_width(draw, width):
    problem = draw(mf.Mask.block(1500, 5), 700, width, dtype=torch.bfloat16, leak=0.1, ignored=0.1)
    problem["head_weight"] = problem["head_weight"].sign() * (problem["head_weight"].abs() == 1) / 4
    check(problem | {"features": problem["features"].round()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_small_gradients_of_well_fitted_rows_survive_sixteen_bits(draw, dtype):
    problem = draw(mf.Mask.identity(8), 8, 8, dtype=dtype, reduction="none", structure_weight=0.0)
    eye = torch.eye(8).to(problem["features"])
    check(problem | {"features": 7 * eye, "head_weight": eye, "target": eye.argmax(1)})
