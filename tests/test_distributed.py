"""Two gloo processes on loopback, each with half of every batch."""

import os
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from kit.compare import assert_same_bits
from kit.ranks import end_rank, run_ranks
from kit.training import learned, noisy_batch, step, true_transition
from torch.nn.parallel import DistributedDataParallel

import masking_fast as mf

pytestmark = pytest.mark.skipif(not dist.is_gloo_available(), reason="torch was built without gloo")

MASK = mf.Mask.tridiagonal(10)
BATCHES = [noisy_batch(true_transition(MASK), seed=seed) for seed in range(4)]
HALVES = [slice(0, 40), slice(40, 64)]
ALL_OR_NOTHING = [slice(0, 64), slice(0, 0)]


class Classifier(torch.nn.Module):
    """A model that holds its criterion, whose buffers DDP then broadcasts."""

    def __init__(self, **options):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(10))
        self.criterion = mf.MaskingLoss(MASK, **options)

    def forward(self, logits, target):
        return self.criterion(logits + self.bias, target)


def train(criterion, rows=slice(None)):
    for logits, target in BATCHES:
        step(criterion, logits[rows], target[rows])
    return criterion


def train_with_checked(rows=slice(None)):
    """Only the first rank's rows are checked. Gives the counts, the transition and the last gradient."""
    criterion = mf.MaskingLoss(MASK, reduction="sum")
    for logits, target in BATCHES:
        checked = logits.argmax(1).where(torch.arange(len(target)) < 30, -100)
        _, gradient = step(partial(criterion, checked=checked[rows]), logits[rows], target[rows])
    return criterion.checked, learned(criterion), gradient


def collectives_in(action):
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    action()
    return count() - before


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    made_before_the_group = mf.MaskingLoss(MASK)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    own_group = [dist.new_group([member]) for member in range(2)][rank]
    rows = HALVES[rank]
    criteria = {
        "synced": train(made_before_the_group, rows),
        "one rank is empty": train(mf.MaskingLoss(MASK), ALL_OR_NOTHING[rank]),
        "inside DDP": train(DistributedDataParallel(Classifier()), rows).module.criterion,
        "not synced": train(mf.MaskingLoss(MASK, sync=False), rows),
        "own group": train(mf.MaskingLoss(MASK, process_group=own_group), rows),
        "not synced, inside DDP": train(
            DistributedDataParallel(Classifier(sync=False)), rows
        ).module.criterion,
        "own group, inside DDP": train(
            DistributedDataParallel(Classifier(process_group=own_group)), rows
        ).module.criterion,
    }
    joining = DistributedDataParallel(Classifier())
    with pytest.raises(RuntimeError, match=r"join\(\).*sync=False"), joining.join():
        train(joining)
    results = {name: learned(criterion) for name, criterion in criteria.items()}
    results["checked"] = train_with_checked(rows)
    results["collectives"] = {
        "learning": collectives_in(lambda: step(mf.MaskingLoss(MASK), *BATCHES[0])),
        "eval": collectives_in(lambda: step(mf.MaskingLoss(MASK).eval(), *BATCHES[0])),
        "forward": collectives_in(lambda: mf.MaskingLoss(MASK)(*BATCHES[0])),
    }
    torch.save(results, folder / f"{rank}.pt")
    end_rank()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(run_rank, 2, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", ["synced", "one rank is empty", "inside DDP"])
def test_ranks_agree_with_each_other_and_with_one_process(ranks, case):
    assert_same_bits(ranks[0][case], ranks[1][case])
    torch.testing.assert_close(ranks[0][case], learned(train(mf.MaskingLoss(MASK))))


def test_one_ranks_checked_rows_serve_all(ranks):
    counts, transition, gradient = train_with_checked()
    for results, rows in zip(ranks, HALVES, strict=True):
        torch.testing.assert_close(results["checked"], (counts, transition, gradient[rows]))


@pytest.mark.parametrize(
    "case", ["not synced", "own group", "not synced, inside DDP", "own group, inside DDP"]
)
def test_ranks_can_learn_apart(ranks, case):
    for results, rows in zip(ranks, HALVES, strict=True):
        torch.testing.assert_close(results[case], learned(train(mf.MaskingLoss(MASK), rows)))


def test_one_collective_per_learning_backward(ranks):
    assert ranks[0]["collectives"] == {"learning": 1, "eval": 0, "forward": 0}
