"""The rescue of a step that the host has only enqueued, from a device that may be stuck."""

import dcpfast
import pytest
import torch
from dcpfast._tensors.reserve import Reserve
from support.checkpoints import assert_same
from support.devices import Training, assert_resumes, backend, busy, held, notes_of_crash
from support.simulator.machine import machine
from support.warned import warns_only


def test_the_last_step_is_waited_for(tmp_path, device, small_pieces):
    def act(_):
        run.train(2, checkpointer.step)
        busy(device)
        run.train(1, checkpointer.step)
        run.loss().backward()

    checkpointer = (run := Training(device, width=40)).checkpointer(tmp_path)
    assert "step 3 was rescued" in notes_of_crash(checkpointer, act)
    assert_resumes(tmp_path, 3, device, width=40)


def awkward(device, seed=0):
    """A run whose rescue has to read scalars, strided tensors and samples from the device."""
    run = Training(device, seed=seed, fused=True, lr=torch.tensor(0.1, device=device))
    scaler = torch.amp.GradScaler(device.type, init_scale=seed + 2.0)
    scaler.scale(torch.ones((), device=device))
    large = torch.randn(900, 700).to(device)
    run.state |= {"scaler": scaler, "large": large.t(), "small": large[:9, :9]}
    return run


def test_a_rescue_allocates_nothing_and_needs_no_stream_of_training(tmp_path, device):
    def act(stack):
        run.train(3, checkpointer.step)
        stack.enter_context(held(device, seconds=5))
        run.loss().backward()
        counts.append(allocations())

    def allocations():
        if device.type == "sim":
            return machine.logged("allocate"), machine.logged("pin")
        return torch.cuda.memory_stats(device)["allocation.all.allocated"]

    checkpointer, counts = (run := awkward(device)).checkpointer(tmp_path), []
    assert "step 3 was rescued" in notes_of_crash(checkpointer, act)
    assert counts == [allocations()]
    assert not machine.logged("wait", "dcpfast"), "it polls"
    resumed = awkward(device, seed=1)
    assert resumed.checkpointer(tmp_path).resume() == 3
    assert_same(resumed.contents(), awkward(device).train(3).contents())
    assert resumed.state["scaler"].get_scale() == 2
    assert_same([resumed.state["large"]], [run.state["large"]])
    assert_same([resumed.state["small"]], [run.state["small"]])


def test_a_step_that_never_ends_on_the_device_is_not_rescued(tmp_path, device):
    def act(stack):
        run.train(2, checkpointer.step)
        checkpointer.wait()
        stack.enter_context(held(device, seconds=5))
        run.train(1, checkpointer.step)

    checkpointer = (run := Training(device)).checkpointer(tmp_path, every=2, deadline=1)
    assert "no rescue of step 3: the device had not finished" in notes_of_crash(checkpointer, act)
    with warns_only("the device had not finished"):
        assert_resumes(tmp_path, 2, device)


def notes_with_an_update_enqueued(run, root, device):
    def act(stack):
        run.train(2, checkpointer.step)
        stack.enter_context(held(device, seconds=5))
        run.update()

    checkpointer = run.checkpointer(root)
    return notes_of_crash(checkpointer, act)


def test_an_update_that_is_only_enqueued_does_no_harm(tmp_path, device):
    assert "step 2 was rescued" in notes_with_an_update_enqueued(Training(device), tmp_path, device)
    assert_resumes(tmp_path, 2, device)


def test_an_update_that_has_run_makes_it_fall_back(tmp_path, device):
    def act(_):
        run.train(2, checkpointer.step).update()
        backend(device).synchronize(device)

    checkpointer = (run := Training(device)).checkpointer(tmp_path)
    assert "no rescue of step 2: optimizer.step() had run" in notes_of_crash(checkpointer, act)


def test_an_enqueued_update_may_show_in_a_state_dict_that_is_not_torchs(tmp_path, device):
    run = Training(device)
    run.optimizer.register_state_dict_post_hook(lambda _, packed: packed)
    notes = notes_with_an_update_enqueued(run, tmp_path, device)
    assert "no rescue of step 2: optimizer.step() had run" in notes


def test_a_write_through_data_makes_it_fall_back(tmp_path, device):
    def act(_):
        run.train(2, checkpointer.step)
        run.model[1][0].bias.data.add_(1)
        backend(device).synchronize(device)

    checkpointer = (run := Training(device)).checkpointer(tmp_path)
    assert "a parameter had been changed" in notes_of_crash(checkpointer, act)


def test_a_model_that_moves_to_its_device_inside_the_block(tmp_path, device):
    def act(_):
        for weight in run.model.parameters():
            torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.detach().to(device)))
        run.model.to(device)
        run.batch, run.places = run.batch.to(device), (device, device)
        run.train(2, checkpointer.step)

    checkpointer = (run := Training(torch.device("cpu"))).checkpointer(tmp_path)
    assert "step 2 was rescued" in notes_of_crash(checkpointer, act)
    assert_resumes(tmp_path, 2, device)


def test_a_reserve_is_used_again_only_once_its_streams_are_idle(device):
    (reserve := Reserve()).cover([device])
    with reserve.in_use(lambda _: False):
        stream = backend(device).current_stream(device)
    with held(device, stream), pytest.raises(dcpfast.CheckpointError, match="had not finished"):
        reserve.in_use(lambda waited: waited > 0.01).__enter__()


def test_a_small_entry_on_another_device(tmp_path, device, other_device):
    run, found = Training(other_device), {"seen": torch.zeros(3, device=device)}
    run.state["seen"] = torch.ones(3, device=device)
    checkpointer = run.checkpointer(tmp_path)
    assert "was rescued" in notes_of_crash(checkpointer, lambda _: run.train(2, checkpointer.step))
    dcpfast.load(next(tmp_path.glob("rescue-*")), Training(other_device).model, state=found)
    assert found["seen"].tolist() == [1] * 3
