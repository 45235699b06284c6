"""Puts loaded values into the entries of `state` and `per_rank`."""

import collections
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from dcpfast._tensors import arrays, kinds, wrappers
from dcpfast.training.state.user_state import SCALARS, is_stateful, statefuls


class Restorer:
    """Gives entries their saved values in place where it can, since others may refer to them."""

    def __init__(self, loaded: Iterable[torch.Tensor], load: Callable[[Any, Any], None]) -> None:
        """An entry that views one of the `loaded` tensors is replaced, and not written through.

        `load` gives a Stateful its state.
        """
        self._load = load
        self._off_limits = {address for tensor in loaded for address in kinds.addresses(tensor)}
        # Two entries may start out as one object, or as views of one tensor.
        self._refilled: dict[int, Any] = {}
        self._written: dict[int, list[range]] = collections.defaultdict(list)

    def restored(self, entry: Any, saved: Any) -> Any:
        """The entry's new value."""
        if type(entry) in SCALARS:
            return saved
        if is_stateful(entry):
            self._load(entry, saved)
            return entry
        if isinstance(entry, torch.Tensor):
            return entry if self._fill(entry, saved) else saved
        # The containers around a Stateful were saved as plain ones.
        is_alike = type(entry) is type(saved) or bool(statefuls(entry))
        is_free = is_alike and id(entry) not in self._refilled
        self._refilled[id(entry)] = entry
        if isinstance(entry, dict) and isinstance(saved, dict):
            items = [(key, self.restored(entry.get(key), inner)) for key, inner in saved.items()]
            target = entry if is_free else saved
            target.clear()
            for key, inner in items:
                target[key] = inner
            return target
        if isinstance(entry, list | tuple) and isinstance(saved, list | tuple):
            parts = list(map(self.restored, itertools.chain(entry, itertools.repeat(None)), saved))
            if is_free and isinstance(entry, list):
                entry[:] = parts
                return entry
            like = entry if is_alike else saved
            return getattr(like, "_make", type(like))(parts)
        if is_free and isinstance(entry, set):
            entry.clear()
            entry.update(saved)
            return entry
        return saved

    def _fill(self, entry: torch.Tensor, saved: Any) -> bool:
        if not isinstance(saved, torch.Tensor) or _kind(entry) != _kind(saved):
            return False
        pairs = list(zip(kinds.local_tensors(entry), kinds.local_tensors(saved), strict=True))
        if id(entry) in self._refilled or not all(_can_take(*pair) for pair in pairs):
            return False
        if not all(map(self._claim, kinds.leaves(entry))):
            return False
        self._refilled[id(entry)] = entry
        for target, source in pairs:
            with torch.inference_mode(target.is_inference()), torch.no_grad():
                if kinds.is_wrapper(target):
                    wrappers.assign("", target, source)
                else:
                    target.copy_(source)
        return True

    def _claim(self, tensor: torch.Tensor) -> bool:
        """Whether writing to it changes nothing that has been loaded, nor one element twice."""
        if tensor.is_meta:
            return False
        if not kinds.is_array(tensor) or not tensor.numel():
            return True
        start, storage = tensor.data_ptr(), tensor.untyped_storage().data_ptr()
        span = range(start, start + arrays.span(tensor) * tensor.itemsize)
        if (
            storage in self._off_limits
            or len(span) < tensor.nbytes
            or any(span.start < o.stop and o.start < span.stop for o in self._written[storage])
        ):
            return False
        self._written[storage].append(span)
        return True


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.layout, kinds.is_distributed(tensor)


def _can_take(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether a copy makes `target` what was saved, in its class and its bits."""
    if kinds.is_wrapper(target):
        return wrappers.are_alike(target, source)
    # The other sparse layouts cannot change their number of elements, nor a quantizer its scheme.
    can_change = target.layout in (torch.strided, torch.sparse_coo) and not target.is_quantized
    return can_change and type(source) in (torch.Tensor, type(target))
