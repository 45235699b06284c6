"""What the parts of a rank's load share: the checkpoint, the tensors to fill, the findings."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import empty as empty_dtensor

from dcpfast._compat import DTensor
from dcpfast._compat import training as compat
from dcpfast.errors import NotSupported
from dcpfast.training._load.saved import Saved
from dcpfast.training._ranks import Ranks
from dcpfast.training._state import schema, trees
from dcpfast.training.report import LoadReport

Allocate = Callable[[str, torch.Size, torch.dtype, str | None, Any], torch.Tensor]
"""From a key, the saved shape, dtype and note, and what is there now, to the tensor to fill."""


class LoadContext:
    def __init__(self, saved: Saved, ranks: Ranks) -> None:
        self.saved, self.ranks = saved, ranks
        self.targets: dict[str, torch.Tensor] = {}
        self.report = LoadReport(saved.path)
        self.warnings: list[str] = []
        saved.prefetch([schema.VERSION, schema.WORLD_SIZE, schema.STEP])
        if schema.VERSION in saved.entries:
            _check_version(saved)
        if schema.WORLD_SIZE in saved.entries:
            self.report.saved_world_size = saved.value(schema.WORLD_SIZE)
        if schema.STEP in saved.entries:
            self.report.step = saved.value(schema.STEP)

    @property
    def is_same_world(self) -> bool:
        return self.report.saved_world_size == self.ranks.size

    def own_key(self, key: str) -> str:
        """Where this rank's version is, of something that may have differed between ranks."""
        own = schema.of_rank(self.ranks.rank, key)
        return own if self.is_same_world and self.saved.has(own) else key

    def tree(self, key: str, live: Any, allocate: Allocate | None = None) -> Any:
        """What was saved under `key`. Its tensors are among the targets, and not yet filled."""
        leaves = _Leaves(self.saved, self.targets, allocate or new_tensor)
        return trees.join(self.saved.layout(key, live), key, leaves, live)

    def tree_now(self, key: str) -> Any:
        targets: dict[str, torch.Tensor] = {}
        tree = trees.join(self.saved.layout(key), key, _Leaves(self.saved, targets, new_tensor))
        if targets:
            self.saved.prepare(targets)()
        return tree

    def warn(self, message: str) -> None:
        self.report.notes.append(message)
        self.warnings.append(message)


def _check_version(saved: Saved) -> None:
    if (version := saved.value(schema.VERSION)) != schema.CURRENT_VERSION:
        raise NotSupported(
            f"{saved.path}: its training state has layout version {version!r}, and this release "
            f"reads only version {schema.CURRENT_VERSION}. Upgrade dcpfast",
            str(saved.path),
            schema.VERSION,
        )


@dataclasses.dataclass
class _Leaves:
    saved: Saved
    targets: dict[str, torch.Tensor]
    allocate: Allocate

    def value(self, key: str) -> Any:
        return self.saved.value(key)

    def tensor(self, key: str, note: str | None, live: Any) -> torch.Tensor:
        entry = self.saved.tensor_entry(key)
        if entry is None or not isinstance(entry.dtype, torch.dtype):
            raise NotSupported(f"key {key!r} is not a tensor that this torch can hold", key=key)
        dtype, layout = entry.dtype, entry.layout
        if layout is torch.sparse_coo:
            device = _device_for(note, live)
            tensor = torch.empty(entry.shape, dtype=dtype, layout=layout, device=device)
        else:
            tensor = self.allocate(key, entry.shape, dtype, note, live)
        self.targets.setdefault(key, tensor)
        return tensor


def new_tensor(
    key: str, shape: torch.Size, dtype: torch.dtype, note: str | None, live: Any
) -> torch.Tensor:
    """As it was saved, and placed like `live`. Never `live` itself, which may be an alias."""
    if compat.is_distributed(live) and live.shape == shape:
        return compat.empty_like(live, dtype)
    if isinstance(live, DTensor) and live.dim() == len(shape):
        mesh, placements = live.device_mesh, live.placements
        return empty_dtensor(shape, dtype=dtype, device_mesh=mesh, placements=placements)
    return torch.empty(shape, dtype=dtype, device=_device_for(note, live))


def _device_for(note: str | None, live: Any) -> torch.device:
    if type(live) in (torch.Tensor, torch.nn.Parameter) and not live.is_meta:
        return live.device  # type: ignore[no-any-return]
    return (compat.accelerator() if note else None) or torch.device("cpu")
