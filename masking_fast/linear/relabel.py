"""With checked labels: a small model gives each row a class, and a head trains on those, and then on its own.

The small model sees a row's held-out logits, its given label and its main components. It is fitted to
P(true class | input, label) on the checked rows, which does not depend on how those inputs were picked.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from masking_fast.io.answers import UNCHECKED
from masking_fast.linear.heads import Fit, Head, Problem, Rows, train
from masking_fast.ops.trusted import WEIGHT, Counts, trust

LEAST_TRUST = 0.5
COMPONENTS, COMPONENT_ROWS, POWER_STEPS = 64, 10_000, 3
# The prior variances of the small model's weights on the components, the label and the logits, and its bias.
VARIANCES = (1.0, 0.3, 0.3, 0.2)
LEAST_FREEDOM = 0.1  # They are this much smaller where the noise depends on the class alone.
SCALE_PRECISION = 2.0
CLUSTER_ROUNDS, CLUSTER_POWER, LEAST_RIDGE = 3, 0.5, 1e-5
ROUNDS, SHARPNESS, BALANCINGS, LABEL_POWER, CONFIDENCE_POWER = 2, 2, 8, 0.25, 2
FIRST_HEADS_SHARE = 0.5  # of the result, where the noise depends on the class alone
TINY = 1e-30


def refit_to_checked(problem: Problem, fit: Fit) -> Head:
    """`fit`'s own head, unless the checked rows may stand for the others."""
    counts = Counts.of(fit.criterion.get_buffer("checked"), fit.criterion.support.layout())
    if problem.checked is None or trust(counts) < LEAST_TRUST:
        return fit.head
    known, classes = problem.checked != UNCHECKED, fit.held_out.shape[1]
    true = problem.checked[known]
    emission = fit.criterion.transition().to_dense().log().T[problem.given]  # ln P(label | class)
    components, systematic = _components(problem.rows, problem.seed), float(counts.systematic)
    first = scores = _small_model(problem, components, fit.held_out, emission, max(systematic, LEAST_FREEDOM))
    truth = F.one_hot(true, classes).float()
    shares = scores.softmax(1).index_put((known,), truth).mean(0)

    def targets_of(scores: Tensor) -> Tensor:
        targets = (SHARPNESS * scores).softmax(1) + 1e-9
        for _ in range(BALANCINGS):  # Sharpening would starve the rare classes.
            targets = F.normalize(targets * shares / targets.mean(0), p=1)
        return targets.index_put((known,), truth)

    for _ in range(CLUSTER_ROUNDS):  # Where the labels mislead, the clusters of the inputs say more.
        scores = first + CLUSTER_POWER * systematic * _discriminants(components, targets_of(scores))
    for _ in range(ROUNDS):
        weight = scores.softmax(1).amax(1).pow(CONFIDENCE_POWER).masked_fill(known, WEIGHT[0])
        targets = targets_of(scores) * weight[:, None]
        head = train(problem, classes, fit.penalty, partial(_cross_entropy, targets))
        scores = torch.cat([logits for _, logits in problem.rows.chunks(head)]) + LABEL_POWER * emission
    share = max(FIRST_HEADS_SHARE - systematic, 0)
    return Head(head.weight.lerp(fit.head.weight, share), head.bias.lerp(fit.head.bias, share))


def _cross_entropy(targets: Tensor, logits: Tensor, rows: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets[rows])


def _discriminants(components: Tensor, targets: Tensor) -> Tensor:
    """Each row's logits by linear discriminant analysis, with the covariance shrunk towards a sphere."""
    points = components / (components.square().mean(0) + TINY) ** 0.25  # to the scale of the features
    shares = targets.mean(0)
    means = points.T @ targets / targets.sum(0)
    within = points.T @ points / len(points) - means * shares @ means.T
    ridge = within.diag().mean() + LEAST_RIDGE
    weight = torch.linalg.solve(within + ridge * torch.eye(len(within), dtype=within.dtype), means)
    return points @ weight - (means * weight).sum(0) / 2 + shares.log()


def _small_model(
    problem: Problem, components: Tensor, held_out: Tensor, emission: Tensor, freedom: float
) -> Tensor:
    """Each row's logits. The prior's mean is Bayes' rule: the held-out logits plus the emission."""
    assert problem.checked is not None
    true = problem.checked[known := problem.checked != UNCHECKED]
    logits, classes = held_out - held_out.mean(1, keepdim=True), held_out.shape[1]
    label = F.one_hot(problem.given, classes).float()
    parts = components, label, logits, logits.new_ones(len(known), 1)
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
