"""The jobs. This imports no torch, since the kit's own process reads it."""

import dataclasses
import signal

STEPS, SAVED_AT, COMPLETED = 9, 4, 6
"""A job saves at `SAVED_AT`, and meets its fault once it has completed `COMPLETED` steps."""


@dataclasses.dataclass(frozen=True)
class Fault:
    resumes_at: range
    status: int | None = None
    """Of every rank. With None, the last rank must fail, and the others may end in any way."""


def _only(step):
    return range(step, step + 1)


FAULTS = {
    "none": Fault(_only(SAVED_AT), 0),
    "kill": Fault(_only(SAVED_AT), -signal.SIGKILL),
    # The others' rescue lacks this rank's generators, so it is not exact.
    "kill-one": Fault(_only(SAVED_AT)),
    "sigterm": Fault(range(COMPLETED, STEPS), 143),
    "oom": Fault(_only(COMPLETED)),
    "oom-one": Fault(_only(COMPLETED)),
    # The host runs ahead of its device, so the other ranks have marked later steps.
    "oom-one-unsynchronized": Fault(_only(COMPLETED)),
    # On a card this is a device-side assert, after which nothing can be read from the device.
    "bad-index": Fault(range(SAVED_AT, COMPLETED + 1)),
    # The same with no rescue, so that the step can come only from the nodes.
    "bad-index-on-nodes": Fault(_only(COMPLETED)),
}


@dataclasses.dataclass(frozen=True)
class Job:
    wrapper: str
    """Or the framework that wraps the model."""
    world_size: int
    fault: str = "kill"
    features: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    """The framework's, which the kit does not bring."""

    @property
    def name(self):
        fault = [] if self.fault == "none" else [self.fault]
        return "-".join([self.wrapper, *self.features, *fault])


_TRAINER = ("transformers", "accelerate")
# If time runs out, the last are not run.
_JOBS = [
    Job("fsdp2", 2, "oom-one", ("fused",)),
    Job("fsdp2", 2, "sigterm", ("workers",)),
    Job("fsdp2", 2, features=("overlap", "workers")),
    Job("fsdp1", 2, "oom-one"),
    Job("ddp", 2, "oom-one"),
    Job("plain", 1, "oom", ("scaler",)),
    Job("plain", 1, "bad-index"),
    Job("plain", 1, "bad-index-on-nodes", ("overlap",)),
    Job("fsdp2", 2, "bad-index-on-nodes"),
    Job("hsdp", 4),
    Job("tp", 4),
    Job("trainer-fsdp1", 2, "none", packages=_TRAINER),
    Job("trainer-fsdp2", 2, "none", packages=_TRAINER),
    Job("fabric", 2, "none", packages=("lightning",)),
    Job("fsdp2", 2, "oom-one-unsynchronized"),
    Job("fsdp2", 2, "bad-index"),
    Job("ddp", 2, "kill-one"),
    Job("ddp", 2, features=("scaler", "fused")),
    Job("fsdp1-flat", 2, "oom"),
    Job("fsdp1", 2, features=("overlap", "lazy-nccl")),
    Job("fsdp1", 1, "oom"),
    Job("fsdp2", 2, features=("offload",)),
    Job("fsdp1", 2, features=("offload",)),
    Job("plain", 1, features=("compiled", "overlap")),
    Job("plain", 1, features=("graphs", "fused")),
]
JOBS = {job.name: job for job in _JOBS}
