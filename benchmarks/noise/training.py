"""The small learners of the suite, and the peers. The loop is an ordinary one: only its loss changes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import masking_fast as mf
from benchmarks.noise.data import Data

# A step's loss, from the model, a batch's inputs and labels, and the share of training that is over.
Step = Callable[[nn.Module, Tensor, Tensor, float], Tensor]
GCE_POWER = 0.7


@dataclass(frozen=True)
class Learner:
    hidden: int  # 0 for a linear head
    steps: int
    batch: int
    rate: float
    penalty: float = 0.0  # The loss gains penalty · |W|² / samples.

    def build(self, data: Data, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        width = data.inputs.shape[1]
        if not self.hidden:
            return nn.Sequential(nn.Linear(width, data.classes))
        return nn.Sequential(nn.Linear(width, self.hidden), nn.ReLU(), nn.Linear(self.hidden, data.classes))

    def train(self, model: nn.Module, data: Data, step: Step, seed: int) -> nn.Module:
        """Adam, at a rate that falls linearly to zero."""
        weights, biases = ([p for p in model.parameters() if p.dim() == dims] for dims in (2, 1))
        groups = [{"params": weights, "weight_decay": 2 * self.penalty / len(data.given)}, {"params": biases}]
        optimizer = torch.optim.Adam(groups, fused=True)
        generator, samples = torch.Generator().manual_seed(seed), self.steps * self.batch
        epochs = [
            torch.randperm(len(data.given), generator=generator) for _ in range(0, samples, len(data.given))
        ]
        for done, rows in enumerate(torch.cat(epochs)[:samples].split(self.batch)):
            for group in optimizer.param_groups:
                group["lr"] = self.rate * (1 - done / self.steps)
            optimizer.zero_grad()
            step(model, data.inputs[rows], data.given[rows], done / self.steps).backward()
            optimizer.step()
        return model


LEARNERS = {"perceptron": Learner(64, 1200, 128, 5e-3), "features": Learner(0, 600, 256, 0.1, 0.1)}


def of_logits(criterion: Callable[[Tensor, Tensor], Tensor]) -> Step:
    return lambda model, inputs, labels, progress: criterion(model(inputs), labels)


def recalls(model: nn.Module, data: Data) -> tuple[float, Tensor]:
    """The test accuracy, and each class's, in %."""
    with torch.no_grad():
        right = 100.0 * (model(data.test_inputs).argmax(1) == data.test_true)
    return right.mean().item(), data.test_true.bincount(right) / data.test_true.bincount()


def run(learner: Learner, data: Data, criterion, seed: int) -> tuple[float, Tensor]:
    return recalls(learner.train(learner.build(data, seed), data, of_logits(criterion), seed), data)


def generalised_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Zhang and Sabuncu, 2018."""
    return (1 - (-GCE_POWER * F.cross_entropy(logits, labels, reduction="none")).exp()).mean() / GCE_POWER


def true_transition(data: Data) -> mf.MaskingLoss:
    """The transition counted on the true labels, and held fixed."""
    counted = mf.Transition.from_dense(data.counted_transition())
    return mf.MaskingLoss(counted.support, transition=counted, support=counted.support, learn=False)


def cleaned_by_cleanlab(learner: Learner, data: Data, seed: int, folds: int = 5) -> Data:
    """Without the rows that cleanlab flags, from cross-validated probabilities of the same learner."""
    from cleanlab.filter import find_label_issues

    fold = torch.randperm(len(data.given), generator=torch.Generator().manual_seed(seed)) % folds
    probabilities = torch.empty(len(fold), data.classes)
    for judged in range(folds):
        seen = data.select(fold != judged)
        model = learner.train(learner.build(data, seed), seen, of_logits(F.cross_entropy), seed)
        probabilities[fold == judged] = model(data.inputs[fold == judged]).detach().softmax(1)
    flagged = find_label_issues(data.given.numpy(), probabilities.numpy(), n_jobs=1)
    return data.select(~torch.from_numpy(flagged))


def with_true_labels(data: Data) -> Data:
    return replace(data, given=data.true)
