"""The private parts of an `nn.Module`, and of how it loads a state dict."""

import collections
import copy
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_CONTAINERS = (list, set, dict, collections.OrderedDict)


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
        self._tables: list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = []

    def of(self, module: nn.Module) -> nn.Module:
        if id(module) in self._made:
            return self._made[id(module)]
        twin = self._made[id(module)] = object.__new__(type(module))
        own, tables = self._tensors.get(id(module), {}), vars(twin)
        # `__setattr__` may write to a list of the module's, as an LSTM's does.
        tables.update(
            (name, copy.copy(it) if type(it) in _CONTAINERS else it)
            for name, it in vars(module).items()
            if name not in own
        )
        buffers = dict(module._buffers.items())
        tables["_buffers"] = {name: own.get(name, it) for name, it in buffers.items()}
        tables["_parameters"] = dict.fromkeys(dict(module._parameters.items())) | {
            name: nn.Parameter(it, requires_grad=False)
            for name, it in own.items()
            if name not in buffers
        }
        tables["_modules"] = {
            name: None if it is None else self.of(it) for name, it in module._modules.items()
        }
        hooks = tables.get("_load_state_dict_pre_hooks", {})
        tables["_load_state_dict_pre_hooks"] = {
            key: _rebound(hook, module, twin) for key, hook in hooks.items()
        }
        for live, copied in ((vars(module), tables), (module._buffers, tables["_buffers"])):
            self._tables.append((live, copied, dict(copied)))
        return twin

    def assignments(self) -> list[tuple[dict[str, Any], str, Any]]:
        """Returns what else was set on the copies, each with the original's table for it."""
        own = {id(tensor) for tensors in self._tensors.values() for tensor in tensors.values()}
        return [
            (live, name, value)
            for live, copied, before in self._tables
            for name, value in copied.items()
            if value is not before.get(name, ...) and id(before.get(name)) not in own
        ]


def _rebound(hook: Any, module: nn.Module, twin: nn.Module) -> Any:
    function = getattr(hook, "hook", hook)
    if getattr(function, "__self__", None) is module:
        function = types.MethodType(function.__func__, twin)
    return types.MethodType(function, twin) if getattr(hook, "with_module", False) else function


class Outcome(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    errors: list[str]


def load_own_state(module: nn.Module, state: dict[str, Any], prefix: str, version: int) -> Outcome:
    """Assigns a module its own tensors, and not its children theirs. Its hooks may edit `state`."""
    outcome, metadata = Outcome([], [], []), {"assign_to_params_buffers": True, "version": version}
    module._load_from_state_dict(state, prefix, metadata, True, *outcome)
    # The caller compares the shapes itself, and torch's other complaints are about the stand-ins.
    of_torch = ("size mismatch for", "While copying", "While swapping")
    return outcome._replace(errors=[it for it in outcome.errors if not it.startswith(of_torch)])


def split_by_child(state: dict[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    """Sorts the keys under `prefix` by the name of the child that they lie in."""
    by_child: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key, value in state.items():
        child, dot, _ = key[len(prefix) :].partition(".")
        if dot and key.startswith(prefix):
            by_child[child][key] = value
    return by_child


def load_in_linear_time(root: nn.Module, state: dict[str, Any]) -> list[str]:
    """Calls what `load_state_dict(strict=False)` calls, and returns the unexpected keys.

    torch goes through all of a module's keys for each of its children.
    """
    outcome, metadata = Outcome([], [], []), getattr(state, "_metadata", None) or {}
    keys = nn.modules.module._IncompatibleKeys(outcome.missing, outcome.unexpected)

    def visit(module: nn.Module, own: dict[str, Any], prefix: str) -> None:
        module._load_from_state_dict(own, prefix, metadata.get(prefix[:-1], {}), True, *outcome)
        by_child = split_by_child(own, prefix) if module._modules else {}
        for name, child in module._modules.items():
            if child is not None:
                visit(child, by_child[name], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, keys)

    visit(root, copy.copy(state), "")
    if outcome.errors:
        raise RuntimeError(f"{type(root).__name__} refused its state: {'; '.join(outcome.errors)}")
    return outcome.unexpected


def version_of_module(module: nn.Module) -> int:
    return module._version


def convert_in_place(root: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Converts tensors as `Module.to` does, but each parameter stays the object that it was."""
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    attributes = [(it, dict(vars(it))) for it in root.parameters()]
    try:
        root._apply(convert)
    finally:
        # A swap exchanges the attributes too.
        for parameter, own in attributes:
            vars(parameter).update(own | vars(parameter))
        torch.__future__.set_swap_module_params_on_conversion(before)


def parameters_kept_equal(module: nn.Module) -> list[torch.Tensor]:
    """Those that this module, if it is DDP, keeps equal on its ranks."""
    library = sys.modules.get("torch.distributed._composable.replicate")
    if library is not None and isinstance(module, library.DDP):
        state = library.replicate.state(module)
        if hasattr(state, "_ddp"):
            return list(state._param_list)
        # It is set up at its first forward. Until then, only one with no exceptions is trusted.
        return [] if any((state._init_args or ())[1:]) else list(module.parameters())
    if not isinstance(module, DistributedDataParallel):
        return []
    if any("localSGD" in getattr(hook, "__name__", "") for hook, _ in module._comm_hooks):
        return []
    named = module.module.named_parameters()
    return [it for name, it in named if name not in module.parameters_to_ignore]


def regroups_buckets(module: nn.Module) -> bool:
    """Whether it is under a DDP that does so after its first backward, on three ranks or more."""
    if isinstance(module, DistributedDataParallel):
        is_fixed = module.find_unused_parameters and not module.static_graph
        return module.process_group.size() > 2 and not is_fixed
    library = sys.modules.get("torch.distributed._composable.replicate")
    if library is None or not isinstance(module, library.DDP):
        return False
    state = library.replicate.state(module)
    if hasattr(state, "_ddp"):
        return regroups_buckets(state._ddp)
    options = getattr(state, "_init_kwargs", None) or {}
    return dist.get_world_size() > 2 and not options.get("find_unused_parameters")


class Operands(TorchDispatchMode):
    """Reports each tensor that an operator is given. To `detach` one is no use of it."""

    def __init__(self, *notes: Callable[[torch.Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._notes = notes

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.detach.default:
            for note in self._notes:
                tree_map_only(torch.Tensor, note, (args, kwargs))
        return func(*args, **kwargs or {})
