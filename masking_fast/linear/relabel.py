"""With checked labels: a small model gives each row a class, and a head trains on those, and then on its own.

The small model sees a row's held-out logits, its given label and its main components. It is fitted to
P(true class | input, label) on the checked rows, which does not depend on how those inputs were picked.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from masking_fast.io.checked import UNCHECKED
from masking_fast.linear.heads import Fit, Head, Problem, Rows, train
from masking_fast.ops.checked import Counts, trust

LEAST_TRUST = 0.5
COMPONENTS, COMPONENT_ROWS, POWER_STEPS = 64, 10_000, 3
# The prior variances of the small model's weights on the components, the label and the logits, and its bias.
VARIANCES = (1.0, 0.3, 0.3, 0.2)
LEAST_FREEDOM = 0.001  # They are this much smaller where the noise depends on the class alone.
SCALE_PRECISION = 2.0
ROUNDS, SHARPNESS, BALANCINGS, LABEL_POWER, PENALTY_FACTOR = 2, 4, 8, 0.25, 2
TINY = 1e-30


def refit_to_checked(problem: Problem, fit: Fit) -> Head:
    """`fit`'s own head, unless the checked rows may stand for the others."""
    counts = Counts.of(fit.criterion.get_buffer("checked"), fit.criterion.support.layout())
    if problem.checked is None or trust(counts) < LEAST_TRUST:
        return fit.head
    known, classes = problem.checked != UNCHECKED, fit.held_out.shape[1]
    true = problem.checked[known]
    emission = fit.criterion.transition().to_dense().log().T[problem.given]  # ln P(label | class)
    scores = _small_model(
        problem, fit.held_out, emission, known, true, max(float(counts.systematic), LEAST_FREEDOM)
    )
    truth = F.one_hot(true, classes).float()
    shares = scores.softmax(1).index_put((known,), truth).mean(0)
    for _ in range(ROUNDS):
        targets = (SHARPNESS * scores).softmax(1) + 1e-9
        for _ in range(BALANCINGS):  # Sharpening would starve the rare classes.
            targets = F.normalize(targets * shares / targets.mean(0), p=1)
        targets[known] = truth
        head = train(problem, classes, PENALTY_FACTOR * fit.penalty, partial(_cross_entropy, targets))
        scores = torch.cat([logits for _, logits in problem.rows.chunks(head)]) + LABEL_POWER * emission
    return head


def _cross_entropy(targets: Tensor, logits: Tensor, rows: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets[rows])


def _small_model(
    problem: Problem, held_out: Tensor, emission: Tensor, known: Tensor, true: Tensor, freedom: float
) -> Tensor:
    """Each row's logits. The prior's mean is Bayes' rule: the held-out logits plus the emission."""
    logits, classes = held_out - held_out.mean(1, keepdim=True), held_out.shape[1]
    label = F.one_hot(problem.given, classes).float()
    parts = _components(problem.rows, problem.seed), label, logits, logits.new_ones(len(known), 1)
    scaled = (
        part * (freedom * variance / (part.square().sum(1).mean() + TINY)).sqrt()
        for part, variance in zip(parts, VARIANCES, strict=True)
    )
    inputs, terms = torch.cat(list(scaled), 1), torch.stack([logits, emission], 2)
    weight, scale = (logits.new_zeros(shape).requires_grad_() for shape in [(inputs.shape[1], classes), (2,)])
    optimizer = torch.optim.LBFGS(
        [weight, scale], max_iter=60, history_size=10, line_search_fn="strong_wolfe"
    )
    known_inputs, known_terms = inputs[known], terms[known]

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(known_inputs @ weight + known_terms @ (1 + scale), true, reduction="sum")
        loss = loss + (weight.square().sum() + SCALE_PRECISION * scale.square().sum()) / 2
        loss.backward()
        return loss.detach()

    optimizer.step(step)
    return (inputs @ weight + terms @ (1 + scale)).detach()


def _components(rows: Rows, seed: int) -> Tensor:
    """Each row's main components, weighted by their variances, since classes differ most along the first."""
    generator, count = torch.Generator().manual_seed(seed), min(COMPONENTS, rows.width, rows.count)
    sample = rows.take(torch.randperm(rows.count, generator=generator)[:COMPONENT_ROWS])
    directions = torch.randn(rows.width, count, generator=generator, dtype=torch.float32)
    no_bias = directions.new_zeros(count)
    for _ in range(POWER_STEPS):
        projected = rows.logits(sample, Head(torch.linalg.qr(directions).Q, no_bias))
        directions = rows.gradient(sample, projected / len(projected)).weight
    return torch.cat([projected for _, projected in rows.chunks(Head(directions, no_bias))])
