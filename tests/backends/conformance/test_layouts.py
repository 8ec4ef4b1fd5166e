"""Any view of the inputs gives what its contiguous copy gives, and no input is ever written."""

import math
import mmap

import pytest
import torch
from kit import masks
from kit.compare import assert_same_bits, check, evaluate, grad_output_like
from kit.problems import for_product, map_tensors

import masking_fast as mf
from masking_fast.ops import planes


def inside_poison(tensor, shape, index):
    """`tensor` as a view into a buffer whose other cells spoil any result that reads them."""
    poison = math.nan if tensor.is_floating_point() else 2**40
    return tensor.new_full(shape, poison)[index].copy_(tensor)


def transposed(tensor):
    return tensor.t().contiguous().t()


def padded_rows(tensor):
    return inside_poison(tensor, (*tensor.shape[:-1], tensor.shape[-1] + 5), (..., slice(2, -3)))


def every_other(tensor):
    return inside_poison(tensor, (*tensor.shape[:-1], 2 * tensor.shape[-1]), (..., slice(0, None, 2)))


def misaligned(tensor):
    return inside_poison(tensor.flatten(), (tensor.numel() + 2,), slice(1, -1)).view_as(tensor)


def broadcast(tensor):
    return tensor[:1].expand_as(tensor)


LAYOUTS = [transposed, padded_rows, every_other, misaligned, broadcast]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("per_sample", [False, True])
def test_views_of_every_input(draw, soft, per_sample, layout):
    for dtype in [torch.float32, torch.bfloat16]:
        problem = draw(masks.ladder(19), 21, dtype=dtype, soft=soft, per_sample=per_sample, weighted=True)
        check(mf.masking_loss, map_tensors(layout, problem) | {"reduction": "none"})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_of_the_grad_output_gradient(draw, layout):
    def grad_output(value):
        return layout(grad_output_like(value))

    problem = draw(masks.ladder(19), 21, leak=0.1, per_sample=True)
    structure = {"transition_logits": layout(problem["transition_logits"]), "support": problem["mask"]}
    check(mf.masked_elbo, problem, grad_output=grad_output)
    check(mf.transition_product, map_tensors(layout, for_product(problem)), grad_output=grad_output)
    check(mf.transition_structure, structure, grad_output=grad_output, slack=4)
    check(mf.tempered_sigmoid, {"s": layout(problem["logits"] / 50)}, grad_output=grad_output)


def test_a_gradient_of_stride_zero(draw, soft):
    problem = draw(masks.ladder(19), 21, soft=soft, reduction="none")
    check(lambda **problem: mf.masking_loss(**problem).sum(), problem)
    check(lambda **problem: mf.transition_product(**problem).sum(), for_product(problem))


def test_channels_last(draw, soft):
    problem = draw(masks.ladder(9), 3, positions=(4, 5), soft=soft, reduction="none")
    problem["logits"] = problem["logits"].contiguous(memory_format=torch.channels_last)
    check(mf.masking_loss, problem)


def test_inputs_are_never_written(draw, dtype, soft):
    problem = draw(masks.ladder(19), 21, dtype=dtype, soft=soft, weighted=True, leak=0.1, tensor_leak=True)
    tensors = {name: value for name, value in problem.items() if torch.is_tensor(value)}
    before = map_tensors(torch.clone, tensors)
    evaluate(mf.masking_loss, problem)
    evaluate(mf.transition_product, for_product(problem))
    assert_same_bits(tensors, before)


@pytest.mark.large
def test_results_are_not_overwritten_by_later_calls(draw):
    # Large enough for an allocator that recycles gradient buffers to do so.
    problem = draw(mf.Mask.tridiagonal(1100), 1000, structure_weight=0.0)
    first = evaluate(mf.masked_elbo, problem)
    kept = map_tensors(torch.clone, first)
    evaluate(mf.masked_elbo, problem | {"logits": -problem["logits"]})
    assert all(torch.equal(first[name], kept[name]) for name in first)


def test_rows_more_than_two_billion_elements_apart(backend, draw, soft):
    if backend.device != "cpu":
        pytest.skip("relies on address space that is never touched")
    problem = draw(mf.Mask.tridiagonal(40), 5, dtype=torch.bfloat16, soft=soft, reduction="none")
    stride = 2**30 + 8
    try:
        untouched = mmap.mmap(-1, 2 * (4 * stride + 40))
    except OSError as error:
        pytest.skip(f"cannot reserve the address space: {error}")
    spread = torch.frombuffer(untouched, dtype=torch.bfloat16).as_strided((5, 40), (stride, 1))
    check(mf.masking_loss, problem | {"logits": spread.copy_(problem["logits"])})


@pytest.mark.parametrize(("classes", "pixels"), [(13, (9, 15)), (140, (5, 7))])
def test_planes_of_logits_give_the_bits_of_their_rows(backend, draw, monkeypatch, dtype, classes, pixels):
    monkeypatch.setattr(planes, "LEAST_SIZE", 0)
    problem = draw(mf.Mask.tridiagonal(classes), 2 * math.prod(pixels), dtype=dtype, reduction="none")
    logits = problem["logits"].view(2, *pixels, classes).movedim(-1, 1).contiguous()
    as_planes = problem | {"logits": logits, "target": problem["target"].view(2, *pixels)}
    actual, expected = evaluate(mf.masking_loss, as_planes), evaluate(mf.masking_loss, problem)
    assert_same_bits(actual["value"].flatten(), expected["value"])
    assert_same_bits(actual["logits"].movedim(1, -1).flatten(0, -2), expected["logits"])
    assert actual["logits"].is_contiguous() or backend.name == "reference"


def test_planes_of_soft_targets_in_float64(draw, monkeypatch):
    monkeypatch.setattr(planes, "LEAST_SIZE", 0)
    problem = draw(mf.Mask.tridiagonal(12), 13, soft=True)
    as_planes = {name: problem[name].T[None].contiguous() for name in ("logits", "target")}
    check(mf.masking_loss, problem | as_planes | {"target": as_planes["target"].double()})
