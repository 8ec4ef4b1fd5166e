"""MaskingPlus and its teacher, against their definitions and in a user's own loop."""

import copy
import pickle
import re
import runpy
import sys
from collections import UserDict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import masking_fast as mf
from masking_fast import plus, teacher
from masking_fast.teacher import Teacher

ROOT = Path(__file__).parents[1]


def problem(classes=5, mask=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, classes))
    criterion = mf.MaskingPlus(model, mask or mf.Mask.tridiagonal(classes))
    return model, criterion, torch.randn(2, 16, 4), torch.randint(classes, (16,))


def linear(**options):
    torch.manual_seed(0)
    model = nn.Linear(4, 5)
    return model, mf.MaskingPlus(model, mf.Mask.tridiagonal(5), **options)


def gradient(loss, model):
    return torch.autograd.grad(loss.sum(), model.weight)[0]


@pytest.mark.parametrize("classes", [5, 300])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("progress", "ramp"), [(plus.START, 0), (plus.START + plus.RAMP / 2, 0.5), (1, 1)])
def test_the_gradient_is_that_of_the_dense_formula(monkeypatch, classes, soft, progress, ramp):
    model, criterion, (first, second), labels = problem(classes)
    logits, taught = model(first), model(second).detach().softmax(1)
    shares = 0.7 * torch.eye(classes)[labels] + 0.3 * torch.eye(classes)[labels.roll(1) if soft else labels]
    transition, seen = criterion.transition().to_dense(), torch.arange(classes) % 3 * 100.0
    criterion(logits, labels, second, 0)
    criterion.totals += seen
    sharp = F.normalize(taught**plus.SHARPNESS / (1 + seen) ** plus.RARITY, 1)
    posterior = taught * ((shares / (taught @ transition)) @ transition.T)
    sureness, agreement = posterior.amax(1, keepdim=True), plus.AGREEMENT * ramp
    noisy = (shares - posterior).relu().sum(1).mean()
    monkeypatch.setattr(plus, "FEW_DOUBTED", 0)
    monkeypatch.setattr(plus, "MANY_DOUBTED", 1)
    wanted = (posterior * sureness / sureness.mean() + agreement * taught.lerp(sharp, noisy)) / (
        1 + agreement
    )
    wanted = wanted.lerp(shares, plus.LABEL_SHARE * (1 - noisy) + plus.LEAST_LABEL_SHARE * noisy)
    given = -(shares * (logits.softmax(1) @ transition).log()).sum(1).mean()
    expected = (1 - ramp) * given + ramp * F.cross_entropy(logits, wanted)

    before = criterion.transition().values
    loss = criterion(logits, shares if soft else labels, second, progress)
    torch.testing.assert_close(loss, given)
    loss.backward(inputs=[logits, *model.parameters()], retain_graph=True)
    torch.testing.assert_close(logits.grad.clone(), torch.autograd.grad(expected, logits)[0])
    assert not torch.equal(criterion.transition().values, before)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True])
def test_weights_smoothing_and_reductions_are_those_of_cross_entropy(monkeypatch, reduction, soft):
    """With no noise the posterior is the label, and with no agreement that is the whole target."""
    monkeypatch.setattr(plus, "AGREEMENT", 0)
    options = {"weight": torch.tensor([1, 2, 0, 0.5, 3]), "label_smoothing": 0.1, "reduction": reduction}
    (model, criterion), inputs, labels = linear(**options), torch.randn(10, 4), torch.arange(10) % 5
    criterion.criterion = mf.MaskingLoss(mf.Mask.identity(5), learn=False, **options)
    target = torch.eye(5)[labels] if soft else labels.where(labels != 3, -100)
    found, expected = (
        criterion(model(inputs), target, inputs, 1),
        F.cross_entropy(model(inputs), target, **options),
    )
    torch.testing.assert_close((found, gradient(found, model)), (expected, gradient(expected, model)))


class Tagger(nn.Module):
    """Keywords in and a named output out, as in Transformers."""

    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, words, attention_mask=None):
        return SimpleNamespace(logits=self.head(words * attention_mask[..., None]))


@pytest.mark.parametrize("length", [3, 5])
@pytest.mark.parametrize("layout", ["flat", "transposed", "pixels"])
def test_tokens_and_pixels_are_rows(layout, length):
    (head, by_rows), inputs, labels = linear(), torch.randn(2, length, 4), torch.randint(5, (2, length))
    labels[0, -1] = -100
    rows = inputs.flatten(0, 1)
    expected = gradient(by_rows(head(rows), labels.flatten(), rows, 0.9), head)
    model, batch = Tagger(head), UserDict(words=inputs, attention_mask=torch.ones(2, length))
    criterion, logits = mf.MaskingPlus(model, by_rows.criterion.mask), model(**batch).logits

    def planes(network):
        return network(**batch).logits.mT[..., None].contiguous()

    arguments = {
        "flat": (logits.flatten(0, 1), labels.flatten(), batch),
        "transposed": (logits.mT, labels, batch),
        "pixels": (planes(model), labels[..., None], planes),
    }
    torch.testing.assert_close(gradient(criterion(*arguments[layout], 0.9), head), expected)


def test_a_mapping_that_does_not_fit_the_keywords_is_the_models_one_argument():
    class Whole(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["left"] + batch["right"])

    model, batch = Whole(4, 5), {"left": torch.randn(8, 4), "right": torch.randn(8, 4)}
    torch.testing.assert_close(Teacher(model)(batch, 0.5), model(batch))


def test_progress_as_a_tensor_gives_the_same_steps():
    found = []
    for kind in (float, torch.tensor):
        (model, criterion), inputs, labels = linear(), torch.randn(32, 4), torch.arange(32) % 5
        for step in range(40):
            criterion(model(inputs), labels, inputs, kind(step / 40)).backward()
            model.weight.detach().sub_(model.weight.grad, alpha=0.01)
        found.append((model.weight, criterion.state_dict()))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cast", ["before", "model", "both"])
def test_the_average_of_a_bfloat16_model_is_float32_and_moves(cast):
    model, criterion, (first, second), labels = problem()
    model.bfloat16()
    criterion = mf.MaskingPlus(model, 5) if cast == "before" else criterion
    criterion = criterion.bfloat16() if cast == "both" else criterion
    for bias, progress in [(1, 0.5), (2, 0.50001)]:
        nn.init.constant_(model[0].bias, bias)
        criterion(model(first.bfloat16()), labels, second.bfloat16(), progress).backward()
    assert criterion.teacher.model[0].bias[0].item() == pytest.approx(1 + teacher.FADE * 2e-5, abs=1e-5)
    assert criterion.totals.dtype == torch.float32


@pytest.mark.parametrize("filled", [False, True])
def test_it_starts_itself_from_the_meta_device(filled):
    model, expected, (first, second), labels = problem()
    with torch.device("meta"):
        twin, criterion, *_ = problem()
    twin.to_empty(device="cpu").load_state_dict(model.state_dict())
    if filled:
        criterion.to_empty(device="cpu")
        for tensor in [criterion.totals, *criterion.parameters()]:
            tensor.fill_(torch.nan)
    for own, network in [(criterion, twin), (expected, model)]:
        own(network(first), labels, second, 0.6).backward()
    torch.testing.assert_close(twin[0].weight.grad, model[0].weight.grad)
    torch.testing.assert_close(criterion.to_empty(device="cpu").state_dict(), expected.state_dict())


def test_it_follows_tied_weights_from_the_meta_device():
    model, tokens = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5)).bfloat16(), torch.arange(5)
    model[1].weight = model[0].weight
    gradients = []
    for criterion in (mf.MaskingPlus(model, 5), mf.MaskingPlus(model, 5).to("meta")):
        gradients += torch.autograd.grad(criterion(model(tokens), tokens, tokens, 0.6), model[0].weight)
    torch.testing.assert_close(*gradients)


def test_ignored_rows_take_no_part():
    torch.manual_seed(0)
    model, inputs, labels, found = nn.Linear(4, 5), torch.randn(16, 4), torch.randint(5, (16,)), []
    labels[10:] = -100
    for rows in (10, 16):
        criterion = mf.MaskingPlus(model, 5)
        loss = criterion(model(inputs[:rows]), labels[:rows], inputs[:rows], 0.5)
        found.append((torch.autograd.grad(loss, model.weight), criterion.totals))
    torch.testing.assert_close(*found)


def test_an_overflow_in_the_teacher_spoils_nothing():
    model, inputs = nn.Linear(4, 5), torch.randn(2, 8, 4)
    criterion, inputs[1, 0] = mf.MaskingPlus(model, 5), torch.inf
    criterion(model(inputs[0]), torch.arange(8) % 5, inputs[1], 0.9).backward()
    assert model.weight.grad.isfinite().all()
    assert criterion.totals.sum().item() == pytest.approx(7)


def test_evaluation_changes_nothing():
    model, criterion, (first, second), labels = problem()
    before = copy.deepcopy(criterion.state_dict())
    with torch.no_grad():
        criterion(model(first), labels, second, 0.9)
    criterion.eval()(model(first), labels, second, 0.9).backward()
    torch.testing.assert_close(criterion.state_dict(), before, rtol=0, atol=0)


def test_its_state_is_the_teacher_and_a_few_numbers_a_cell():
    model, criterion, (first, second), labels = problem(1000)
    with torch.autocast("cpu", torch.bfloat16):
        criterion(model(first), labels, second, 0.9).backward()
    own, models = (sum(x.numel() for x in part.state_dict().values()) for part in (criterion, model))
    assert own - models < 5 * criterion.criterion.mask.nnz + 11 * 1000
    assert not any(parameter.requires_grad for parameter in criterion.parameters())


def test_the_teacher_averages_by_progress_and_leaves_the_model_alone():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.BatchNorm1d(3).eval())
    follower, inputs = Teacher(model), torch.randn(8, 3)
    model[2].running_mean.fill_(5)  # As when weights are loaded after the criterion is made.
    for progress, bias in [(0.5, 1), (0.51, 2), (0.51, 9)]:
        nn.init.constant_(model[0].bias, bias)
        outputs = follower(inputs, progress)
    average = 2 - (0.5 / 0.51) ** teacher.FADE
    expected = F.batch_norm(inputs, None, None, training=True) + average - 5
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=0)
    assert model[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda loss, z, y, x: loss(z, y, x, 30), "progress"),
        (lambda loss, z, y, x: loss(z, y, x, torch.tensor(30)), "progress"),
        (lambda loss, z, y, x: loss(z, y, x[:4], 1), r"other_view gives logits of \[4, 5\]"),
        (lambda *_: mf.MaskingPlus(mf.Mask.full(3), 3), "model must be an nn.Module"),
    ],
)
def test_bad_input_is_named(call, message):
    model, criterion, (first, second), labels = problem()
    with pytest.raises(ValueError, match=message):
        call(criterion, model(first), labels, second)


def test_the_example_finds_the_mask(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["masking_plus.py", str(tmp_path)])
    classes = runpy.run_path(str(ROOT / "examples/masking_plus.py"), run_name="__main__")["CLASSES"]
    expected = mf.Mask.from_pairs([("cat", "dog"), ("car", "truck")], classes)
    assert mf.Mask.from_file(tmp_path / "mask.csv", classes) == expected
    assert float(capsys.readouterr().out.split()[1].rstrip("%")) > 97


def test_the_loop_in_the_docs_resumes_from_state_dicts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-loop.md").read_text("utf-8"), re.DOTALL)
    [loop] = [example for example in examples if "mf.MaskingPlus(" in example]
    model, _, (first, second), labels = problem()
    names = {"torch": torch, "mf": mf, "model": model, "classes": 5}
    names |= {"inputs": first.repeat(150, 1), "labels": labels.repeat(150)}
    exec(loop, names := names | {"optimizer": torch.optim.SGD(model.parameters(), 0.1)})
    names["criterion"].learned_mask().to_file("mask.csv")
    assert mf.Mask.from_file("mask.csv", 5) == names["criterion"].learned_mask()

    torch.save(names["criterion"].state_dict(), "state.pt")
    resumed, logits = mf.MaskingPlus(torch.compile(model, backend="eager"), 5), model(first)
    resumed.load_state_dict(torch.load("state.pt", weights_only=True))
    found = (
        torch.autograd.grad(x(logits, labels, second, 0.9), logits) for x in (resumed, names["criterion"])
    )
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda objects: pickle.loads(pickle.dumps(objects))])
def test_a_copy_trains_with_its_model_and_is_refused_without(duplicate):
    model, criterion, (first, second), labels = problem()
    twin, its_criterion = duplicate((model, criterion))
    losses = [
        own(net(first), labels, second, 0.6) for net, own in [(model, criterion), (twin, its_criterion)]
    ]
    torch.testing.assert_close(*losses)
    with pytest.raises(ValueError, match="apart from its model"):
        duplicate(criterion)(model(first), labels, second, 0.1)


def test_what_the_teacher_cannot_take_fails_at_the_first_step():
    model, criterion, (first, second), labels = problem()
    with pytest.raises(ValueError, match="other_view must be given"):
        criterion(model(first), labels, progress=0)
    recurrent = nn.RNN(4, 5)
    with pytest.raises(ValueError, match="not a tuple"):
        mf.MaskingPlus(recurrent, 5)(recurrent(first)[0], labels, second, 0)
    assert criterion.eval()(model(first), labels) == criterion.criterion(model(first), labels)


def test_a_model_may_hold_its_criterion_and_its_buffers_are_followed():
    torch.manual_seed(0)
    model, inputs, labels = (
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 5)),
        torch.randn(8, 4),
        torch.arange(8) % 5,
    )
    model.criterion = mf.MaskingPlus(model, 5)
    for progress in (0.3, 0.9):
        nn.init.normal_(model.parametrizations.weight.original)
        model.criterion(model(inputs), labels, inputs, progress).backward()
    torch.testing.assert_close(model.criterion.teacher(inputs, 0.9), model.eval()(inputs))


def test_a_class_that_is_ruled_out_and_another_ignore_index():
    model, inputs, labels = nn.Linear(4, 5), torch.randn(8, 4), torch.tensor([0, 1, 2, 255] * 2)
    criterion = mf.MaskingPlus(model, 5, ignore_index=255)
    logits = model(inputs).index_fill(1, torch.tensor(4), -torch.inf)
    expected = copy.deepcopy(criterion.criterion)(logits, labels)
    torch.testing.assert_close(loss := criterion(logits, labels, inputs, 0.6), expected)
    [gradient] = torch.autograd.grad(loss, logits)
    assert gradient.isfinite().all()
    assert not gradient[:, 4].any()
    assert not gradient[3::4].any()


def uneven_points(sizes, seed):
    true = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    noise = torch.randn(len(true), 8, generator=torch.Generator().manual_seed(seed))
    return 2.5 * torch.eye(len(sizes), 8)[true] + noise, true


@pytest.mark.parametrize("sink", [False, True])
def test_uneven_classes_keep_their_shares(sink):
    """A fifth of the labels go to any other class, or like missed tags to the commonest."""
    (points, true), (new_points, new_true) = (uneven_points([1500, 300, 75], seed) for seed in (0, 1))
    torch.manual_seed(0)
    other = torch.zeros_like(true) if sink else (true + torch.randint(1, 3, true.shape)) % 3
    labels, model = true.where(torch.rand(len(true)) > 0.2, other), nn.Linear(8, 3)
    criterion, optimizer = mf.MaskingPlus(model, 3), torch.optim.Adam(model.parameters(), 0.03)
    for step, rows in enumerate(torch.randint(len(true), (200, 128))):
        optimizer.zero_grad()
        criterion(model(points[rows]), labels[rows], points[rows], step / 200).backward()
        optimizer.step()
    right = (model(new_points).argmax(1) == new_true).double()
    assert right.mean() > 0.94
    assert (new_true.bincount(right) / new_true.bincount()).min() > 0.6


def test_a_teacher_that_version_0_1_pickled_goes_on_from_its_progress():
    follower = Teacher(nn.Linear(1, 1))
    follower.progress = 0.5
    assert pickle.loads(pickle.dumps(follower)).get_extra_state() == 0.5


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripting_a_model_that_holds_a_criterion_is_refused():
    model, criterion = linear()
    for model.criterion in (criterion, criterion.criterion):
        with pytest.raises(ValueError, match="delete the criterion from the model"):
            torch.jit.script(model)
