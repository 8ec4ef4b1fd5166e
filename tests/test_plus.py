"""MaskingPlus and its teacher, against their definitions and in a user's own loop."""

import copy
import pickle
import re
import runpy
import sys
from pathlib import Path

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


@pytest.mark.parametrize("classes", [5, 300])
@pytest.mark.parametrize(("progress", "ramp"), [(0, 0), (0.25, 0), (0.5, 0.5), (1, 1)])
def test_the_gradient_is_that_of_the_dense_formula(classes, progress, ramp):
    model, criterion, (first, second), labels = problem(classes)
    logits, taught = model(first), model(second).detach().softmax(1)
    emits = criterion.transition().to_dense().T[labels]
    by_label, posterior = (F.normalize(x, 1) for x in (emits, taught * emits))
    posterior = F.normalize(posterior * ((1 + by_label.sum(0)) / (1 + posterior.sum(0))) ** plus.BALANCE, 1)
    sureness = posterior.amax(1, keepdim=True)
    wanted = posterior * sureness / sureness.mean() + plus.AGREEMENT * ramp * taught
    given = -(logits.softmax(1) * emits).sum(1).log().mean()
    expected = (1 - ramp) * given + ramp * F.cross_entropy(logits, wanted)

    loss = criterion(logits, labels, second, progress)
    torch.testing.assert_close(loss, given)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits) for x in (loss, expected)))
    assert criterion.criterion.counts[-1] == 16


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
    assert criterion.totals.sum(1).tolist() == pytest.approx([7, 7])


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
    assert own - models < 5 * criterion.criterion.mask.nnz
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
        (lambda loss, z, y, x: loss(z, z.softmax(1), x, 0), "a class number for each row"),
        (lambda loss, z, y, x: loss(z, y, x[:4], 1), r"other_view gives logits of \[4, 5\]"),
        (lambda *_: mf.MaskingPlus(mf.Mask.full(3), 3), "model must be an nn.Module"),
        (lambda *_: mf.MaskingPlus(nn.Linear(2, 3).bfloat16(), 3), "use autocast"),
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
    [loop] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/masking-plus.md").read_text("utf-8"), re.DOTALL)
    model, _, (first, second), labels = problem()
    names = {"model": model, "classes": 5, "batches": [(first, labels)] * 8, "augment": torch.clone}
    exec(loop, names := names | {"optimizer": torch.optim.SGD(model.parameters(), 0.1)})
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
