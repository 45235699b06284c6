"""The global random generators: Python's, NumPy's, torch's and the accelerator's."""

import hashlib
import random
import sys
from typing import Any

import torch

from dcpfast._compat import training as compat
from dcpfast.training._state.digests import digest_of


def capture() -> dict[str, Any]:
    return loadable(capture_quickly(compat.accelerator()))


def capture_quickly(device: torch.device | None) -> dict[str, Any]:
    states: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    # NumPy imports its random module when it is first used, and until then has no stream.
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        states["numpy"] = numpy_random.get_state(legacy=False)
    if device is not None:
        states[device.type] = getattr(torch, device.type).get_rng_state(device)
    return states


def loadable(states: dict[str, Any]) -> dict[str, Any]:
    """Returns them in types that load with `weights_only=True`."""
    return {name: _without_arrays(it) if name == "numpy" else it for name, it in states.items()}


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def restore(states: dict[str, Any]) -> list[str]:
    """Return the generators that were saved, and that this process does not have."""
    absent = []
    for name, state in states.items():
        if name == "python":
            random.setstate(state)
        elif name == "torch":
            torch.set_rng_state(state)
        elif name == "numpy" and (numpy_random := _numpy_random()) is not None:
            numpy_random.set_state(state)
        elif (device := compat.accelerator()) is not None and name == device.type:
            getattr(torch, name).set_rng_state(state, device)
        else:
            absent.append(name)
    return absent


def derive(saved: dict[str, Any]) -> None:
    """Seed each generator from its present state and a saved one.

    Ranks that were seeded alike stay alike, the others stay apart, and none replays the numbers
    with which the run began.
    """
    salt = digest_of(saved)
    for name, state in capture().items():
        seed = int.from_bytes(hashlib.sha256(salt + digest_of(state)).digest()[:8], "little")
        if name == "python":
            random.seed(seed)
        elif name == "torch":
            torch.default_generator.manual_seed(seed)
        elif name == "numpy":
            sys.modules["numpy.random"].seed(divmod(seed, 1 << 32))
        else:
            getattr(torch, name).manual_seed(seed)


def _numpy_random() -> Any:
    try:
        import numpy.random
    except ImportError:
        return None
    return numpy.random
