"""Each private name of torch that the package uses still does what the package relies on."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import masking_fast
from masking_fast._base import torch_private

ONE = torch.ones(1)


def seen_inside(ask, run):
    """What `ask` says while `run` is calling a function of one tensor."""
    answers = []
    run(lambda x: answers.append(ask()) or x.sum())
    return answers[0]


def under(context):
    def run(function):
        with context():
            function(ONE)

    return run


def backward(**options):
    def run(function):
        x = torch.ones(1, requires_grad=True)
        x.register_hook(lambda gradient: function(gradient)[None])
        x.sum().backward(**options)

    return run


def transform(function):
    torch.func.grad(function)(ONE)


def jit_trace(function):
    torch.jit.trace(function, ONE, check_trace=False)


def not_plain():
    return not torch_private.plain_autograd()


dispatch_mode = under(lambda: FlopCounterMode(display=False))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("ask", "run"),
    [
        (torch_private.transforms_active, transform),
        (torch_private.forward_mode_active, under(forward_ad.dual_level)),
        (torch_private.operators_intercepted, dispatch_mode),
        (torch_private.operators_intercepted, jit_trace),
        (torch_private.in_backward, backward()),
        (not_plain, transform),
        (not_plain, under(forward_ad.dual_level)),
        (not_plain, dispatch_mode),
        (not_plain, jit_trace),
        (not_plain, under(torch.autograd.graph.save_on_cpu)),
    ],
)
def test_a_mode_is_seen_inside_it_and_not_outside(ask, run):
    assert seen_inside(ask, run)
    assert not ask()


@pytest.mark.parametrize("retained", [False, True])
def test_graph_is_retained(retained):
    assert seen_inside(torch_private.graph_is_retained, backward(retain_graph=retained)) == retained


def test_what_a_backward_pass_wants():
    x, y, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []

    def look(_):
        nodes = [node for node, _ in torch_private.running_node().next_functions]
        seen.append([torch_private.wants_every_gradient(), *map(torch_private.is_wanted, nodes)])

    for run in (
        lambda z: z.backward(),
        lambda z: z.backward(inputs=[y]),
        lambda z: torch.autograd.grad(z, x),
    ):
        (z := x * y).grad_fn.register_prehook(look)
        run(z)
    assert seen == [[True, True, True], [False, False, True], [False, True, False]]


def test_in_memory():
    batched = []
    torch.func.vmap(lambda x: batched.append(torch_private.in_memory(x)) or x)(ONE)
    others = [torch_private.in_memory(x) for x in (torch._neg_view(ONE), torch._efficientzerotensor(1))]
    assert torch_private.in_memory(ONE)
    assert batched + others == [False] * 3


def test_is_fake():
    assert torch_private.is_fake(FakeTensorMode().from_tensor(ONE))
    assert not torch_private.is_fake(ONE)


@pytest.mark.parametrize("run", [under(torch.inference_mode), transform])
def test_a_lasting_tensor_is_ordinary(run):
    made = seen_inside(torch_private.lasting()(lambda: torch.ones(1)), run)
    assert not made.is_inference()
    assert torch_private.in_memory(made)


def test_autograd_in_operator():
    @torch.library.custom_op("masking_fast_tests::differentiable_inside", mutates_args=())
    def operator(x: torch.Tensor) -> bool:
        with torch.enable_grad(), torch_private.autograd_in_operator():
            return (2 * x.detach().requires_grad_()).requires_grad

    assert operator(torch.ones(1, requires_grad=True))


def test_assert_on_device():
    torch_private.assert_on_device(ONE > 0, "never")
    with pytest.raises(RuntimeError, match="the cause"):
        torch_private.assert_on_device(ONE < 0, "the cause")


def test_on_mps_which_has_no_such_assert_the_host_checks():
    class OnMps(torch.Tensor):
        is_mps = True

    with mock.patch("torch._assert_async", side_effect=NotImplementedError):
        torch_private.assert_on_device((ONE > 0).as_subclass(OnMps), "never")
        with pytest.raises(RuntimeError, match="the cause"):
            torch_private.assert_on_device((ONE < 0).as_subclass(OnMps), "the cause")


def test_is_replica():
    module = torch.nn.Identity()
    assert torch_private.is_replica(module._replicate_for_data_parallel())
    assert not torch_private.is_replica(module)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream(0)):
        assert torch_private.current_stream(0) == stream.cuda_stream


def test_constant_when_compiled_marks_a_function_as_the_public_call_does():
    ours = torch_private.constant_when_compiled(lambda: 0)
    assert vars(ours) == vars(torch.compiler.assume_constant_result(lambda: 0))


def test_batch_norm_is_the_base_of_every_kind():
    assert all(
        issubclass(kind, torch_private.BatchNorm) for kind in (torch.nn.BatchNorm2d, torch.nn.SyncBatchNorm)
    )
    assert not issubclass(torch.nn.InstanceNorm2d, torch_private.BatchNorm)


def test_uncompiled():
    model = torch.nn.Linear(1, 1)
    assert torch_private.uncompiled(torch.compile(model, backend="eager")) is model
    assert torch_private.uncompiled(model) is model


def test_no_other_file_names_one():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]|_orig_mod")
    files = Path(masking_fast.__file__).parent.rglob("*.py")
    naming = [path.name for path in files if private.search(path.read_text(encoding="utf-8"))]
    assert naming == ["torch_private.py"]
