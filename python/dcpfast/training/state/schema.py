"""The keys of a training checkpoint. `docs/format.md` describes the layout."""

MODEL = "model"
OPTIM = "optim"
OWN = "dcpfast"
"""All that torch's recipe has no place for."""
TAKEN = (MODEL, OPTIM, OWN)
LAYOUTS = f"{OWN}.layouts"
WORLD_SIZE = f"{OWN}.world_size"
STEP = f"{OWN}.step"
"""Only a Checkpointer saves it."""
CLAIMS = "claims"
"""What a rank of a rescue would have told the others in a save."""
RNG = "rng"
LOADER_GENERATORS = "loader_generators"
DESCRIPTION = f"{OWN}.description"
GRADIENTS = f"{OWN}.gradients"
"""Those that no update has used, by the names of their parameters."""
MASTERS = f"{OWN}.masters"
OPTIMIZERS = f"{OWN}.optimizers"
HAS_FLAT_STATES = f"{OWN}.has_flat_states"
WRAPPERS = f"{OWN}.wrappers"
FLAT_STATES = "flat_states"
SHARDS = "shards"
WRAPPER_FIELD = "_wrapper"
SKIPPED = f"{OWN}.skipped"
"""The fingerprints of the frozen weights that were left out."""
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
    return f"{OPTIMIZERS}.{position}"


def wrapper_extras(position: int) -> str:
    return f"{WRAPPERS}.{position}"


def master(owner: str, position: int) -> str:
    """The name of a master weight, which is also its key."""
    return f"{MASTERS}.{owner}.{position}"


def weight_path(name: str) -> tuple[str, ...]:
    return tuple(name.split(".", 1)) if name.startswith(f"{MASTERS}.") else (MODEL, name)


def own_shard(rank: int, key: str, position: int) -> str:
    """The key of one of a rank's local tensors, where replicas of a shard differ."""
    return of_rank(rank, f"{SHARDS}.{key}.{position}")


def flat_state(rank: int, name: str) -> str:
    return of_rank(rank, f"{FLAT_STATES}.{name}")


def holding(number: int, count: int) -> str:
    """In a rescue's part: the ranks hold `count` different shares, and this one has `number`."""
    return f"{OWN}.holding.{number}-of-{count}"
