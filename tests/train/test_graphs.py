"""Passes that are replayed as CUDA graphs."""

import pytest
import torch
from kit.trainer import in_memory, loader

from masking_fast.train import graphs
from masking_fast.train.experiment import Experiment
from masking_fast.train.methods import method_class, method_names
from masking_fast.train.methods.noisy import Noisy
from masking_fast.train.settings import Settings
from masking_fast.train.weights import serialise_classifier

CAPTURABLE = [name for name in method_names() if method_class(name).capturable]


def test_a_method_with_a_loss_of_its_own_is_not_replayed_unless_it_says_so():
    class Counting(Noisy):
        def forward(self, logits, labels):
            return logits.sum()

    class Renamed(Noisy):
        pass

    assert (Counting.capturable, Renamed.capturable) == (False, True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", CAPTURABLE)
def test_a_replayed_run_ends_as_an_eager_one(monkeypatch, method):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    settings = Settings(method=method, noise="tridiagonal", model="small-cnn", epochs=2, batch_size=16)
    replay, replays, results = torch.cuda.CUDAGraph.replay, [], []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    for warm_up in (2, 100):
        monkeypatch.setattr(graphs, "WARM_UP", warm_up)
        experiment = Experiment(in_memory(), settings)
        start = serialise_classifier(experiment.model, experiment.card)
        results.append(experiment.run(loader(), noisy_model=start))
    replayed, eager = results
    assert len(replays) >= 12
    torch.testing.assert_close(replayed.model.state_dict(), eager.model.state_dict(), atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(replayed.transition.values, eager.transition.values, atol=1e-3, rtol=0)
