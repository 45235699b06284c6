"""Gives each replicated tensor of a snapshot one owner, so that only that rank stages it."""

import dataclasses

from dcpfast._io.ranks import Ranks
from dcpfast._tensors import kinds
from dcpfast.training.load import rings
from dcpfast.training.load.rings import Seats
from dcpfast.training.save import replicas
from dcpfast.training.save.agreement import find_diverged
from dcpfast.training.save.snapshot import Elsewhere, Snapshot
from dcpfast.training.state.trees import Tree

# Comparing replicas makes the host wait for the device, which a smaller saving is not worth.
_LEAST_PART = 1 / 8


class Replicated:
    """The weights and the optimizer state of a live snapshot that other ranks may hold too."""

    def __init__(self, snapshot: Snapshot, ranks: Ranks) -> None:
        self._snapshot, self._ranks = snapshot, ranks
        found = replicas.replicated_in(snapshot, ranks.size) if ranks.size > 1 else ()
        self._sets = rings.sets_of(
            ((name, path), path is None, tensor)
            for name, path, tensor in found
            if all(map(kinds.is_array, kinds.leaves(tensor)))
        )
        size = sum(it.size for members in self._sets.values() for it in members)
        if size and size < _LEAST_PART * _size_of_weights(snapshot):
            self._sets = {}

    def digests(self) -> list[bytes]:
        return [*self._sets]

    def own_snapshot(self, seats: Seats) -> Snapshot:
        """A collective. Replicas that differ are found first, since each rank must stage those."""
        snapshot = self._snapshot
        diverged = find_diverged(snapshot, self._ranks)
        weights = dict(snapshot.weights)
        states = {n: Tree(dict(it.leaves), it.layout) for n, it in snapshot.optimizer_state.items()}
        for digest, seat in seats.items():
            equal = [it for it in self._sets[digest] if it.label[0] not in diverged]
            shares = rings.divided(equal, seat.size)
            del shares[seat.position]
            for held in (it for share in shares for it in share):
                name, path = held.label
                if path is None:
                    weights[name] = Elsewhere.of(held.tensor)
                else:
                    states[name].leaves[path] = Elsewhere.of(held.tensor)
        return dataclasses.replace(
            snapshot, weights=weights, optimizer_state=states, diverged=diverged
        )


def _size_of_weights(snapshot: Snapshot) -> int:
    leaves = (leaf for weight in snapshot.weights.values() for leaf in kinds.leaves(weight))
    return sum(leaf.nbytes for leaf in leaves if kinds.is_array(leaf))
