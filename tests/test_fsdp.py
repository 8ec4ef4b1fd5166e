"""FSDP, FSDP2 and their checkpoints on two gloo processes, against DDP in the same processes."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from kit.compare import assert_same_bits
from kit.ranks import end_rank, run_ranks
from kit.training import noisy_batch, samples_seen, snapshot, step, true_transition
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import masking_fast as mf

pytestmark = pytest.mark.skipif(not dist.is_gloo_available(), reason="torch was built without gloo")

MASK, STEPS, ROWS, MANY = mf.Mask.tridiagonal(6), 4, 16, 70_000  # float16 ends at 65,504
CPU = torch.device("cpu")


def batches():
    seeds = range(dist.get_rank(), 2 * STEPS, 2)
    return [noisy_batch(true_transition(MASK), ROWS, seed=seed) for seed in seeds]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 6))


class Classifier(nn.Module):
    def __init__(self, mask=MASK):
        super().__init__()
        self.body = network()
        self.criterion = mf.LinearMaskingLoss(6, mask, weight=torch.arange(1.0, 7, device=CPU))

    def forward(self, inputs, target):
        return self.criterion(self.body(inputs), target)


def train(model, loss_of=None):
    optimiser = torch.optim.SGD(model.parameters(), 0.5)
    for number, (inputs, target) in enumerate(batches()):
        optimiser.zero_grad()
        (
            loss_of(model(inputs), target, inputs, (number + 1) / STEPS) if loss_of else model(inputs, target)
        ).backward()
        optimiser.step()
    return model


def whole(model):
    return {name: getattr(x, "full_tensor", x.clone)() for name, x in model.state_dict().items()}


def shard(model, inner, **policy):
    mesh, policy = init_device_mesh("cpu", (2,)), fsdp.MixedPrecisionPolicy(**policy)
    for module in (inner, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def experienced():
    """A classifier whose count of samples no float16 can hold."""
    model, seasoned = Classifier(), mf.MaskingLoss(MASK, sync=False)
    step(seasoned, *noisy_batch(true_transition(MASK)))
    seasoned.counts[-1] = MANY
    model.criterion.load_state_dict(seasoned.state_dict(), strict=False)
    return model


def with_16_bit_buffers(dtype):
    """A run from a loaded state, which is then saved, loaded into a new wrapper, and continued."""

    def wrapped(model):
        precision = fsdp.MixedPrecision(buffer_dtype=dtype)
        return fsdp.FullyShardedDataParallel(model, device_id=CPU, mixed_precision=precision)

    resumed = wrapped(Classifier())
    resumed.load_state_dict(train(wrapped(experienced())).state_dict())
    return train(resumed).state_dict()


def from_the_meta_device():
    with torch.device("meta"):
        model = Classifier()
    shard(model, model.criterion).to_empty(device=CPU)
    for weight, start in zip(model.parameters(), Classifier().parameters(), strict=True):
        weight.detach().to_local().copy_(start.detach().chunk(2)[dist.get_rank()])
    return train(model)


def checkpoints(trained, folder):
    dcp.save(get_model_state_dict(trained), checkpoint_id=folder)
    resumed, in_place, other = Classifier(), Classifier(), Classifier(mf.Mask.column(6, [2]))
    state = get_model_state_dict(shard(resumed, resumed.criterion))
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(resumed, state)
    dcp.load(in_place.state_dict(), checkpoint_id=folder)

    other.criterion.weight.fill_(1)
    before, state = snapshot(other.criterion), other.state_dict()
    dcp.load(state, checkpoint_id=folder)
    with pytest.raises(ValueError, match="another mask"):
        other.load_state_dict(state)
    own = [
        {name: x for name, x in state.items() if "linear" not in name}
        for state in (before, snapshot(other.criterion))
    ]
    return {"resumed": whole(resumed), "in place": whole(in_place), "refused": own}


def with_a_teacher(wrap):
    model = network()
    criterion = mf.MaskingPlus(model, MASK)
    train(wrap(model), criterion)
    return whole(model), criterion.state_dict()


def refusals():
    with pytest.raises(ValueError, match="make MaskingPlus before"):
        mf.MaskingPlus(shard(model := network(), model[0]), MASK)
    with pytest.raises(ValueError, match="use fully_shard"):
        with_a_teacher(lambda model: fsdp.FullyShardedDataParallel(model, device_id=CPU))
    holder = nn.Linear(6, 6)
    holder.criterion = mf.MaskingPlus(holder, MASK)
    with pytest.raises(ValueError, match="keep MaskingPlus outside"):
        train(fsdp.fully_shard(holder, mesh=init_device_mesh("cpu", (2,))), holder.criterion)


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    sharded = from_the_meta_device()
    results = {
        "DDP, from a state": whole(train(train(DistributedDataParallel(experienced()))).module),
        torch.float16: with_16_bit_buffers(torch.float16),
        torch.bfloat16: with_16_bit_buffers(torch.bfloat16),
        "DDP": whole(train(DistributedDataParallel(Classifier())).module),
        "FSDP2": whole(sharded),
        "teacher, DDP": with_a_teacher(DistributedDataParallel),
        "teacher, FSDP2": with_a_teacher(lambda model: shard(model, model[0])),
        "teacher, bfloat16": with_a_teacher(lambda model: shard(model, model[0], param_dtype=torch.bfloat16)),
    } | checkpoints(sharded, folder / "checkpoint")
    refusals()
    torch.save(results, folder / f"{rank}.pt")
    end_rank()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(run_rank, 2, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_fsdp_with_16_bit_buffers_loses_nothing(ranks, dtype):
    for results in ranks:
        torch.testing.assert_close(results[dtype], results["DDP, from a state"], check_dtype=False)
        counts = {name: results[dtype][f"criterion.{name}"] for name in ("counts", "evidence")}
        assert samples_seen(counts) == MANY + 2 * 2 * STEPS * ROWS


def test_fsdp2_from_the_meta_device_trains_as_ddp_does(ranks):
    for results in ranks:
        torch.testing.assert_close(results["FSDP2"], results["DDP"])


@pytest.mark.parametrize("case", ["resumed", "in place"])
def test_a_distributed_checkpoint_opens_whole(ranks, case):
    for results in ranks:
        assert_same_bits(results[case], results["FSDP2"])


def test_a_distributed_checkpoint_of_another_mask_changes_nothing(ranks):
    for results in ranks:
        assert_same_bits(*results["refused"])


def test_the_teacher_follows_a_model_that_fsdp2_has_sharded(ranks):
    for results in ranks:
        torch.testing.assert_close(results["teacher, FSDP2"], results["teacher, DDP"])
        torch.testing.assert_close(
            results["teacher, bfloat16"][0], results["teacher, DDP"][0], atol=0.02, rtol=0
        )
        assert results["teacher, bfloat16"][1]["teacher.model.2.weight"].dtype == torch.float32
