"""Starts the ranks of one phase of a job, and ends them as torchrun would."""

import json
import multiprocessing
import os
import socket
import time
from datetime import timedelta

import torch
import torch.distributed as dist

GRACE = 30
"""The seconds between torchrun's SIGTERM and its SIGKILL."""
MONITOR_INTERVAL = 0.1


def run(phase, job, device_type, folder):
    """Returns each rank's exit status. What a rank says is added to `said(folder, rank)`."""
    # CUDA does not survive a fork, and on the host a fork saves each rank its imports.
    context = multiprocessing.get_context("fork" if device_type == "cpu" else "spawn")
    # As under torchrun, the store outlives every rank.
    store = _store_on_loopback()
    arguments = phase, job, device_type, folder, store.port
    processes = [
        context.Process(target=_main, args=(rank, *arguments)) for rank in range(job.world_size)
    ]
    for process in processes:
        process.start()
    return _watch(processes, stops_the_others=job.fault != "kill")


def _store_on_loopback():
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())


def _watch(processes, stops_the_others):
    kill_at = None
    while alive := [process for process in processes if process.is_alive()]:
        if kill_at is None and any(process.exitcode for process in processes):
            kill_at = time.monotonic() + GRACE
            for process in alive if stops_the_others else ():
                process.terminate()
        if kill_at is not None and time.monotonic() > kill_at:
            for process in alive:
                process.kill()
            raise TimeoutError(f"ranks were still running {GRACE} s after one had failed")
        time.sleep(MONITOR_INTERVAL)
    return [process.exitcode for process in processes]


def said(folder, rank):
    file = folder / f"rank-{rank}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def shares_cards(job, device_type):
    return device_type == "cuda" and torch.cuda.device_count() < job.world_size


def _environment(rank, job, port, is_own_host):
    variables = {
        "RANK": rank,
        "WORLD_SIZE": job.world_size,
        "LOCAL_RANK": 0 if is_own_host else rank,
        "LOCAL_WORLD_SIZE": 1 if is_own_host else job.world_size,
        "GROUP_RANK": rank if is_own_host else 0,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RUN_ID": job.name,
    }
    if is_own_host:
        # NCCL refuses two ranks of one host on one card. Ranks of two hosts talk by sockets.
        variables |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket"}
    return {name: str(value) for name, value in variables.items()}


def _main(rank, phase, job, device_type, folder, port):
    def say(**facts):
        (folder / f"rank-{rank}.json").write_text(json.dumps(said(folder, rank) | facts))

    os.environ.update(_environment(rank, job, port, shares_cards(job, device_type)))
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)
    device, backend, options = torch.device("cpu"), "gloo", {}
    if device_type == "cuda":
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
        options = {} if "lazy-nccl" in job.features else {"device_id": device}
    try:
        dist.init_process_group(backend, timeout=timedelta(seconds=90), **options)
        phase(job, device, folder / "run", say)
    except RuntimeError as error:
        if "Duplicate GPU" in str(error):
            say(obstacle=f"it needs {job.world_size} cards, which this NCCL cannot share")
        raise
    dist.destroy_process_group()
