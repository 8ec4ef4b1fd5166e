"""The fused head: its costs, its place under autograd and the compiler, its module, and bad input."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from kit import heads, masks
from kit.backends import cpu
from kit.compare import assert_same_bits, evaluate
from kit.errors import raises_naming
from kit.problems import LOSS_FEATURES, as_function, in_float64
from kit.training import assert_learned_the_same, samples_seen, snapshot
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import masking_fast as mf
from masking_fast._base import chunks

MASK = mf.Mask.tridiagonal(13)
PROBLEM = heads.draw(MASK, 11, leak=0.1)
X, Y = PROBLEM["features"], PROBLEM["target"]


@pytest.fixture
def small_chunks(monkeypatch):
    heads.shrink_chunks(monkeypatch)


def assert_as_unfused(problem, op=mf.linear_masking_loss, **tolerance):
    torch.testing.assert_close(
        evaluate(op, problem), evaluate(heads.unfused, problem), equal_nan=True, **tolerance
    )


@given(
    mask=st.builds(masks.random, st.integers(1, 40), st.sampled_from([0, 0.2, 1]), st.integers(0, 9)),
    batch=st.integers(0, 20),
    width=st.integers(1, 9),
    feature=st.sampled_from(list(LOSS_FEATURES)),
    reduction=st.sampled_from(["none", "sum", "mean"]),
)
@pytest.mark.usefixtures("small_chunks")
def test_any_problem_in_float64(mask, batch, width, feature, reduction):
    assert_as_unfused(
        in_float64(heads.draw(mask, batch, width, reduction=reduction, **LOSS_FEATURES[feature]))
    )


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_every_row_ignored(reduction):
    assert_as_unfused(heads.draw(MASK, 11, ignored=1.0, reduction=reduction))


@pytest.mark.parametrize(
    ("reduction", "frozen", "products"),
    [
        ("mean", "", 3),
        ("sum", "", 3),
        ("none", "", 4),
        ("mean", "features", 2),
        ("mean", "head", 2),
        ("none", "head", 3),
        ("mean", "features head", 1),
    ],
)
def test_the_count_of_products_and_no_tensor_of_all_the_logits(monkeypatch, reduction, frozen, products):
    if cpu is not None:  # Torch must make the products, where the profiler sees it.
        monkeypatch.setattr(cpu, "WIDEST_HEAD", {})
    rows, classes, width = 400, 25_000, 8
    module = mf.LinearMaskingLoss(width, mf.Mask.tridiagonal(classes), bias=False, reduction=reduction)
    module.requires_grad_("head" not in frozen)
    features = torch.randn(rows, width, requires_grad="features" not in frozen)
    with profile(record_shapes=True, profile_memory=True) as seen:
        loss = module(features, torch.arange(rows)).sum()
        if loss.requires_grad:
            loss.backward()
    factors = [
        e.input_shapes[e.name != "aten::mm" :]
        for e in seen.events()
        if e.name in ("aten::mm", "aten::addmm_")
    ]
    assert sum(math.prod(left) * right[1] for left, right, *_ in factors) == products * rows * classes * width
    assert max(event.self_cpu_memory_usage for event in seen.events()) <= 4 * rows * classes / 4
    assert samples_seen(module) == (rows if products > 1 else 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_a_loss_scale_loses_no_more_than_unfused(dtype):
    torch.manual_seed(0)
    problem = heads.draw(mf.Mask.tridiagonal(30_000), 500, 8, leak=0.02)

    def errors(op):
        scaled = torch.autocast("cpu", dtype)(lambda **problem: 2**14 * op(**problem))
        found = evaluate(scaled, problem)
        return [(found[name] / 2**14 - exact[name]).abs().median() for name in heads.OPERANDS]

    exact = evaluate(heads.unfused, problem)
    for fused, unfused in zip(errors(mf.linear_masking_loss), errors(heads.unfused), strict=True):
        assert fused <= 2 * unfused


@pytest.mark.usefixtures("small_chunks")
def test_float16_overflows_only_where_the_scaled_gradient_does():
    problem = heads.draw(MASK, 11, dtype=torch.float16, weight=torch.full((13,), 50.0))
    problem["features"] *= 2**13
    problem["head_weight"] /= 2**13
    assert_as_unfused(problem, rtol=0.01, atol=4.0)


@pytest.mark.usefixtures("small_chunks")
def test_sums_over_many_chunks_are_float32():
    problem = heads.draw(MASK, 4, dtype=torch.bfloat16, reduction="sum")
    many = problem | {
        "features": problem["features"].repeat(1024, 1),
        "target": problem["target"].repeat(1024),
    }
    one, all_ = (evaluate(mf.linear_masking_loss, p, torch.ones_like) for p in (problem, many))
    for name in ("head_weight", "head_bias"):
        torch.testing.assert_close(all_[name], 1024 * one[name])


@pytest.mark.usefixtures("small_chunks")
def test_second_derivatives_torch_func_and_a_gradient_in_the_class_weights():
    assert torch.autograd.gradgradcheck(
        *as_function(mf.linear_masking_loss, in_float64(PROBLEM)), fast_mode=True
    )
    gradient = torch.func.grad(lambda x: mf.linear_masking_loss(**PROBLEM | {"features": x}))(X)
    torch.testing.assert_close(gradient, evaluate(heads.unfused, PROBLEM, torch.ones_like)["features"])
    weight = torch.ones(13, requires_grad=True)
    found = [
        torch.autograd.grad(op(**PROBLEM, weight=weight), weight)
        for op in (mf.linear_masking_loss, heads.unfused)
    ]
    torch.testing.assert_close(*found)


@pytest.mark.usefixtures("small_chunks")
def test_leading_axes_and_strided_operands():
    problem = heads.draw(MASK, 12, reduction="none")
    shaped = {"features": problem["features"].view(3, 4, 5), "target": problem["target"].view(3, 4).int()}
    shaped["head_weight"] = problem["head_weight"].T.contiguous().T
    torch.testing.assert_close(
        mf.linear_masking_loss(**problem | shaped), heads.unfused(**problem).view(3, 4)
    )
    one = {"features": problem["features"][0], "target": problem["target"][0]}
    torch.testing.assert_close(mf.linear_masking_loss(**problem | one), heads.unfused(**problem)[0])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_with_a_changing_batch(reduction):
    torch.compiler.reset()
    op = torch.compile(mf.linear_masking_loss, fullgraph=True, backend="aot_eager")
    for batch in (9, 14, 17, 3):
        assert_as_unfused(heads.draw(MASK, batch, reduction=reduction, **LOSS_FEATURES["weighted"]), op)


def twice(module, *batch):
    loss = module(*batch).sum()
    loss.backward(retain_graph=True)
    loss.backward()


WAYS = {
    "eager": lambda module, *batch: (2 * module(*batch).sum()).backward(),
    "retained": twice,
    "checkpointed": lambda module, *batch: (
        2 * checkpoint(module, *batch, use_reentrant=False).sum()
    ).backward(),
    "compiled": lambda module, *batch: (
        2 * torch.compile(module, fullgraph=True, backend="aot_eager")(*batch).sum()
    ).backward(),
}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"label_smoothing": 0.1}], ids=str)
def test_the_module_trains_and_learns_as_a_head_and_a_loss_do(way, options):
    torch.compiler.reset()
    fused, linear, criterion = heads.twins(MASK, **options)
    for batch in (11, 11, 3):
        WAYS[way](fused, X[:batch], Y[:batch])
        (2 * criterion(linear(X[:batch]), Y[:batch]).sum()).backward()
    assert_learned_the_same(fused, criterion, rtol=1e-4)
    torch.testing.assert_close([p.grad for p in fused.parameters()], [p.grad for p in linear.parameters()])


def test_a_cast_reaches_the_head_and_spares_the_transition_and_a_state_dict_holds_both():
    fused = heads.twins(MASK)[0]
    fused(X, Y).backward()
    other = mf.LinearMaskingLoss(5, MASK)
    other.load_state_dict(fused.state_dict())
    assert_same_bits(snapshot(other), snapshot(fused))
    half = copy.deepcopy(fused).bfloat16()
    assert (half.linear.weight.dtype, half.columns.dtype) == (torch.bfloat16, torch.float32)
    assert half(X.bfloat16(), Y).isfinite()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("classes", "k"), [(13, 13), (9000, 3)])
def test_top_k_predictions_and_posteriors(classes, k):
    fused, linear, criterion = heads.twins(mf.Mask.tridiagonal(classes))
    features, target = torch.randn(2, 5, 5), torch.tensor([[0, 3, -100, 12, 5]] * 2)
    logits = linear(features).detach()
    posterior = criterion.posterior(logits.flatten(0, 1), target.flatten()).view_as(logits)
    torch.testing.assert_close(tuple(fused.topk(features, k)), tuple(logits.softmax(2).topk(k)))
    torch.testing.assert_close(tuple(fused.posterior(features, target, k)), tuple(posterior.topk(k)))
    assert fused.topk(features[:0], k).classes.shape == (0, 5, k)
    assert type(linear) is torch.nn.Linear
    assert linear.weight.data_ptr() != fused.linear.weight.data_ptr()


@given(
    classes=st.integers(chunks.LEAST_FOLDED - 100, 10_000),
    k=st.integers(1, 5),
    levels=st.sampled_from([3, 10**6]),
)
def test_top_k_by_runs_is_exact_even_with_ties(classes, k, levels):
    scores = torch.randint(levels, (3, classes), generator=torch.Generator().manual_seed(classes)).float()
    values, places = chunks.top_k(scores, k := min(k, classes))
    assert_same_bits(values, scores.topk(k).values)
    assert_same_bits(values, scores.gather(1, places))
    assert all(len(set(row)) == k for row in places.tolist())


BAD = [
    ({"features": X[:, :4]}, ["features", "5", "11, 4"]),
    ({"features": X.long()}, ["features", "int64"]),
    ({"features": X.double()}, ["head_weight", "float32", "float64"]),
    ({"head_weight": PROBLEM["head_weight"].T}, ["head_weight", "13", "5, 13"]),
    ({"head_bias": torch.zeros(12)}, ["head_bias", "13", "12"]),
    ({"head_bias": torch.zeros(13, device="meta")}, ["head_bias", "meta"]),
    ({"target": Y[1:]}, ["target", "11", "10"]),
    ({"target": F.one_hot(Y, 13).T.float()}, ["target", "11, 13"]),
    ({"reduction": "average"}, ["reduction", "average"]),
]


@pytest.mark.parametrize(("changes", "words"), BAD, ids=[" ".join(words) for _, words in BAD])
def test_bad_arguments(changes, words):
    with raises_naming(ValueError, *words):
        mf.linear_masking_loss(**PROBLEM | changes)


@pytest.mark.usefixtures("small_chunks")
def test_a_stray_label_in_a_late_chunk_teaches_nothing():
    fused = heads.twins(MASK, weight=torch.ones(13))[0]
    before, stray = snapshot(fused), Y.index_fill(0, torch.tensor(10), 13)
    for call in (fused, fused.posterior):
        with raises_naming(IndexError, "target", "13"):
            call(X, stray)
    with raises_naming(ValueError, "k", "14"):
        fused.topk(X, 14)
    assert_same_bits(snapshot(fused), before)
