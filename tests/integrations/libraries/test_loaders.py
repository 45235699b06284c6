"""A `StatefulDataLoader` resumes with the batches and the dropout of the uninterrupted run."""

import dcpfast
import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

BATCHES, EPOCHS = 3, 3
OPTIONS = {
    "in order": dict,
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


class Data:
    def __init__(self):
        sampler = DistributedSampler(range(8), 1, 0)
        self.loaders = {
            "train": StatefulDataLoader(range(8), 2, sampler=sampler),
            "validation": StatefulDataLoader(range(8), 8, shuffle=True),
        }

    def state_dict(self):
        return {name: loader.state_dict() for name, loader in self.loaders.items()}

    def load_state_dict(self, state):
        for name, loader in self.loaders.items():
            loader.load_state_dict(state[name])

    def second_epoch(self):
        self.loaders["train"].sampler.set_epoch(1)
        for loader in self.loaders.values():
            for batch in loader:
                yield batch.tolist(), torch.rand(1).item()


def test_a_save_starts_no_loader(path):
    """Neither the one that has not been used yet, nor the one that has just been resumed."""

    def call(function, data):
        function(path, torch.nn.Identity(), per_rank={"data": data})

    torch.manual_seed(0)
    expected = list(Data().second_epoch())
    torch.manual_seed(0)
    first = next(rest := (data := Data()).second_epoch())
    call(dcpfast.save, data)
    assert [first, *rest] == expected
    for _ in range(2):
        call(dcpfast.load, data := Data())
        call(dcpfast.save, data)
        assert [first, *data.second_epoch()] == expected


def test_a_sampler_that_cannot_be_resumed_gives_a_warning(path):
    def entries():
        return {"loader": StatefulDataLoader(range(8), 2, sampler=RandomSampler(range(8)))}

    next(iter((saved := entries())["loader"]))
    dcpfast.save(path, torch.nn.Identity(), per_rank=saved)
    with pytest.warns(dcpfast.ResumeWarning, match="RandomSampler of 'loader' saves no state"):
        dcpfast.load(path, torch.nn.Identity(), per_rank=entries())


class Counting(StatefulDataLoader):
    epoch = 0

    def state_dict(self):
        return {"epoch": self.epoch, "inner": super().state_dict()}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]
        super().load_state_dict(state["inner"])


def test_a_subclass_that_has_not_started_saves_its_own_state(path):
    loader = Counting(range(8), 2)
    loader.epoch = 3
    next(iter(loader))
    for _ in range(2):
        dcpfast.save(path, torch.nn.Identity(), per_rank={"loader": loader})
        dcpfast.load(
            path, torch.nn.Identity(), per_rank={"loader": (loader := Counting(range(8), 2))}
        )
    assert (loader.epoch, next(iter(loader)).tolist()) == (3, [2, 3])
