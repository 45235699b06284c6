"""The names that a model's tensors would have with no wrapper around any module."""

from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dcpfast._native import DATA_PARALLEL, WRAPPERS
from dcpfast.training.state import schema


class PlainNames:
    """From a module's path and a leaf's name to the name with no wrapper."""

    def __init__(self, modules: list[tuple[str, nn.Module]]) -> None:
        self._prefixes: dict[str, str] = {}
        self._parallel = {
            tuple(_parts(prefix))
            for prefix, module in modules
            if isinstance(module, DistributedDataParallel | nn.DataParallel)
        }

    def __call__(self, prefix: str, leaf: str) -> str:
        if prefix not in self._prefixes:
            parts = tuple(_parts(prefix))
            kept = (
                p
                for n, p in enumerate(parts)
                if p != DATA_PARALLEL or parts[:n] not in self._parallel
            )
            self._prefixes[prefix] = ".".join(kept)
        return schema.joined(self._prefixes[prefix], leaf)


def _parts(prefix: str) -> Iterator[str]:
    return (part for part in prefix.split(".") if part and part not in WRAPPERS)


def is_wrapping(module: nn.Module) -> bool:
    is_parallel = isinstance(module, DistributedDataParallel | nn.DataParallel)
    return is_parallel or any(name in WRAPPERS for name, _ in module.named_children())
