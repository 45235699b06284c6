"""The private parts of transformers 5 and of peft. Neither is imported unless a model is theirs."""

import collections
import contextlib
import importlib
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from dcpfast._compat import version_of

_FLAG = "_is_hf_initialized"

Modules = Mapping[str, list[nn.Module]]
"""By their names with no wrapper."""


def _is_pretrained(module: nn.Module) -> bool:
    is_version_5 = "transformers.core_model_loading" in sys.modules
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return is_version_5 and base is not None and isinstance(module, base)


def pretrained_models(modules: Modules) -> dict[str, nn.Module]:
    """Returns those of transformers' models that lie in no other."""
    found = {
        at: module for at, there in modules.items() for module in there if _is_pretrained(module)
    }
    return {at: module for at, module in found.items() if found.keys().isdisjoint(_above(at))}


def _above(name: str) -> Iterator[str]:
    """The names of the modules above, the nearest first."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def active_adapters(root: nn.Module) -> list[str]:
    if not getattr(root, "peft_config", None):
        return []
    # It is a property in peft, and a method in transformers.
    active: Any = getattr(root, "active_adapters", ())
    return list(active() if callable(active) else active)


class Rules:
    """What `from_pretrained` does with the keys of a file."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._loading = importlib.import_module("transformers.core_model_loading")
        mapping = importlib.import_module("transformers.conversion_mapping")
        with _under_own_classes(model):
            self._transforms = mapping.get_model_conversion_mapping(model)

    def targets(
        self, keys: Collection[str], names: Mapping[str, object]
    ) -> dict[str, tuple[str, bool]]:
        """For each key, the name that it goes to, and whether its tensor is changed on the way."""
        loading, prefix = self._loading, self._model.base_model_prefix
        renamings = [
            transform
            for transform in self._transforms
            if isinstance(transform, loading.WeightRenaming)
        ]
        converters = [
            transform
            for transform in self._transforms
            if isinstance(transform, loading.WeightConverter)
        ]
        # These change only a tensor whose shape does not fit, which is an error anyway.
        by_shape = {
            pattern
            for converter in converters
            if all(getattr(operation, "check_dims", False) for operation in converter.operations)
            for pattern in converter.source_patterns
        }
        found = {}
        # Some renamings depend on the keys that came before.
        for key in sorted(keys, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, names)
            if name not in names:
                name, pattern = loading.rename_source_key(key, [], [], prefix, names)
            found[key] = name, pattern is not None and pattern not in by_shape
        return found

    def ignored(self, keys: Collection[str]) -> set[str]:
        report = types.SimpleNamespace(missing_keys=set(), unexpected_keys=set(keys))
        self._model._adjust_missing_and_unexpected_keys(report)
        return set(keys) - set(report.unexpected_keys)

    def ties(self) -> list[list[str]]:
        """The names of each weight that the model's config ties."""
        groups = collections.defaultdict(list)
        for name, first in getattr(self._model, "all_tied_weights_keys", {}).items():
            groups[first].append(name)
        return [[first, *others] for first, others in groups.items()]


@contextlib.contextmanager
def _under_own_classes(root: nn.Module) -> Iterator[None]:
    """FSDP2 gives a module a subclass, for which transformers would find no rules."""
    sharded = [
        (module, type(module))
        for module in root.modules()
        if isinstance(module, FSDPModule) and _is_pretrained(module)
    ]
    try:
        for module, kind in sharded:
            module.__class__ = next(base for base in kind.__mro__[1:] if base is not FSDPModule)
        yield
    finally:
        for module, kind in sharded:
            module.__class__ = kind


def was_loaded(tensor: torch.Tensor) -> bool:
    """Whether `from_pretrained` gave a parameter its values."""
    return hasattr(tensor, _FLAG)


def initialize(modules: Modules, tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Initializes these tensors and no others, as `from_pretrained` does what a file lacks.

    Returns the names of those that it could.
    """
    before = {name: version_of(tensor) for name, tensor in tensors.items()}
    blank, owned = set(map(id, tensors.values())), collections.defaultdict(list)
    for name in tensors:
        owned[name.rpartition(".")[0]].append(name)
    for at, names in owned.items():
        around = [module for name in (at, *_above(at)) for module in modules.get(name, ())]
        depth = next((n for n, module in enumerate(around) if _is_pretrained(module)), None)
        if any(hasattr(module, "adapter_layer_names") for module in around[:depth]):
            _initialize_lora(around, blank)
            continue
        # A class may initialize a tensor as a part of any module above it.
        for module in around[: 0 if depth is None else depth + 1]:
            if any(version_of(tensors[name]) == before[name] for name in names):
                _initialize_within(around[depth or 0], module, blank)
                blank -= {id(tensors[n]) for n in names if version_of(tensors[n]) != before[n]}
    return [name for name, tensor in tensors.items() if version_of(tensor) != before[name]]


def _initialize_within(model: Any, module: nn.Module, blank: set[int]) -> None:
    members = [*module.parameters(), *module.buffers()]
    spared = [
        tensor for tensor in members if id(tensor) not in blank and not hasattr(tensor, _FLAG)
    ]
    guard = importlib.import_module("transformers.initialization").guard_torch_init_functions
    try:
        for tensor in spared:
            setattr(tensor, _FLAG, True)
        with guard():
            model._init_weights(module)
    finally:
        for tensor in spared:
            delattr(tensor, _FLAG)


def _initialize_lora(around: list[Any], blank: set[int]) -> None:
    """Only for the ways of initializing an adapter that need none of the base's weights."""
    layer: Any = next(
        (module for module in around if hasattr(module, "reset_lora_parameters")), None
    )
    configs: Any = next(
        (module.peft_config for module in around if hasattr(module, "peft_config")), {}
    )
    for name, config in configs.items() if layer is not None else ():
        own = {id(weight) for key, weight in layer.named_parameters() if name in key.split(".")}
        how = getattr(config, "init_lora_weights", None)
        if own and own <= blank and how in (True, "gaussian"):
            layer.reset_lora_parameters(name, how)
            blank -= own
