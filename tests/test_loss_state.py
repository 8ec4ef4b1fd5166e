"""The state of `MaskingLoss` in the hands of other tools: averaging, exporting, threads and stray writes."""

import contextlib
import copy
import io
import itertools
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kit.compare import assert_same_bits
from kit.training import (
    assert_learned_the_same,
    learned,
    noisy_batch,
    samples_seen,
    snapshot,
    step,
    true_transition,
)
from torch._subclasses import FakeTensorMode
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.flop_counter import FlopCounterMode

import masking_fast as mf
from masking_fast.backends import rule
from masking_fast.ops.state import _Schedule

MASK = mf.Mask.tridiagonal(10)
LOGITS, TARGET = noisy_batch(true_transition(MASK))
WEIGHT = torch.arange(1.0, 11)


def trained(mask=MASK):
    criterion = mf.MaskingLoss(mask)
    step(criterion, LOGITS, TARGET)
    return criterion


@pytest.mark.parametrize("name", ["mask", "support"])
def test_the_cells_cannot_be_replaced(name):
    with pytest.raises(AttributeError):
        setattr(mf.MaskingLoss(MASK), name, mf.Mask.full(10))


def test_a_buffer_of_another_size_never_reaches_a_kernel():
    criterion = trained()
    criterion.counts = torch.zeros(3)
    with pytest.raises(ValueError, match="counts"):
        step(criterion, LOGITS, TARGET)


@pytest.mark.parametrize("garbage", [0.0, 1.0, float("nan")])
def test_buffers_that_hold_no_transition_are_named(garbage):
    criterion = mf.MaskingLoss(MASK)
    for buffer in criterion.buffers():
        buffer.fill_(garbage)
    with pytest.raises(ValueError, match="reset_parameters"):
        criterion(LOGITS, TARGET)
    criterion.reset_parameters()
    assert criterion(LOGITS, TARGET) == mf.MaskingLoss(MASK)(LOGITS, TARGET)


def test_a_hook_that_does_not_restore_the_dtype_is_named():
    logits = LOGITS.clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.half() if x.is_floating_point() else x, lambda x: x
    ):
        loss = mf.masking_loss(logits, TARGET, torch.zeros(MASK.nnz), MASK)
    with pytest.raises(RuntimeError, match="hooks"):
        loss.backward()


def test_an_exported_graph_holds_its_own_transition():
    criterion, file = trained(), io.BytesIO()
    expected = criterion(LOGITS, TARGET)
    torch.export.save(torch.export.export(criterion, (LOGITS, TARGET)), file)
    criterion.reset_parameters()
    file.seek(0)
    torch.testing.assert_close(torch.export.load(file).module()(LOGITS, TARGET), expected)


def test_a_saved_loss_runs_on_fake_tensors():
    (criterion := trained()).state_dict()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert criterion(torch.zeros(4, 10), TARGET[:4]).shape == ()


def test_averaging_a_transition_with_empty_cells():
    criterion = mf.MaskingLoss(MASK, transition=torch.eye(10), learn=False)
    average = AveragedModel(criterion, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    for _ in range(2):
        average.update_parameters(criterion)
    torch.testing.assert_close(learned(average.module), torch.eye(10))


def test_a_start_value_keeps_its_leak_until_there_is_evidence():
    criterion = mf.MaskingLoss(
        MASK, transition=mf.Transition(mf.Mask.full(10), trained().transition().values, 0.2)
    )
    step(criterion, LOGITS, torch.full_like(TARGET, -100))
    assert criterion.transition().leak == pytest.approx(0.2)


def test_threads_lose_no_sample():
    criterion = mf.MaskingLoss(MASK)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: step(criterion, LOGITS, TARGET), range(300)))
    assert samples_seen(criterion) == 300 * len(TARGET)


def test_a_state_that_overflowed_is_refused():
    state = trained().state_dict()
    state["counts"][-1] = torch.inf
    with pytest.raises(ValueError, match="counts"):
        mf.MaskingLoss(MASK).load_state_dict(state)


def test_class_names_must_agree_where_both_have_them():
    names = list("abcdefghij")
    state = trained(mf.Mask.tridiagonal(names)).state_dict()
    unnamed = mf.MaskingLoss(MASK)
    unnamed.load_state_dict(state)
    assert_learned_the_same(unnamed, trained())
    with pytest.raises(ValueError, match="class names"):
        mf.MaskingLoss(mf.Mask.tridiagonal(names[::-1])).load_state_dict(state)


def test_to_empty_keeps_the_state_and_reset_parameters_forgets_it():
    criterion = trained().to_empty(device="cpu")
    assert_learned_the_same(criterion, trained())
    criterion.reset_parameters()
    step(criterion, LOGITS, TARGET)
    assert_learned_the_same(criterion, trained())


def test_a_second_backward_pass_through_the_operator_learns_nothing():
    class Subclass(torch.Tensor):
        pass

    criterion, logits = mf.MaskingLoss(MASK), LOGITS.clone().as_subclass(Subclass).requires_grad_()
    loss = criterion(logits, TARGET)
    torch.autograd.grad(loss, logits, create_graph=True)
    loss.backward()
    assert samples_seen(criterion) == len(TARGET)


def test_masks_first_used_under_a_transform_serve_later_calls():
    masks = []

    def loss(logits):
        masks[:] = masks or [mf.Mask.tridiagonal(10), mf.Mask.full(10)]
        return mf.masking_loss(logits, TARGET, torch.zeros(100), masks[0], support=masks[1])

    expected = torch.func.grad(loss)(LOGITS)
    torch.testing.assert_close(step(lambda logits, _: loss(logits), LOGITS, TARGET)[1], expected)


def test_an_impossible_label_leaves_the_posterior_at_the_softmax():
    criterion = mf.MaskingLoss(mf.Mask.identity(3), learn=False)
    posterior = criterion.posterior(torch.tensor([[0, 0, -torch.inf]]), torch.tensor([2]))
    assert posterior.tolist() == [[0.5, 0.5, 0]]


def test_settings_may_be_scalar_tensors():
    plain = mf.MaskingLoss(MASK, label_smoothing=0.25, ignore_index=3)
    wrapped = mf.MaskingLoss(MASK, label_smoothing=torch.tensor(0.25), ignore_index=torch.tensor(3))
    assert wrapped(LOGITS, TARGET) == plain(LOGITS, TARGET)


def test_a_restored_loss_keeps_to_the_same_schedule():
    unbroken, restored = mf.MaskingLoss(MASK), mf.MaskingLoss(MASK)
    for seed in range(40):
        if seed == 21:
            restored.load_state_dict(unbroken.state_dict())
        for criterion in (unbroken, restored):
            step(criterion, *noisy_batch(true_transition(MASK), seed=seed))
    torch.testing.assert_close(restored.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_fixed_loss_opens_a_learned_state():
    fixed = mf.MaskingLoss(MASK, learn=False)
    fixed.load_state_dict(trained().state_dict())
    assert_learned_the_same(fixed, trained())


@pytest.mark.parametrize("casts", [[torch.float16], [torch.bfloat16, torch.float32]], ids=str)
@pytest.mark.parametrize("first", [snapshot, learned, copy.deepcopy, torch.nn.Module.cpu, id])
def test_buffers_that_fsdp_casts_to_16_bits_lose_nothing(casts, first):
    plain, cast = trained(), mf.MaskingLoss(MASK)
    plain.counts[-1] = 70_000
    cast.load_state_dict(plain.state_dict())
    for _ in range(2):
        for buffer, dtype in itertools.product(cast.buffers(), casts):
            buffer.data = buffer.to(dtype)
        if first in (snapshot, learned):
            assert_same_bits(first(cast), first(plain))
        elif first is not id:
            cast = first(cast)
        assert_same_bits(step(cast, LOGITS, TARGET), step(plain, LOGITS, TARGET))
    assert_same_bits(snapshot(cast), snapshot(plain))


def test_buffers_are_made_on_the_device_that_is_asked_for():
    head = mf.LinearMaskingLoss(4, MASK, device="meta", weight=WEIGHT)
    with torch.device("meta"):
        criterion = mf.MaskingLoss(MASK, weight=WEIGHT)
    assert all(buffer.is_meta for buffer in [*head.buffers(), *criterion.buffers()])


@pytest.mark.parametrize("then", ["used", "filled", "loaded", "filled and loaded", "assigned"])
def test_a_start_value_and_class_weights_under_meta_init(then):
    start = true_transition(MASK)
    expected = mf.MaskingLoss(MASK, transition=start, weight=WEIGHT)
    with torch.device("meta"):
        carried = mf.Transition.from_dense(start).carried_to(mf.Mask.tridiagonal(10))
        criterion = mf.MaskingLoss(mf.Mask.tridiagonal(10), transition=carried, weight=WEIGHT)
    if "filled" in then:
        criterion.to_empty(device="cpu")
    if then not in ("used", "filled"):
        step(expected, LOGITS, TARGET)
        criterion.load_state_dict(expected.state_dict(), assign=then == "assigned")
    torch.testing.assert_close(step(criterion, LOGITS, TARGET), step(expected, LOGITS, TARGET))
    torch.testing.assert_close(snapshot(criterion), snapshot(expected))


@pytest.mark.parametrize(
    "read", [learned, mf.MaskingLoss.learned_mask, lambda x: x.posterior(LOGITS, TARGET)]
)
def test_reading_a_meta_module_starts_it(read):
    found, expected = read(mf.MaskingLoss(MASK).to("meta")), read(mf.MaskingLoss(MASK))
    assert torch.as_tensor(found == expected).all()


def test_class_weights_that_never_had_values_are_named():
    with torch.device("meta"):
        criterion = mf.MaskingLoss(MASK, weight=torch.ones(10))
    with pytest.raises(ValueError, match="weight was made on the meta device"):
        criterion.to_empty(device="cpu")(LOGITS, TARGET)
    criterion.weight.copy_(WEIGHT)
    assert criterion(LOGITS, TARGET) == mf.MaskingLoss(MASK, weight=WEIGHT)(LOGITS, TARGET)


def test_functional_call_on_a_meta_module_reads_the_state_that_it_is_given():
    buffers, expected = dict(trained().named_buffers()), trained()(LOGITS, TARGET)
    assert torch.func.functional_call(mf.MaskingLoss(MASK).to("meta"), buffers, (LOGITS, TARGET)) == expected


def test_a_replica_of_data_parallel_evaluates_but_refuses_to_learn():
    criterion = trained()
    replica = criterion._replicate_for_data_parallel()
    with pytest.raises(RuntimeError, match=r"nn\.DataParallel"):
        step(replica, LOGITS, TARGET)
    assert replica(LOGITS, TARGET) == criterion(LOGITS, TARGET)
    assert replica(LOGITS.to("meta"), TARGET.to("meta")).is_meta
    assert_same_bits(step(criterion, LOGITS, TARGET), step(trained(), LOGITS, TARGET))


@pytest.mark.parametrize("mask", [MASK, mf.Mask.column(10, [3])], ids=["own", "another"])
def test_a_state_that_is_loaded_in_place_and_never_handed_back_is_taken_if_it_fits(mask):
    criterion, other = trained(), trained(mask)
    step(other, LOGITS, TARGET.flip(0))
    criterion(LOGITS, TARGET)  # plans a step, which must not outlive the load
    for name, tensor in criterion.state_dict().items():
        tensor.copy_(other.state_dict()[name])
    assert criterion(LOGITS, TARGET) == (other if mask is MASK else trained())(LOGITS, TARGET)


def test_writing_into_a_state_dict_reaches_the_buffers_as_in_any_module():
    criterion, other = mf.MaskingLoss(MASK, weight=torch.ones(10)), mf.MaskingLoss(MASK, weight=WEIGHT)
    step(other, LOGITS, TARGET)
    logits, expected = LOGITS.clone().requires_grad_(), step(copy.deepcopy(criterion).eval(), LOGITS, TARGET)
    pending = criterion.eval()(logits, TARGET)
    criterion.state_dict()["columns"].copy_(other.columns)
    torch.testing.assert_close(torch.autograd.grad(pending, logits)[0], expected[1])
    for name, tensor in other.state_dict().items():
        criterion.state_dict()[name].data.copy_(tensor)
    assert_same_bits(snapshot(criterion), snapshot(other))


@pytest.mark.parametrize("share", [0.1, 0.3, 1 / 3, 0.7])
def test_an_average_of_states_is_a_state(share):
    fresh, other, loaded = mf.MaskingLoss(MASK), trained(), mf.MaskingLoss(MASK)
    expected = {
        name: (1 - share) * x + share * other.state_dict()[name] for name, x in snapshot(fresh).items()
    }
    loaded.load_state_dict({name: (x + x + x) / 3 for name, x in expected.items()})
    for name, tensor in fresh.state_dict().items():  # as timm's ModelEmaV2 does
        tensor.copy_(expected[name])
    for criterion in (loaded, fresh):
        torch.testing.assert_close(criterion.state_dict()["columns"], expected["columns"])


@pytest.mark.parametrize("nnz", [100, 2**18, 2**24])
def test_the_schedule_resumes_at_once_from_any_count_of_passes(nnz):
    due = 0
    for passes in range(3000):
        due = due if due > passes else rule.next_refresh(due, nnz)
        assert _Schedule(nnz, passes).due == due
    assert 2**63 < _Schedule(nnz, 2**63).due <= rule.next_refresh(2**63, nnz)


@pytest.mark.parametrize("loaded", [False, True])
def test_a_fixed_transition_that_begins_to_learn_gets_a_leak(loaded):
    criterion = fixed = mf.MaskingLoss(MASK, learn=False)
    fixed(LOGITS, TARGET)
    if loaded:
        (criterion := mf.MaskingLoss(MASK)).load_state_dict(fixed.state_dict())
    else:
        criterion.learn = True
    loss, gradient = step(criterion, 1e4 * torch.eye(1, 10).double(), torch.tensor([5]))
    assert loss.item() == pytest.approx(-math.log(rule.LEAST_LEAK / 10))
    assert gradient.isfinite().all()


def test_loading_in_place_into_a_state_dict_changes_nothing_until_it_is_accepted():
    # As torch.distributed.checkpoint.load does.
    criterion, other = trained(), trained(mf.Mask.column(10, [3])).state_dict()
    state = criterion.state_dict()
    for name, tensor in state.items():
        tensor.copy_(other[name])
    with pytest.raises(ValueError, match="another mask"):
        criterion.load_state_dict(state)
    assert_learned_the_same(criterion, trained())


@pytest.mark.parametrize(
    "way",
    [contextlib.nullcontext, torch.autograd.graph.save_on_cpu, lambda: FlopCounterMode(display=False)],
    ids=["step", "function", "operator"],
)
@pytest.mark.parametrize("pipelined", [False, True])
def test_a_retained_pass_for_the_inputs_gradient_leaves_the_teaching_to_the_next(monkeypatch, way, pipelined):
    monkeypatch.setitem(sys.modules, "torch.distributed.pipelining", None)
    if not pipelined:
        del sys.modules["torch.distributed.pipelining"]
    criterion, inputs, bias = mf.MaskingLoss(MASK), LOGITS.clone(), torch.nn.Parameter(torch.zeros(10))
    with way():
        loss = criterion(inputs.requires_grad_() + bias, TARGET)
    torch.autograd.grad(loss, inputs, retain_graph=True)
    assert samples_seen(criterion) == pipelined * len(TARGET)
    loss.backward()
    assert samples_seen(criterion) == len(TARGET)
