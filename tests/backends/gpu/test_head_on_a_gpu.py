"""The fused head at real sizes, on whichever back end serves it. Skipped without a GPU."""

import pytest
import torch
import torch.distributed as dist
from kit import heads

import masking_fast as mf

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MASK, ROWS = mf.Mask.block(70_000, 5), 2100


def batch(width):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(ROWS, width, generator=generator)
    return features.cuda(), torch.randint(MASK.num_classes, (ROWS,), generator=generator).cuda()


def gradients(forward, linear, features, scale=1.0):
    features = features.clone().requires_grad_()
    loss = forward(features)
    found = torch.autograd.grad(scale * loss, [features, *linear.parameters()])
    return [loss.detach(), *(gradient / scale for gradient in found)]


def assert_near(actual, expected, tolerance):
    for ours, truth in zip(actual, expected, strict=True):
        assert (ours - truth).norm() <= tolerance * truth.norm()


@pytest.mark.parametrize(
    ("dtype", "width", "tolerance"),
    [
        (torch.float32, 40, 2e-5),
        (torch.bfloat16, 128, 2e-2),
        (torch.float16, 72, 3e-3),
        (torch.float16, 264, 3e-3),
    ],
    ids=str,
)
def test_under_autocast_and_a_loss_scale(dtype, width, tolerance):
    fused, linear, criterion = (module.cuda() for module in heads.twins(MASK, width))
    features, target = batch(width)
    expected = gradients(lambda x: criterion(linear(x), target), linear, features)
    forward = torch.autocast("cuda", dtype, enabled=dtype != torch.float32)(lambda x: fused(x, target))
    assert_near(gradients(forward, fused.linear, features, 2.0**14), expected, tolerance)
    assert_near([fused.columns], [criterion.columns], tolerance)


def test_a_compiled_head_and_its_likeliest_classes():
    torch.compiler.reset()
    fused, linear, criterion = (module.cuda() for module in heads.twins(MASK, 32))
    features, target = batch(32)
    expected = gradients(lambda x: criterion(linear(x), target), linear, features)
    compiled = torch.compile(fused, fullgraph=True)
    assert_near(gradients(lambda x: compiled(x, target), fused.linear, features), expected, 2e-5)
    assert_near([fused.topk(features, 3).probabilities], [linear(features).softmax(1).topk(3).values], 1e-4)


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield dist.init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


def test_a_sharded_head_on_one_rank(one_rank):
    sharded = mf.ShardedLinearMaskingLoss(16, MASK, one_rank)
    linear, criterion, (features, target) = sharded.to_linear().cuda(), mf.MaskingLoss(MASK), batch(16)
    losses = [sharded(features, target), criterion(linear(features), target)]
    sum(losses).backward()
    assert_near(losses[:1], losses[1:], 1e-5)
    actual = [parameter.grad.full_tensor() for parameter in sharded.parameters()]
    assert_near(actual, [parameter.grad for parameter in linear.parameters()], 1e-4)
    assert_near([sharded.columns], [criterion.columns], 1e-4)
