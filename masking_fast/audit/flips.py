"""How often each flip happens, counted on the samples whose true class is surest."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from masking_fast.audit.shortlist import Shortlist
from masking_fast.backends.rule import LEAST_LEAK
from masking_fast.mask import Mask
from masking_fast.sparse.rates import LEAST_SAMPLES
from masking_fast.transition import Transition

# A class has this share of its samples vote, or more if they are few, but never more than the last.
SURE_SHARE, AMPLE_VOTERS, MOST_SHARE = 0.2, 200, 0.7
FAINT = 0.2  # No vote is cast below this share of the top probability of the class, or of the sample.
CERTAIN = 0.9  # All above it rank first.
PSEUDO_SAMPLES, ENOUGH_SAMPLES = 3, 60
MOST_LEAK = 0.9
CELLS_A_VOTE = 8  # With fewer, a count in every cell is faster than sorting the votes.
MODEL_ROWS = 10


class Voters(NamedTuple):
    true: Tensor
    sample: Tensor
    votes: Tensor

    @classmethod
    def of(cls, beliefs: Shortlist, classes: int) -> "Voters":
        """A class's surest samples vote for it, the less the lower they rank. Ties rank alike.

        Each sample votes for one class: the one where its probability is closest to that class's highest.
        Otherwise a common class's samples, which all give a rare class the chance of their flip to it, would
        outvote the rare class's own.
        """
        true, chance = beliefs.classes.flatten(), beliefs.probabilities.flatten()
        size = true.bincount(chance, classes)
        voters = (SURE_SHARE * size).clamp(min=AMPLE_VOTERS).minimum(MOST_SHARE * size).clamp(min=1)
        surest = chance.new_zeros(classes).scatter_reduce(0, true, chance, "amax")
        floor = FAINT * beliefs.probabilities.amax(0)
        nearness = (chance / surest.index_select(0, true)).view_as(beliefs.classes)
        nearness *= beliefs.probabilities >= floor
        (kept,) = (nearness >= nearness.amax(0).clamp(min=FAINT)).flatten().nonzero().T
        true, chance = true[kept], chance[kept].clamp(max=CERTAIN)
        keys, order = (true << 32 | (1 - chance).view(torch.int32)).sort()
        true, sample = true[order], kept[order] % beliefs.classes.shape[1]
        _, tie, tied = keys.unique_consecutive(return_inverse=True, return_counts=True)
        in_class = true.bincount(minlength=classes)
        rank = (tied.cumsum(0) - tied)[tie] - (in_class.cumsum(0) - in_class)[true]
        votes = 1 - rank / voters[true].double()
        return cls(true[votes > 0], sample[votes > 0], votes[votes > 0])


class Counts(NamedTuple):
    """The flips that were seen, in row-major order. `samples` is how many sure samples each row is worth."""

    true: Tensor
    given: Tensor
    rate: Tensor
    samples: Tensor  # [C]

    @classmethod
    def of_votes(cls, true: Tensor, given: Tensor, votes: Tensor, classes: int) -> "Counts":
        keys, sums = _summed(true * classes + given, votes, classes**2)
        total, squares = (true.bincount(weights, classes) for weights in (votes, votes**2))
        return cls(
            keys // classes, keys % classes, sums / total[keys // classes], (total**2 / squares).nan_to_num(0)
        )

    @classmethod
    def of_checked(
        cls,
        given: Tensor,
        suggested: Tensor,
        score: Tensor,
        rows: Tensor,
        true: Tensor,
        chance: Tensor,
        classes: int,
    ) -> "Counts":
        """Each label's rows are shared out among the true classes as its rows in a sample are, which were
        drawn with these chances. The scores of all its rows count as much as `MODEL_ROWS` sampled ones."""
        size, labels = given.bincount(minlength=classes), given[rows]
        sampled = labels.bincount(minlength=classes).double()
        to_model = (MODEL_ROWS * (1 - sampled / size)).nan_to_num(0)
        each = size / (sampled + to_model)
        weight = (each * sampled / labels.bincount(1 / chance, classes))[labels] / chance
        model = (each * to_model / size)[given]
        votes = torch.cat([weight, model * (1 - score), model * score])
        true, labels = torch.cat([true, given, suggested]), torch.cat([labels, given, given])
        return cls.of_votes(true[votes > 0], labels[votes > 0], votes[votes > 0], classes)

    def topped_up(self, voters: Voters, outputs: Shortlist) -> "Counts":
        """Where a class has few labels to count, those that the model expects of its voters are added."""
        classes = len(self.samples)
        lacking = (ENOUGH_SAMPLES - self.samples).clamp(min=0) * (self.samples > 0)
        true, sample, votes = (column[lacking[voters.true] > 0] for column in voters)
        if not len(true):
            return self
        labels, chances = (column.index_select(1, sample) for column in outputs)
        expected = (lacking / true.bincount(votes, classes))[true] * votes * chances
        cells = torch.cat([self.true * classes + self.given, (true * classes + labels).flatten()])
        keys, sums = _summed(
            cells, torch.cat([self.rate * self.samples[self.true], expected.flatten()]), classes**2
        )
        true = keys // classes
        return Counts(true, keys - true * classes, sums / true.bincount(sums)[true], self.samples + lacking)

    def rate_on(self, mask: Mask) -> Tensor:
        true, given = mask.indices()
        return lookup(self.true * mask.num_classes + self.given, self.rate, true * mask.num_classes + given)

    def where(self, chosen: Tensor, classes: int | list[str]) -> Mask:
        return Mask.from_pairs(torch.stack([self.true, self.given], 1)[chosen], classes)

    def transition(self, mask: Mask | None, classes: int | list[str]) -> Transition:
        """On the mask, or else on the flips seen often enough. What falls elsewhere is the leak."""
        support = mask or self.where(self.rate * self.samples[self.true] >= LEAST_SAMPLES, classes)
        (true, given), count = support.indices(), support.num_classes
        seen, stays, width = self.rate_on(support) * self.samples[true], true == given, true.bincount()
        outside = 1 - seen.sum() / self.samples.sum()
        # A row with few samples takes the share of labels that stay in all rows.
        stay = (seen[stays].sum() + 1) / (seen.sum() + 2)
        seen += PSEUDO_SAMPLES * torch.where(stays, stay, (1 - stay) / (width[true] - 1).clamp(min=1))
        leak = float(outside) / max(1 - support.nnz / count**2, 1 / count)
        values = seen / true.bincount(seen)[true]
        return Transition(support, values, min(max(leak, LEAST_LEAK), MOST_LEAK))


def _summed(cells: Tensor, votes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The cells that have votes, in ascending order, and the sum of each."""
    if size > CELLS_A_VOTE * len(cells):
        keys, place = cells.unique(return_inverse=True)
        return keys, place.bincount(votes)
    sums = cells.bincount(votes)
    keys = torch.from_numpy(np.flatnonzero(sums.numpy() > 0))  # several times as fast as torch's
    return keys, sums[keys]


def lookup(keys: Tensor, values: Tensor, wanted: Tensor) -> Tensor:
    """0 for what is not among the ascending `keys`."""
    found = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return values[found].where(keys[found] == wanted, 0)
