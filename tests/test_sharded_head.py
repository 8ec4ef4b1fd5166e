"""A head split over two and three gloo processes on loopback, against one process."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from kit import masks
from kit.compare import assert_same_bits
from kit.errors import raises_naming
from kit.ranks import end_rank, run_ranks
from kit.training import learned

import masking_fast as mf
from masking_fast._base import chunks

pytestmark = pytest.mark.skipif(not dist.is_gloo_available(), reason="torch was built without gloo")

WIDTH, MASK = 5, masks.scattered_groups(13, 3)
COUNTS = {2: [7, 4], 3: [6, 0, 5]}
CASES = {
    "mean": (MASK, {}),
    "weighted, with no bias": (MASK, {"weight": torch.linspace(0.5, 2, 13), "bias": False}),
    "each row": (
        MASK,
        {"reduction": "none", "structure_weight": 0.1, "support": MASK | mf.Mask.column(13, [2])},
    ),
    "a rank with no class": (mf.Mask.tridiagonal(4), {"reduction": "sum"}),
}


def batch(classes, seed):
    generator = torch.Generator().manual_seed(seed)
    target = torch.randint(classes, (11,), generator=generator).index_fill(0, torch.tensor(2), -100)
    return 6 * torch.randn(11, WIDTH, generator=generator), target


def scaled(loss, rank):
    """Each rank, and each row, has an grad_output of its own."""
    return (loss * torch.linspace(1, 2, loss.numel()).view_as(loss)).sum() * (rank + 1)


def train_sharded(module, rank, counts):
    optimiser, seen = torch.optim.SGD(module.parameters(), 0.01, momentum=0.9, foreach=True), []
    for seed in range(2):
        features, target = (part.split(counts)[rank] for part in batch(module.mask.num_classes, seed))
        features = features.clone().requires_grad_()
        optimiser.zero_grad()
        scaled(loss := module(features, target), rank).backward()
        optimiser.step()
        seen += [loss.detach(), features.grad]
    return [*seen, *module.topk(features, 3)], module.to_linear().state_dict(), learned(module)


def train_alone(mask, options, start, counts):
    """What DDP would do with a whole head on each rank."""
    linear = torch.nn.Linear(WIDTH, mask.num_classes, "bias" in start)
    linear.load_state_dict(start)
    options = {name: value for name, value in options.items() if name != "bias"}
    criterion, optimiser = (
        mf.MaskingLoss(mask, **options),
        torch.optim.SGD(linear.parameters(), 0.01, momentum=0.9),
    )
    seen = [[] for _ in counts]
    for seed in range(2):
        features, target = batch(mask.num_classes, seed)
        optimiser.zero_grad()
        for rank, (rows, labels) in enumerate(zip(features.split(counts), target.split(counts), strict=True)):
            rows = rows.clone().requires_grad_()
            (scaled(loss := criterion.eval()(linear(rows), labels), rank) / len(counts)).backward()
            seen[rank] += [loss.detach(), rows.grad * len(counts)]
        criterion.train()(linear(features).detach().requires_grad_(), target).sum().backward()
        optimiser.step()
    for own, rows in zip(seen, features.split(counts), strict=True):
        own += linear(rows).detach().softmax(1).topk(3)
    return [(own, linear.state_dict(), learned(criterion)) for own in seen]


def step_with_checked(module, rows=slice(None)):
    """The second step's losses and gradient, and the counts of the checked rows."""
    for seed in range(2):
        features, target = (part[rows] for part in batch(MASK.num_classes, seed))
        checked = batch(MASK.num_classes, 5)[1].where(torch.arange(11) % 2 == 0, -100)[rows]
        (loss := module(features.requires_grad_(), target, checked)).sum().backward()
    return loss.detach(), features.grad, module.checked


def numbers_exchanged(mesh, classes):
    module = mf.ShardedLinearMaskingLoss(
        WIDTH, mf.Mask.tridiagonal(classes) | mf.Mask.column(classes, [19]), mesh
    )
    features, target = batch(10, 0)
    with torch.profiler.profile(record_shapes=True) as seen:
        module(features.requires_grad_(), target).backward()
    sizes = [event.input_shapes[0] for event in seen.events() if event.name.startswith("gloo:")]
    return sum(torch.Size(size).numel() for size in sizes)


def run_rank(rank, world, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store-{world}"), world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timedelta(seconds=120))
    mesh, results = dist.init_device_mesh("cpu", (world,)), {}
    torch.manual_seed(0)
    for name, (mask, options) in CASES.items():
        module = mf.ShardedLinearMaskingLoss(WIDTH, mask, mesh, **options)
        with mock.patch.object(chunks, "most_rows", return_value=4):
            results[name] = module.to_linear().state_dict(), train_sharded(module, rank, COUNTS[world])
        if name == "mean" and world == 3:
            dcp.save(module.state_dict(), checkpoint_id=folder / "checkpoint")

    module = mf.ShardedLinearMaskingLoss(WIDTH, MASK, mesh, reduction="none")
    own = torch.arange(11).split(COUNTS[world])[rank]
    results["checked"] = module.to_linear().state_dict(), own, step_with_checked(module, own)

    module = mf.ShardedLinearMaskingLoss(WIDTH, MASK, mesh)
    dcp.load(state := module.state_dict(), checkpoint_id=folder / "checkpoint")
    module.load_state_dict(state)
    results["reopened"] = module.to_linear().state_dict(), learned(module)
    results["exchanged"] = [numbers_exchanged(mesh, classes) for classes in (200, 10_000)]
    features, target = batch(13, rank)
    with torch.autocast("cpu"):
        results["autocast"] = [module(features, target).detach()]
    results["autocast"].append(module(features, target).detach())
    with raises_naming(IndexError, "target", "13"):  # on every rank, so that none is left waiting
        module(features, target.fill_(13 * (rank == 1)))
    with raises_naming(ValueError, "target", "class numbers"):
        module(features, torch.zeros(11, 13))
    with raises_naming(ValueError, "label_smoothing", "0.1"):
        mf.ShardedLinearMaskingLoss(WIDTH, MASK, mesh, label_smoothing=0.1)
    with raises_naming(ValueError, "mask", "rank 1"):
        mf.ShardedLinearMaskingLoss(WIDTH, mf.Mask.column(13, [int(rank == 1)]), mesh)
    torch.save(results, folder / f"{world}-{rank}.pt")
    end_rank()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for world in (3, 2):
        run_ranks(run_rank, world, world, folder)
    return folder


@pytest.fixture(params=COUNTS)
def ranks(request, folder):
    return [torch.load(folder / f"{request.param}-{rank}.pt") for rank in range(request.param)]


@pytest.mark.parametrize("case", CASES)
def test_losses_gradients_predictions_and_learning_are_those_of_one_process(ranks, case):
    start = ranks[0][case][0]
    assert len(start["weight"].unique()) == start["weight"].numel()  # though the ranks were seeded alike
    for results, expected in zip(ranks, train_alone(*CASES[case], start, COUNTS[len(ranks)]), strict=True):
        torch.testing.assert_close(results[case][1], expected, rtol=1e-4, atol=1e-5, equal_nan=True)
        assert_same_bits(results[case][1][1:], ranks[0][case][1][1:])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_of_three_ranks_reopens_on_two_and_on_none(ranks, folder):
    saved = torch.load(folder / "3-0.pt")["mean"][1][1:]
    assert_same_bits(ranks[-1]["reopened"], saved)
    whole = mf.LinearMaskingLoss(WIDTH, MASK)
    dcp.load(state := whole.state_dict(), checkpoint_id=folder / "checkpoint", no_dist=True)
    whole.load_state_dict(state)
    assert_same_bits((whole.linear.state_dict(), learned(whole)), saved)


def test_what_ranks_exchange_does_not_grow_with_the_classes(ranks):
    few, many = ranks[0]["exchanged"]
    assert 0 < few == many <= 11 * len(ranks) * (2 * WIDTH + 2 * 3 + 4)


def test_autocast(ranks):
    torch.testing.assert_close(*ranks[0]["autocast"], rtol=0.02, atol=0)


def test_checked_labels_give_what_one_process_gives(ranks):
    for results in ranks:
        start, own, found = results["checked"]
        whole = mf.LinearMaskingLoss(WIDTH, MASK, reduction="none")
        whole.linear.load_state_dict(start)
        loss, gradient, counts = step_with_checked(whole)
        torch.testing.assert_close(found, (loss[own], gradient[own], counts), rtol=1e-4, atol=1e-5)
