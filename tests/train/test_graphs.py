"""Passes that are replayed as CUDA graphs."""

from dataclasses import replace

import pytest
import torch
from kit.trainer import in_memory, loader

from masking_fast._base.errors import InputError
from masking_fast.backends import rule
from masking_fast.train.experiment import Experiment
from masking_fast.train.loop import Loop
from masking_fast.train.methods import method_class, method_names
from masking_fast.train.methods.noisy import Noisy
from masking_fast.train.settings import Settings
from masking_fast.train.weights import serialise_classifier

CAPTURABLE = [name for name in method_names() if method_class(name).capturable]


def run(settings):
    experiment = Experiment(in_memory(), settings)
    return experiment.run(loader(), noisy_model=serialise_classifier(experiment.model, experiment.card))


def test_a_method_with_a_loss_of_its_own_is_not_replayed_unless_it_says_so():
    class Counting(Noisy):
        def forward(self, logits, labels):
            return logits.sum()

    class Renamed(Noisy):
        pass

    assert (Counting.capturable, Renamed.capturable) == (False, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(("more", "cause"), [({}, "CUDA GPU"), ({"accumulate": 2}, "--accumulate")])
def test_a_graph_that_cannot_be_had_is_refused(more, cause):
    with pytest.raises(InputError, match=cause):
        Experiment(in_memory(), Settings(cuda_graph=True, **more))


@pytest.mark.parametrize("method", CAPTURABLE)
def test_a_capturable_method_takes_its_progress_as_a_tensor(monkeypatch, method):
    settings = Settings(
        method=method, noise="tridiagonal", model="tiny-cnn", epochs=1, batch_size=24, precision="fp32"
    )
    backprop, results = Loop._backprop, []

    def with_a_tensor(loop, views, labels, done, weight):
        return backprop(loop, views, labels, torch.tensor(done, device=labels.device), weight)

    for each in (backprop, with_a_tensor):
        monkeypatch.setattr(Loop, "_backprop", each)
        results.append(run(settings).model.state_dict())
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", CAPTURABLE)
def test_a_replayed_run_ends_as_an_eager_one(monkeypatch, method):
    monkeypatch.setattr(rule, "next_refresh", lambda due, nnz: due + 1)  # As a graph refreshes.
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    settings = Settings(method=method, noise="tridiagonal", model="small-cnn", epochs=2, batch_size=16)
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    replayed, eager = (run(replace(settings, cuda_graph=cuda_graph)) for cuda_graph in (True, False))
    assert len(replays) >= 12
    torch.testing.assert_close(replayed.model.state_dict(), eager.model.state_dict(), atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(replayed.transition.values, eager.transition.values, atol=1e-3, rtol=0)
