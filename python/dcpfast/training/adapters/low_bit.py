"""What bitsandbytes and torchao keep in ways that torch's protocols do not show."""

import math
import sys
from typing import Any

import torch
from torch import nn

from dcpfast._tensors import kinds


def quantizer_of(module: nn.Module) -> Any:
    """Returns the `QuantState` of a 4-bit bitsandbytes layer, without which its weight is noise.

    The layer's `load_state_dict` does not take it, and under FSDP its `state_dict` omits it.
    """
    if (library := sys.modules.get("bitsandbytes.nn")) is None:
        return None
    if not isinstance(module, library.Linear4bit | library.Embedding4bit):
        return None
    return getattr(module.weight, "quant_state", None) or getattr(module, "quant_state", None)


def quantizer_tensors(quantizer: Any) -> dict[str, torch.Tensor]:
    """Returns them by the keys that the layer's state dict has for them."""
    return {f"weight.{key}": tensor for key, tensor in quantizer.as_dict(packed=True).items()}


def restore_quantizer(quantizer: Any, tensors: dict[str, torch.Tensor]) -> None:
    """Changes it in place, since the layer and its weight both refer to it."""
    vars(quantizer).update(vars(quantizer.from_dict(tensors, quantizer.absmax.device)))


def algorithm_of(optimizer: Any) -> str | None:
    """Names a bitsandbytes optimizer by what decides its state, which many classes share."""
    if "bitsandbytes" not in _libraries_of(optimizer) or not hasattr(optimizer, "optimizer_name"):
        return None
    return f"bitsandbytes' {optimizer.args.optim_bits}-bit {optimizer.optimizer_name}"


def is_quantizer_field(field: str) -> bool:
    """Whether a field of bitsandbytes' optimizer state has a shape unrelated to the parameter's."""
    return field.rpartition(".")[2].startswith(("qmap", "absmax"))


def _libraries_of(instance: object) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(instance).__mro__}


def quantizes_its_state(optimizer: Any, states: list[Any]) -> bool:
    """Asks the optimizer first: on a rank with only small shards, no state is quantized."""
    library = _libraries_of(optimizer)
    if "torchao" in library and getattr(optimizer, "block_size", math.inf) < math.inf:
        return True
    if "bitsandbytes" in library and getattr(optimizer.args, "optim_bits", None) == 8:
        return True
    return any(map(_has_wrapper, states))


def _has_wrapper(state: Any) -> bool:
    if type(state) is dict:
        return any(map(_has_wrapper, state.values()))
    return kinds.is_wrapper(state)
