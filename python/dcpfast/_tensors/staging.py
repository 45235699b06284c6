"""Takes the snapshot that `dcp.async_save` writes while training goes on."""

import collections
import copy
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from dcpfast import _compat
from dcpfast._tensors import arrays, kinds
from dcpfast._tensors.devices import Copies

_Kind = tuple[torch.dtype, torch.Size]


class _Buffer(NamedTuple):
    tensor: torch.Tensor
    users_when_free: int

    def is_free(self) -> bool:
        return _compat.storage_users(self.tensor) <= self.users_when_free


class Stager:
    """Host buffers for snapshots. DCP does not say when a save has ended, so a buffer is used
    again only once every tensor that viewed it has died."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # The process executor pickles the writer, and has no use for the buffers.
        return Stager, ()

    def release(self) -> None:
        self._buffers = []

    def stage(self, state: Mapping[str, Any]) -> dict[str, Any]:
        free: dict[_Kind, list[_Buffer]] = collections.defaultdict(list)
        busy = []
        for buffer in self._buffers:
            if buffer.is_free():
                free[buffer.tensor.dtype, buffer.tensor.shape].append(buffer)
            else:
                busy.append(buffer)
        self._buffers = busy
        snapshot = _Snapshot(free, self._buffers)
        try:
            return {key: snapshot.of(value, str(key)) for key, value in state.items()}
        finally:
            snapshot.copies.fence()()


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor)


class _Snapshot:
    def __init__(self, free: dict[_Kind, list[_Buffer]], used: list[_Buffer]) -> None:
        self._free, self._used = free, used
        self._pinned = _compat.accelerator_in_use()
        self.copies = Copies()

    def of(self, value: Any, key: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self._of_tensor(value, key)
        if isinstance(value, Mapping) and (
            _holds_tensors(value) or type(value) is MappingProxyType
        ):
            # DCP flattens any mapping, so only those that are pickled whole need their type.
            kind = type(value) if type(value) is collections.OrderedDict else dict
            return kind((name, self.of(inner, f"{key}.{name}")) for name, inner in value.items())
        if type(value) in (list, tuple):
            return type(value)(self.of(inner, f"{key}.{n}") for n, inner in enumerate(value))
        return copy.deepcopy(value)

    def _of_tensor(self, tensor: torch.Tensor, key: str) -> torch.Tensor:
        if kinds.is_distributed(tensor):
            return _compat.with_local_tensors(tensor, lambda local: self._of_tensor(local, key))
        if kinds.is_wrapper(tensor):
            twin = kinds.with_leaves(tensor, lambda inner: self._of_inner(inner, key))
        else:
            twin = self._of_leaf(kinds.unwrapped(tensor), key)
        # Attributes can say where a shard belongs. Those that the copy has made are its own.
        for name, attribute in vars(tensor).items():
            if not isinstance(attribute, torch.Tensor):
                vars(twin).setdefault(name, attribute)
        return twin

    def _of_leaf(self, leaf: torch.Tensor, key: str) -> torch.Tensor:
        if not kinds.is_array(leaf):
            return kinds.copy_of(leaf) if leaf.is_cpu else leaf.detach().cpu()
        arrays.checked_storage(leaf, key)
        twin = self._buffer_like(leaf)
        self.copies.start(twin, leaf)
        return twin

    def _of_inner(self, leaf: torch.Tensor, key: str) -> torch.Tensor:
        """An inner tensor is saved with its dimensions in their order in memory."""
        if not kinds.is_array(leaf) or leaf.is_contiguous():
            return self._of_leaf(leaf, key)
        order = arrays.memory_order(leaf)
        return self._of_leaf(leaf.permute(order), key).movedim([*range(len(order))], order)

    def _buffer_like(self, array: torch.Tensor) -> torch.Tensor:
        if spares := self._free.get((array.dtype, array.shape)):
            buffer = spares.pop()
        else:
            pinned = self._pinned and not array.is_cpu
            with torch.inference_mode(False):
                new = torch.empty(array.shape, dtype=array.dtype, device="cpu", pin_memory=pinned)
            buffer = _Buffer(new, _compat.storage_users(new))
        self._used.append(buffer)
        return buffer.tensor.detach()
