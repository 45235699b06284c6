"""What the Checkpointer and `load` cost the host for each tensor, and `step()` with no save due."""

import contextlib
import statistics
import time

import dcpfast
import torch
from contest import empty_folder, place_of
from measure import measure, on_ranks, take_turns
from models import DENSE, dense_run, module_of, noise, sharded, tensors_of, trained
from report import OURS, limited, timed

LIMITS = {
    "Checkpointer, the training thread in `save()`": 10,
    "Checkpointer, the save's thread": 10,
    "Checkpointer, `step()`": 2,
    "`load`": 30,
}
"""In units of one eager operator on a tiny tensor."""


def thread_seconds(call):
    started = time.thread_time()
    call()
    return time.thread_time() - started


def for_each_tensor(options):
    """One thread's CPU time. That of the save's thread bounds what it takes of the GIL."""
    layers, tiny = max(round(100 * options.scale), 1), torch.zeros(8)
    keys = [f"model.layers.{n // 10}.{n % 10}.weight" for n in range(10 * layers)]
    run = trained(sharded(module_of({key: noise((8, 8)) for key in keys})))
    unit, save, thread, step, load = [], [], [], [], []
    # Each save has a new thread, which calls `on_commit` last.
    hook = {"on_commit": lambda *_: thread.append(time.thread_time())}
    with empty_folder(options.tmpfs) as root:
        with contextlib.closing(dcpfast.Checkpointer(root, *run, keep=1, **hook)) as saver, saver:
            for _ in range(3 * options.rounds + 1):
                run.update()
                unit.append(
                    thread_seconds(lambda: [tiny.add(tiny) is None for _ in range(5000)]) / 5000
                )
                step.append(thread_seconds(saver.step))
                save.append(thread_seconds(saver.save))
                saver.wait()
        load += (thread_seconds(lambda: dcpfast.load(saver.stats.path, *run)) for _ in unit)
    unit, *medians = (statistics.median(own[1:]) for own in (unit, save, thread, step, load))
    count = len([*tensors_of(run)])
    return [
        limited(
            f"{work}, for each tensor",
            f"tmpfs, {count:,} tiny",
            seconds / count / unit,
            "operators",
            limit,
        )
        for (work, limit), seconds in zip(LIMITS.items(), medians, strict=True)
    ]


@contextlib.contextmanager
def stepping(run, options, state=None):
    """Gives a `step()` in a Checkpointer's block, which is where it reads the state."""
    with (
        empty_folder(options.tmpfs) as root,
        contextlib.closing(dcpfast.Checkpointer(root, *run, state=state)) as saver,
        saver,
    ):
        saver.step()
        yield saver.step


def beside_a_copy(options):
    run = dense_run(options.scale)
    tensors = [*tensors_of(run)]
    copies = [tensor.clone() for tensor in tensors]
    with stepping(run, options) as step:
        calls = {OURS: step, "a copy of the state": lambda: torch._foreach_copy_(copies, tensors)}
        costs = take_turns(
            calls, lambda _, call: {"step": (run.update(), measure(call))[1]}, options.rounds
        )
    return timed(
        f"Checkpointer, `step()`: {DENSE.name} and AdamW", place_of("memory", run), costs["step"]
    )


def growth(what, options):
    def turn(_name, count):
        keys = {f"key{n}": torch.zeros(8) for n in range(count)}
        with stepping(run, options, {"dict": keys} if what == "keys" else keys) as step:
            return {"step": measure(step)}

    run, few = trained(module_of({"weight": noise((8, 8))})), max(round(1000 * options.scale), 1)
    costs = take_turns({"few": few, "many": 10 * few}, turn, options.rounds)["step"]
    work, times = (
        f"Checkpointer, `step()`: ten times the {what}",
        costs["many"].seconds / costs["few"].seconds,
    )
    return limited(work, f"memory, {few:,} to {10 * few:,}", times, "times as long", 12)


def rows(options):
    # The ranks inherit it.
    torch.set_num_threads(1)
    yield from on_ranks(1, for_each_tensor, options)
    yield on_ranks(1, beside_a_copy, options)
    yield from (on_ranks(1, growth, what, options) for what in ("keys", "entries"))
