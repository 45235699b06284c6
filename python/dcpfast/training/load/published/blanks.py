"""Gives memory to a model on the meta device, and values to what no checkpoint then fills."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from dcpfast import _compat
from dcpfast._compat import DTensor, hugging_face
from dcpfast._compat import training as compat
from dcpfast._compat.modules import convert_in_place
from dcpfast._tensors import kinds
from dcpfast.training.load.buffers import are_close, looks_raw
from dcpfast.training.state.description import values_sampled
from dcpfast.training.state.model.mapping import Model


def materialize(roots: Sequence[nn.Module]) -> set[int]:
    """Keeps ties, and optimizers that hold the parameters. Returns the ids of the blank tensors."""
    modules = [module for root in roots for module in root.modules()]
    tables = [
        it(module) for module in modules for it in (compat.own_parameters, compat.own_buffers)
    ]
    places = [
        (table, name)
        for table in tables
        for name, it in table.items()
        if it is not None and it.is_meta
    ]
    if not places:
        return set()
    tensors = (it for table in tables for it in table.values() if it is not None)
    device = next(filter(None, map(_device_of, tensors)), torch.get_default_device())
    if device.type == "meta":
        return set()
    for root in roots:
        convert_in_place(root, lambda it: _allocated(it, device) if it.is_meta else it)
    return {id(table[name]) for table, name in places}


def dematerialize(roots: Sequence[nn.Module], blank: set[int]) -> None:
    """Undoes `materialize`, so that a second load still knows which tensors have no values."""
    for root in roots if blank else ():
        convert_in_place(
            root, lambda it: torch.empty_like(it, device="meta") if id(it) in blank else it
        )


def _device_of(tensor: torch.Tensor) -> torch.device | None:
    if not isinstance(tensor, DTensor) or not tensor.is_meta:
        return None if tensor.is_meta else tensor.device
    kind = tensor.device_mesh.device_type
    if kind == "cpu":
        return torch.device(kind)
    return torch.device(kind, torch.get_device_module(kind).current_device())


def _allocated(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A buffer may be in no checkpoint, and must then not pass for one that was computed."""
    if isinstance(tensor, nn.Parameter):
        return torch.empty_like(tensor, device=device)
    return torch.full_like(tensor, _blank_value(tensor), device=device)


def _blank_value(tensor: torch.Tensor) -> float:
    return torch.nan if tensor.is_floating_point() else 0


def compute_buffers(model: Model, blank: set[int], is_empty: bool) -> tuple[list[str], list[str]]:
    """Has transformers compute the buffers that are in no checkpoint, if they have no values yet.

    Returns the names of those computed, and of those among them that seemed to have other values.
    """
    buffers = {
        name: it
        for name, it in model.unsaved_buffers().items()
        if id(it) in blank or (is_empty and not _compat.version_of(it))
    }
    filled = (name for name, it in buffers.items() if id(it) not in blank and not looks_raw(it))
    before = {name: values_sampled(buffers[name]) for name in filled}
    names = hugging_face.initialize(model.modules, buffers)
    replaced = (name for name in names if name in before)
    return names, [it for it in replaced if not are_close(before[it], values_sampled(buffers[it]))]


def initialize(model: Model, tensors: dict[str, torch.Tensor]) -> list[str]:
    """Has transformers initialize blank weights. Fills any other with NaN, and returns its name."""
    others = _without(tensors, hugging_face.initialize(model.modules, tensors))
    for local in (it for name in others for it in kinds.local_tensors(tensors[name])):
        local.fill_(_blank_value(local))
    return others


def _without(names: Iterable[str], dropped: list[str]) -> list[str]:
    gone = set(dropped)
    return [name for name in names if name not in gone]
