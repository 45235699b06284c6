"""A small run on an accelerator, real or simulated, and ways to hold that accelerator up."""

import contextlib
import gc
import threading

import torch
from dcpfast import Checkpointer
from torch import nn

from .checkpoints import assert_same, blank, random_bits
from .jobs import Crash
from .ranks import DEADLINE
from .simulator.machine import Gate, machine

_CYCLES_PER_SECOND = 2 * 10**9


def backend(device):
    return getattr(torch, device.type)


@contextlib.contextmanager
def held(device, stream=None, seconds=1.5):
    """No work that is enqueued on the stream within the block runs before the block ends.

    It fails if the host has waited for that work. A real device is held for about `seconds`.
    """
    stream = stream or backend(device).current_stream(device)
    if device.type == "sim":
        stream.queue.put(gate := Gate())
        try:
            yield
        finally:
            gate.opens_at = 0
        return
    with torch.cuda.device(device), torch.cuda.stream(stream):
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))
    has_woken = stream.record_event()
    # A collection takes time, and freeing pinned memory waits for the device.
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
    assert not has_woken.query(), "the host waited for the device"


@contextlib.contextmanager
def no_waits(device):
    """A quicker check than `held`. On a real device it sees only the waits of torch's operators."""
    if device.type == "sim":
        with held(device):
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def settle(earlier_threads):
    """Frees what a test has dropped. Unpinning an arena calls its device, in whichever test it is.

    The thread of `async_save` holds its writer for a moment after the future is done, and a caught
    exception holds a Checkpointer in a cycle, which may be in the oldest generation.
    """
    for thread in set(threading.enumerate()) - set(earlier_threads):
        if not thread.daemon:
            thread.join(DEADLINE)
            assert not thread.is_alive(), f"{thread.name} has outlived the test"
    gc.collect()


def busy(device):
    """Makes the work that is enqueued next run late."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(_CYCLES_PER_SECOND // 20)


def on(device, state):
    """The values are written by a kernel that has yet to run."""
    sources = {key: it.to(device) for key, it in state.items() if torch.is_tensor(it)}
    busy(device)
    return state | {key: it.clone() for key, it in sources.items()}


def blank_on(device, state):
    return on(device, blank(state))


def mixed(seed=0, scale=1):
    """Tensors of one piece and of several, small ones, other strides and dtypes, and values."""
    state = {}
    for n, size in enumerate([(90, 70), (3, 2), (2, 5000), (0, 4), (7, 7), (200, 31), ()]):
        size = [length * scale for length in size]
        state[f"plain{n}"], state[f"value{n}"] = random_bits(size, seed=seed + n), seed
        state[f"turned{n}"] = random_bits(size, torch.bfloat16, seed - n).t()
    for n, dtype in enumerate([torch.bool, torch.int64, torch.float8_e4m3fn, torch.complex64] * 3):
        state[f"small{n}"] = random_bits((2 * n + 1,), dtype, seed + n)
    return state


class Training:
    """AdamW on a model with buffers. `places` are the devices of its two halves."""

    def __init__(self, *places, seed=0, width=8, dropout=0.0, norm=True, **options):
        torch.manual_seed(seed)
        self.places = places[0], places[-1]
        halves = (
            nn.Sequential(
                nn.Linear(width, width),
                nn.BatchNorm1d(width) if norm else nn.Tanh(),
                nn.Dropout(dropout),
            ).to(place)
            for place in self.places
        )
        self.model = nn.ModuleList(halves)
        # As the table of a rotary embedding is.
        table = torch.arange(200.0).to(places[0])
        self.model.register_buffer("table", table, persistent=False)
        self.model.register_buffer("turned", table.view(20, 10).t(), persistent=False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **{"lr": 0.1} | options)
        self.batch = torch.linspace(-1, 2, 5 * width).view(5, width).sin().to(places[0])
        self.state = {}

    def checkpointer(self, root, **options):
        return Checkpointer(root, self.model, self.optimizer, state=self.state, **options)

    def loss(self):
        hidden = self.model[0](self.batch).to(self.places[1])
        return self.model[1](hidden).sub(1).square().mean()

    def update(self):
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps, after_each=lambda: None):
        for _ in range(steps):
            self.update()
            after_each()
        return self

    def contents(self):
        states = enumerate(self.optimizer.state[it] for it in self.model.parameters())
        moments = {f"{n}.{key}": it for n, state in states for key, it in state.items()}
        return {k: it.to("cpu", copy=True) for k, it in (self.model.state_dict() | moments).items()}


def assert_resumes(root, step, *places, **options):
    """The newest checkpoint is that step's, of a run that was left alone."""
    expected = Training(*places, **options).train(step).contents()
    resumed = Training(*places, seed=1, **options)
    assert resumed.checkpointer(root).resume() == step
    assert_same(resumed.contents(), expected)


def notes_of_crash(checkpointer, act):
    """Calls `act` in the block, with a stack whose contexts outlast the rescue, and crashes."""
    with contextlib.ExitStack() as stack:
        try:
            with checkpointer:
                act(stack)
                raise Crash
        except Crash as error:
            return "\n".join(getattr(error, "__notes__", []))


def sizes_of(kind, thread=""):
    return [it for it in machine.logged(kind, thread) if isinstance(it, int)]
