"""The keys of a training checkpoint. `docs/resuming.md` describes the layout."""

MODEL = "model"
OPTIM = "optim"
OWN = "dcpfast"
"""All that torch's recipe has no place for."""
TAKEN = (MODEL, OPTIM, OWN)
LAYOUTS = f"{OWN}.layouts"
WORLD_SIZE = f"{OWN}.world_size"
STEP = f"{OWN}.step"
"""Only a Checkpointer saves it."""
RNG = "rng"
VERSION = f"{OWN}.version"
CURRENT_VERSION = 1
"""Of this layout. A checkpoint that does not say has version 1."""


def joined(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


def layout(key: str) -> str:
    return f"{LAYOUTS}.{key}"


def of_rank(rank: int, key: str) -> str:
    return f"{OWN}.ranks.{rank}.{key}"


def per_rank(name: str) -> str:
    return f"per_rank.{name}"


def optimizer_extras(position: int) -> str:
    return f"{OWN}.optimizers.{position}"
