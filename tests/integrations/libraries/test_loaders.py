"""A `StatefulDataLoader` resumes with the batches and the dropout of the uninterrupted run."""

import dcpfast
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

BATCHES, EPOCHS = 3, 3
OPTIONS = {
    "in order": lambda: {},
    "shuffled": lambda: {"shuffle": True},
    "workers": lambda: {"shuffle": True, "num_workers": 2},
    "persistent": lambda: {"shuffle": True, "num_workers": 2, "persistent_workers": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
}


def run(root, options, seed, stop=None):
    """The manual's loop. Returns what each step saw."""
    torch.manual_seed(seed)
    loader, seen = StatefulDataLoader(range(2 * BATCHES), 2, **options()), []
    checkpointer = dcpfast.Checkpointer(root, torch.nn.Identity(), per_rank={"loader": loader})
    step = checkpointer.resume()
    with checkpointer:
        while step < BATCHES * EPOCHS:
            for batch in loader:
                seen.append((batch.tolist(), torch.rand(1).item()))
                step += 1
                checkpointer.step()
                if step == stop:
                    checkpointer.save()
                    return seen
    return seen


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("stops", [[1], [BATCHES], [BATCHES + 1, BATCHES + 2]], ids=str)
def test_wherever_in_an_epoch_it_stops(tmp_path, options, stops):
    parts = [run(tmp_path / "run", options, seed, stop) for seed, stop in enumerate([*stops, None])]
    assert [step for part in parts for step in part] == run(tmp_path / "whole", options, 0)
