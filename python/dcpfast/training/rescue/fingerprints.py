"""Evidence that tensors are as they were, without a copy of them.

A version counter is not enough: casts, swaps and writes through `.data` leave it alone. So a
fingerprint also has each tensor's dtype, shape and address, and a fixed sample of its bytes.
"""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from dcpfast import _compat, _native
from dcpfast._compat import DTensor
from dcpfast._compat import training as compat
from dcpfast._compat.dtensor import local_tensor
from dcpfast._tensors import arrays, kinds
from dcpfast._tensors.samples import Sampler, Samples
from dcpfast.errors import CheckpointError
from dcpfast.training.state.user_state import SCALARS

_PLAIN = frozenset(kinds.PLAIN_TYPES)
_ADDRESS, _SIZE = torch.Tensor.data_ptr, operator.attrgetter("nbytes")


class _Layout(NamedTuple):
    address: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    device: torch.device
    host_bytes: int
    """From its first element to the end of its last, or 0 if it is not in host memory."""


class Fingerprint(NamedTuple):
    layouts: list[_Layout]
    versions: int
    others: list[Any]
    """What was not a tensor."""
    host_sample: bytes
    device_samples: Samples
    """They stay on their devices, so that taking them makes the host wait for nothing."""
    spares: Samples
    """Room for those of a later look, since a rescue allocates nothing on a device."""


class Fingerprinter:
    """Fingerprints the same values again and again. It keeps none of them alive.

    Only the addresses, sizes and versions are read each time. The rest of a tensor's layout is read
    when its address or its size is new, so a change of that rest alone shows as a mismatch with the
    fingerprint of a new Fingerprinter.
    """

    def __init__(self, holds_memory: bool = False) -> None:
        """`holds_memory` is for a thread that does not own the tensors, so they may be freed."""
        self._holds_memory = holds_memory
        self._places: tuple[list[int], list[int]] = ([], [])
        self._layouts: list[_Layout] = []
        self._spans = _native.Spans([])
        self._on_devices: list[int] = []
        self._sampler = Sampler([])
        self._spares: Samples | None = None

    def take(self, values: list[Any]) -> Fingerprint:
        """`values` are tensors of any kind, plain values, or containers of both."""
        on_devices, found = self._on_host(values)
        samples = self._sampler.take(on_devices)
        if self._spares is None:
            self._spares = [*map(torch.empty_like, samples)]
        return found._replace(device_samples=samples, spares=self._spares)

    def matches(self, values: list[Any], taken: Fingerprint) -> bool:
        """The host waits for the current streams."""
        try:
            on_devices, found = self._on_host(values)
        except CheckpointError:
            # A tensor's memory has been freed.
            return False
        if found != taken._replace(device_samples=[], spares=[]):
            return False
        samples, read = self._sampler.take(on_devices, taken.spares), self._sampler.bytes_by_array
        return read(samples) == read(taken.device_samples)

    def _on_host(self, values: list[Any]) -> tuple[list[torch.Tensor], Fingerprint]:
        """Returns the arrays that are on devices, and a fingerprint without their samples."""
        try:
            return self._of(_Parts(values, trusts_plain_types=True))
        except RuntimeError:
            # A sparse tensor has no address, and an inference tensor no version.
            return self._of(_Parts(values, trusts_plain_types=False))

    def _of(self, parts: "_Parts") -> tuple[list[torch.Tensor], Fingerprint]:
        tensors = [it.detach() for it in parts.arrays] if self._holds_memory else parts.arrays
        places = [*map(_ADDRESS, tensors)], [*map(_SIZE, tensors)]
        if places != self._places:
            self._describe(tensors, places)
        versions, sample = compat.versions(parts.versioned), self._spans.sample()
        found = Fingerprint(self._layouts, versions, parts.others, sample, [], [])
        return [*map(tensors.__getitem__, self._on_devices)], found

    def _describe(self, tensors: list[torch.Tensor], places: tuple[list[int], list[int]]) -> None:
        same = map(operator.eq, zip(*places, strict=True), zip(*self._places, strict=True))
        kept = {n: self._layouts[n] for n, is_same in enumerate(same) if is_same}
        layouts = [kept.get(n) or _layout_of(tensor) for n, tensor in enumerate(tensors)]
        self._spans = _native.Spans([(it.address, it.host_bytes) for it in layouts])
        self._on_devices = [
            n
            for n, (layout, size) in enumerate(zip(layouts, places[1], strict=True))
            if size and not layout.host_bytes and layout.device.type != "meta"
        ]
        self._sampler, self._spares = Sampler([tensors[n] for n in self._on_devices]), None
        self._places, self._layouts = places, layouts


def _layout_of(array: torch.Tensor) -> _Layout:
    if not array.is_meta:
        arrays.checked_storage(array, "")
    host_bytes = arrays.span(array) * array.itemsize if is_in_host_memory(array) else 0
    strides = array.stride()
    return _Layout(array.data_ptr(), array.dtype, array.shape, strides, array.device, host_bytes)


def is_in_host_memory(array: torch.Tensor) -> bool:
    return array.is_cpu


class _Parts:
    """Takes values apart.

    Attributes:
        arrays: The plain tensors that hold their bits.
        versioned: The tensors whose version counters count their changes.
    """

    def __init__(self, values: list[Any], trusts_plain_types: bool) -> None:
        self.arrays: list[torch.Tensor] = []
        self.versioned: list[torch.Tensor] = []
        self.others: list[Any] = []
        self._plain = _PLAIN if trusts_plain_types else frozenset()
        self._add_all(values)

    def _add_all(self, values: list[Any]) -> None:
        types = set(map(type, values))
        if DTensor in types and self._plain:
            self.versioned += [it for it in values if type(it) is DTensor]
            values = [local_tensor(it) if type(it) is DTensor else it for it in values]
            types = set(map(type, values))
        plain = values if types <= self._plain else [it for it in values if type(it) in self._plain]
        self.arrays += plain
        self.versioned += plain
        for value in values if plain is not values else ():
            if type(value) not in self._plain:
                self._add(value)

    def _add(self, value: Any) -> None:
        if type(value) in SCALARS:
            self.others.append(repr(value))
        elif isinstance(value, torch.Tensor):
            leaves = kinds.leaves(value)
            self.versioned += (it for it in (value, *leaves) if not it.is_inference())
            self.arrays += (array for leaf in leaves for array in _arrays_of(leaf))
        elif isinstance(value, Mapping | list | tuple):
            self._add_all([*value.values()] if isinstance(value, Mapping) else [*value])
        else:
            self.others.append(id(value))


def _arrays_of(leaf: torch.Tensor) -> list[torch.Tensor]:
    if leaf.layout is not torch.strided:
        return [compat.sparse_values(leaf)]
    if type(leaf) in _PLAIN or not _compat.has_own_operators(leaf):
        return [leaf if type(leaf) in _PLAIN else leaf.as_subclass(torch.Tensor)]
    inner = [it for it in vars(leaf).values() if isinstance(it, torch.Tensor)]
    if not inner:
        raise CheckpointError(f"a {type(leaf).__name__} does not show where its memory is")
    return [array for it in inner for part in kinds.leaves(it) for array in _arrays_of(part)]
