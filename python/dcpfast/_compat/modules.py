"""The private parts of how an `nn.Module` loads a state dict."""

import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn


def has_custom_loading(module: nn.Module) -> bool:
    """Whether the module has a say in the keys that it loads. torch's wrappers have none."""
    hooks = vars(module).get("_load_state_dict_pre_hooks", {}).values()
    method = type(module)._load_from_state_dict
    return _has_foreign(hooks if method is nn.Module._load_from_state_dict else [*hooks, method])


def has_load_post_hooks(module: nn.Module) -> bool:
    """Such a hook can excuse missing and unexpected keys."""
    return _has_foreign(vars(module).get("_load_state_dict_post_hooks", {}).values())


def _has_foreign(functions: Iterable[Any]) -> bool:
    origins = (str(getattr(it, "__module__", "")) for it in functions)
    return not all(origin.startswith("torch.distributed.") for origin in origins)


class Twins:
    """Shallow copies of modules, whose load hooks are bound to the copies."""

    def __init__(self, tensors: dict[int, dict[str, torch.Tensor]]) -> None:
        """`tensors` has the parameters and buffers of each copy, by the id of its original."""
        self._tensors = tensors
        self._made: dict[int, nn.Module] = {}

    def of(self, module: nn.Module) -> nn.Module:
        if id(module) in self._made:
            return self._made[id(module)]
        twin = self._made[id(module)] = object.__new__(type(module))
        own, tables = self._tensors.get(id(module), {}), vars(twin)
        tables.update({name: it for name, it in vars(module).items() if name not in own})
        buffers = dict(module._buffers.items())
        tables["_buffers"] = {name: own.get(name, it) for name, it in buffers.items()}
        tables["_parameters"] = dict.fromkeys(dict(module._parameters.items())) | {
            name: nn.Parameter(it, requires_grad=False)
            for name, it in own.items()
            if name not in buffers
        }
        tables["_non_persistent_buffers_set"] = set(tables.get("_non_persistent_buffers_set", ()))
        tables["_modules"] = {
            name: None if it is None else self.of(it) for name, it in module._modules.items()
        }
        hooks = tables.get("_load_state_dict_pre_hooks", {})
        tables["_load_state_dict_pre_hooks"] = {
            key: _rebound(hook, module, twin) for key, hook in hooks.items()
        }
        return twin


def _rebound(hook: Any, module: nn.Module, twin: nn.Module) -> Any:
    function = getattr(hook, "hook", hook)
    if getattr(function, "__self__", None) is module:
        function = types.MethodType(function.__func__, twin)
    return types.MethodType(function, twin) if getattr(hook, "with_module", False) else function


class Outcome(NamedTuple):
    missing: list[str]
    unexpected: list[str]


def load_own_state(module: nn.Module, state: dict[str, Any], prefix: str) -> Outcome:
    """Assigns a module its own tensors, and not its children theirs. Its hooks may edit `state`."""
    outcome, metadata = Outcome([], []), {"assign_to_params_buffers": True}
    module._load_from_state_dict(state, prefix, metadata, True, *outcome, [])
    return outcome
