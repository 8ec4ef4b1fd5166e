"""`torch.compile(fullgraph=True)`: eager's results, from graphs that serve every batch size."""

import pytest
import torch
from kit.compare import check
from kit.errors import raises_naming
from kit.problems import LOSS_FEATURES, draw, for_product
from kit.training import assert_learned_the_same, noisy_batch, step, true_transition

import masking_fast as mf
from masking_fast.ops import checks

MASK = mf.Mask.tridiagonal(10)
TRUTH = true_transition(MASK)
BATCH_SIZES = [6, 9, 33, 17]
# One graph for the first batch size, and one for all others.
GRAPHS = 2


@pytest.fixture(autouse=True)
def fresh_compiler():
    from torch._inductor import config

    torch.compiler.reset()
    # A graph cached on disk could hide a change to our operators. The rest skips a slow first set-up.
    settings = {"fx_graph_cache": False, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    with config.patch(settings | {"compile_threads": 1}):
        yield


def compiled(function, compiler="aot_eager", **options):
    from torch._dynamo.testing import CompileCounterWithBackend  # Slow, so not while tests are collected.

    counter = CompileCounterWithBackend(compiler)
    return torch.compile(function, fullgraph=True, backend=counter, **options), counter


def check_every_batch_size(op, problem_of, compiler="aot_eager"):
    function, counter = compiled(op, compiler)
    for batch in BATCH_SIZES:
        check(function, problem_of(batch), truth=op, slack=4)
    assert counter.frame_count <= GRAPHS


@pytest.mark.parametrize("feature", ["leak", "per-sample-structure", "weighted", "smoothed-with-all", "soft"])
def test_masking_loss(feature):
    features = LOSS_FEATURES[feature] | {"wider": False, "support": MASK | mf.Mask.column(10, [0])}
    check_every_batch_size(mf.masking_loss, lambda batch: draw(MASK, batch, **features))


def test_masked_elbo():
    features = {"dtype": torch.bfloat16, **LOSS_FEATURES["tensor-leak"]}
    check_every_batch_size(mf.masked_elbo, lambda batch: draw(MASK, batch, **features))


def test_transition_product():
    check_every_batch_size(mf.transition_product, lambda batch: for_product(draw(MASK, batch, leak=0.1)))


def test_the_structure_ops():
    def theta(batch):
        return draw(MASK, batch, per_sample=True)["transition_logits"]

    check_every_batch_size(
        mf.transition_structure, lambda b: {"transition_logits": theta(b), "support": MASK}
    )
    check_every_batch_size(mf.tempered_sigmoid, lambda batch: {"s": theta(batch) / 10})


def test_inductor():
    check_every_batch_size(mf.masking_loss, lambda batch: draw(MASK, batch, leak=0.1), "inductor")


def test_a_forced_reference():
    function, _ = compiled(mf.masking_loss)
    with mf.backend("reference"):
        check(function, draw(MASK, 6, leak=0.1), truth=mf.masking_loss)


def test_python_floats_may_change_and_bring_in_no_float64():
    function, counter = compiled(mf.masking_loss)
    for value in (0.1, 0.2, 0.3):
        problem = draw(MASK, 6, leak=value, alpha=value, beta=value / 2, structure_weight=value)
        assert check(function, problem, truth=mf.masking_loss)["value"].dtype == torch.float32
    values = [node.meta.get("example_value") for node in counter.graphs[0].graph.nodes]
    assert not any(torch.is_tensor(value) and value.dtype == torch.float64 for value in values)


def test_a_graph_never_serves_another_mask_with_the_first_one_s_cells():
    function, _ = compiled(mf.masking_loss)
    for column in (3, 4, 5):
        check(function, draw(mf.Mask.column(10, [column]), 20), truth=mf.masking_loss)


def test_dynamic_shapes_from_the_start():
    function, counter = compiled(mf.masking_loss, dynamic=True)
    compilations = set()
    for batch in BATCH_SIZES:
        check(function, draw(MASK, batch), truth=mf.masking_loss)
        compilations.add(counter.frame_count)
    assert len(compilations) == 1


def test_a_target_out_of_range_is_still_an_error():
    function, _ = compiled(mf.masking_loss)
    problem = draw(MASK, 6)
    problem["target"][2] = 17
    with raises_naming(IndexError, "target", "17"):
        function(**problem)


@pytest.mark.parametrize(
    ("compiler", "label_smoothing"), [("aot_eager", 0.0), ("aot_eager", 0.1), ("inductor", 0.0)]
)
def test_the_module_learns_as_in_eager_with_no_recompile(compiler, label_smoothing):
    actual, expected = (mf.MaskingLoss(MASK, label_smoothing=label_smoothing) for _ in range(2))
    function, counter = compiled(actual, compiler)
    for seed, size in enumerate(2 * BATCH_SIZES):
        batch = noisy_batch(TRUTH, size, seed=seed)
        function(batch[0].clone().requires_grad_(), batch[1])  # Never backpropagated, so it teaches nothing.
        torch.testing.assert_close(step(function, *batch), step(expected, *batch))
    assert_learned_the_same(actual, expected)
    assert counter.frame_count <= GRAPHS


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_two_calls_of_the_module_in_one_graph(compiler):
    def twice(criterion):
        return lambda logits, target: criterion(logits, target) + criterion(2 * logits, target)

    actual, expected = mf.MaskingLoss(MASK), mf.MaskingLoss(MASK)
    function, _ = compiled(twice(actual), compiler)
    for seed in range(2):
        batch = noisy_batch(TRUTH, seed=seed)
        torch.testing.assert_close(step(function, *batch), step(twice(expected), *batch))
    assert_learned_the_same(actual, expected)


def test_the_compiled_module_follows_eval_mode():
    actual, expected = mf.MaskingLoss(MASK), mf.MaskingLoss(MASK)
    function, _ = compiled(actual)
    for training in (True, False, True):
        batch = noisy_batch(TRUTH)
        torch.testing.assert_close(
            step(function.train(training), *batch), step(expected.train(training), *batch)
        )
    assert_learned_the_same(actual, expected)


def test_the_index_goes_to_another_device_once():
    mask, support = mf.Mask.tridiagonal(10), mf.Mask.full(10)
    function, _ = compiled(lambda like: checks.support_of(mask, support, like.device))
    function(like := torch.zeros(1, device="meta"))
    with torch.profiler.profile() as seen:
        layout, allowed = function(like)
    assert layout.packed.is_meta
    assert allowed.is_meta
    assert not {"aten::_to_copy", "aten::searchsorted"} & {event.name for event in seen.events()}
