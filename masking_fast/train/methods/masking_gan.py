"""The paper's MASKING: a generator draws each sample's transition, and a critic holds it to the mask.

classifier and generator:  minimise  −ℓ − D(f(s))      in one pass through the backbone
critic, five times a step: minimise  D(f(s)) − D(M)
"""

from typing import Any

import torch
from torch import Tensor, nn, optim

from masking_fast.functional import masking_loss, transition_structure
from masking_fast.loss import tempering
from masking_fast.sparse.layout import locate
from masking_fast.train.method import Method, Task
from masking_fast.train.support import transition_of, widen
from masking_fast.transition import Transition

NOISE, HIDDEN, CRITIC_HIDDEN = 10, 50, 20
CRITIC_STEPS, DRAWS = 5, 128
TRAVEL = 1.5  # RMSProp's rate times the steps, as in the paper: 1e-5 for 150,000.
FASTEST = 1e-3
DECAY = 0.9  # TensorFlow's, for RMSProp.


class MaskingGan(Method):
    uses_mask = True
    default_estimate = "anchor"
    allowed: Tensor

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

    @torch.no_grad()
    def start_from(self, estimate: Tensor) -> None:
        """The paper fits the generator to the estimate for 10,000 steps. This is that fit's optimum."""
        self.output.weight.zero_()
        self.output.bias.copy_(estimate[tuple(self.support.indices())])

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
            judged = torch.cat([self.structure(self.draw(DRAWS)), self.allowed[None]])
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
