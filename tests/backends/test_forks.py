"""A data loader forks its workers after the kernels have started threads, which a fork does not copy."""

import multiprocessing

import pytest
import torch
from kit.backends import threads
from torch.utils.data import DataLoader

import masking_fast as mf


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_workers_can_run_the_ops():
    generator, criterion = torch.Generator().manual_seed(0), mf.MaskingLoss(mf.Mask.tridiagonal(1000))
    logits, target = torch.randn(256, 1000, generator=generator), torch.arange(256)

    def loss(_):
        return criterion(logits, target).item()

    with threads(2):
        expected = loss(None)
        workers = DataLoader(
            range(2), None, num_workers=1, collate_fn=loss, timeout=60, multiprocessing_context="fork"
        )
        assert list(workers) == pytest.approx([expected] * 2)
        assert loss(None) == expected
