"""The paper's MASKING: a generator draws each sample's transition, and a critic holds it to the mask.

classifier and generator:  minimise  −ℓ − D(f(s))      in one pass through the backbone
critic, five times a step: minimise  D(f(s)) − D(M)

The generator, tempered sigmoid, critic and five critic steps are those of the authors' code. Unlike there,
the five steps share one set of draws, and two guards keep classes from merging or exchanging names: see
`start_from` and `_keep_names`.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn, optim

from masking_fast.functional import masking_loss, transition_structure
from masking_fast.loss import tempering
from masking_fast.sparse.layout import locate
from masking_fast.train.method import Method, Task
from masking_fast.train.theta import transition_of, widen
from masking_fast.transition import Transition

NOISE, HIDDEN, CRITIC_HIDDEN = 10, 50, 20
CRITIC_STEPS, DRAWS = 5, 128
TRAVEL = 1.5  # RMSProp's rate times the steps, as in the paper: 1e-5 for 150,000.
FASTEST = 1e-3
DECAY = 0.9  # TensorFlow's, for RMSProp.
SPREAD = 0.5  # The share of each starting row that is spread evenly over its cells in the mask.
LEAD = 1.15  # A class keeps its own label at least this many times as often as it gets any other.


class MaskingGan(Method):
    uses_mask = True
    default_estimate = "anchor"
    capturable = True
    allowed: Tensor
    diagonal: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        mask = task.require_mask()
        self.support, self.leak = widen(mask)
        self.alpha, self.beta = tempering(mask)
        cells = self.support.nnz
        self.hidden = nn.Sequential(nn.Linear(NOISE, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU())
        self.output = nn.Linear(HIDDEN, cells)
        # The critic sees no data, so every process trains the same one, and the loop need not know of it.
        self.critic = nn.Sequential(
            nn.Linear(cells, CRITIC_HIDDEN), nn.Sigmoid(), nn.Linear(CRITIC_HIDDEN, 1)
        )
        self.critic.requires_grad_(False)
        self.critic_optimizer = optim.RMSprop(self.critic.parameters(), alpha=DECAY)
        allowed = torch.zeros(cells).index_fill(0, locate(mask.layout(), self.support.layout())[0], 1)
        self.register_buffer("allowed", allowed, persistent=False)
        true, given = self.support.indices()
        diagonal = (true == given).nonzero()[true, 0]  # For each cell, the diagonal cell of its row.
        self.register_buffer("diagonal", diagonal, persistent=False)

    @torch.no_grad()
    def start_from(self, estimate: Tensor) -> None:
        """The paper fits the generator to the estimate for 10,000 steps, where this sets its output layer.

        An anchor is an extreme image, so its row gives some real flips a probability near 0. No gradient
        would revive those, and the class would merge with a neighbour. So the mask is mixed in.
        """
        row_sums = torch.zeros_like(self.allowed).index_add(0, self.diagonal, self.allowed)[self.diagonal]
        start = estimate[tuple(self.support.indices())].to(self.allowed).exp()
        self.output.weight.zero_()
        self.output.bias.copy_(start.lerp(self.allowed / row_sums, SPREAD).clamp(min=1e-30).log())
        self._keep_names(self.output.bias)

    def _keep_names(self, theta: Tensor) -> None:
        """Lowers each flip that rivals its row's diagonal in `theta`, or two classes could exchange names."""
        excess = (theta - theta[self.diagonal] + math.log(LEAD)).clamp(min=0)
        self.output.bias.sub_(excess.index_fill(0, self.diagonal, 0))

    def draw(self, count: int) -> Tensor:
        """`[count, nnz]` transition logits."""
        return self.output(self.hidden(torch.randn(count, NOISE, device=self.allowed.device)))

    def structure(self, theta: Tensor) -> Tensor:
        return transition_structure(theta, self.support, self.alpha, self.beta)

    def likelihood_and_structure(
        self, logits: Tensor, labels: Tensor, theta: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean of −ℓ, and f(s) for each sample."""
        loss = masking_loss(logits, labels, theta, self.support, leak=self.leak, structure_weight=0.0)
        return loss, self.structure(theta)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss, structure = self.likelihood_and_structure(logits, labels, self.draw(len(logits)))
        score = self.critic(structure).mean()
        # The score has no scale of its own, so it gives its gradient and stays out of the loss reported.
        return loss - (score - score.detach())

    def optimizers(self, steps: int) -> list[optim.Optimizer]:
        rate = self.critic_optimizer.param_groups[0]["lr"] = min(TRAVEL / steps, FASTEST)
        return [optim.RMSprop([*self.hidden.parameters(), *self.output.parameters()], rate, alpha=DECAY)]

    def after_step(self, done: float) -> None:
        with torch.no_grad():
            draws = self.draw(DRAWS)
            self._keep_names(draws.mean(0))
            judged = torch.cat([self.structure(draws), self.allowed[None]])
        self.critic.requires_grad_(True)
        for _ in range(CRITIC_STEPS):
            scores = self.critic(judged)  # One pass serves the draws and the mask.
            (scores[:-1].mean() - scores[-1, 0]).backward()
            self.critic_optimizer.step()
            self.critic_optimizer.zero_grad()
        self.critic.requires_grad_(False)

    @torch.no_grad()
    def transition(self) -> Transition:
        """The mean of some draws, which are the same each time."""
        noise = torch.randn(DRAWS, NOISE, generator=torch.Generator().manual_seed(0))
        return transition_of(self.output(self.hidden(noise.to(self.allowed.device))), self.support, self.leak)

    def get_extra_state(self) -> dict[str, Any]:
        return self.critic_optimizer.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.critic_optimizer.load_state_dict(state)


METHOD = MaskingGan
