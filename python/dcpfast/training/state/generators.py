"""The global random generators: Python's, NumPy's, torch's, the devices' and DTensor's."""

import hashlib
import random
import sys
from typing import Any

import torch

from dcpfast._compat import accelerator
from dcpfast._compat.dtensor import random_states
from dcpfast._tensors.devices import backend_of, made_current
from dcpfast._tensors.digest import digest_of

_DTENSOR = "dtensor."
Devices = dict[str, torch.device]


def named_devices(of_model: list[torch.device]) -> Devices:
    """Names each by its position, since a resumed rank may be given other devices.

    A model that is all on the CPU may still compute on the current device.
    """
    found = (of_model or [current]) if (current := accelerator()) is not None else []
    return {f"{device.type}.{n}" if n else device.type: device for n, device in enumerate(found)}


def capture(devices: Devices) -> dict[str, Any]:
    return loadable(capture_quickly(devices))


def capture_quickly(devices: Devices) -> dict[str, Any]:
    states: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    # NumPy imports its random module when it is first used, and until then has no stream.
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        states["numpy"] = numpy_random.get_state(legacy=False)
    for name, device in devices.items():
        states[name] = backend_of(device).get_rng_state(device)
    for name, state in random_states().items():
        states[_DTENSOR + name] = state.clone()
    return states


def loadable(states: dict[str, Any]) -> dict[str, Any]:
    """Returns them in types that load with `weights_only=True`."""
    return {
        name: _without_arrays(state) if name == "numpy" else state for name, state in states.items()
    }


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def restore(states: dict[str, Any], devices: Devices) -> list[str]:
    """Return the generators that were saved, and that this process does not have."""
    absent = []
    for name, state in states.items():
        if name == "python":
            random.setstate(state)
        elif name == "torch":
            torch.set_rng_state(state)
        elif name == "numpy" and (numpy_random := _numpy_random()) is not None:
            numpy_random.set_state(state)
        elif name in devices:
            backend_of(devices[name]).set_rng_state(state, devices[name])
        elif name.startswith(_DTENSOR) and name.removeprefix(_DTENSOR) in random_states():
            random_states()[name.removeprefix(_DTENSOR)] = state
        else:
            absent.append(name)
    return absent


def derive(saved: dict[str, Any], devices: Devices) -> None:
    """Seed each generator from its present state and a saved one.

    Ranks that were seeded alike stay alike, the others stay apart, and none replays the numbers
    with which the run began.
    """
    salt = digest_of(saved)
    for name, state in capture(devices).items():
        seed = int.from_bytes(hashlib.sha256(salt + digest_of(state)).digest()[:8], "little")
        if name == "python":
            random.seed(seed)
        elif name == "torch":
            torch.default_generator.manual_seed(seed)
        elif name == "numpy":
            sys.modules["numpy.random"].seed(divmod(seed, 1 << 32))
        elif name in devices:
            with made_current(devices[name]):
                backend_of(devices[name]).manual_seed(seed)
        else:
            # A seed and an offset.
            state = torch.tensor([seed >> 1, 0], device="cpu").view(torch.uint8)
            random_states()[name.removeprefix(_DTENSOR)] = state


def _numpy_random() -> Any:
    try:
        import numpy.random
    except ImportError:
        return None
    return numpy.random
