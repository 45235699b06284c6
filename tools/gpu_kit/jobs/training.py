"""A rank of a job that has a loop of its own, under a Checkpointer."""

import multiprocessing
import os
import signal

import torch
import torch._dynamo  # Imported here, once, and not in every forked rank.
import torch.distributed as dist
from dcpfast import Checkpointer
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from .catalog import COMPLETED, SAVED_AT, STEPS
from .states import digest

TOKENS, WIDTH, BATCH = 128, 64, 32


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.narrow = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + nn.functional.dropout(self.narrow(self.widen(hidden).tanh()), 0.2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.lower, self.upper = Layer(), Layer()
        self.fails_in_backward = False

    def forward(self, tokens):
        hidden = self.lower(self.tokens(tokens))
        if self.fails_in_backward:
            # The upper layer's gradients are on their way by then.
            hidden.register_hook(run_out_of_memory)
        return self.head(self.upper(hidden))


def run_out_of_memory(gradient):
    # A host may promise terabytes. A card's allocator must try, and first free its cache.
    size = 1 << (60 if gradient.device.type == "cpu" else 44)
    torch.empty(size, dtype=torch.uint8, device=gradient.device)


def under_fsdp1(net, job, device):
    # On the host there is nowhere to offload to, and FSDP1 would try to pin.
    is_offloaded = "offload" in job.features and device.type != "cpu"
    return fsdp.FullyShardedDataParallel(
        net,
        device_id=device,
        auto_wrap_policy=ModuleWrapPolicy([Layer]),
        use_orig_params=job.wrapper != "fsdp1-flat",
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16, reduce_dtype=torch.float32),
        cpu_offload=fsdp.CPUOffload(is_offloaded),
    )


def under_fsdp2(net, job, device):
    if job.wrapper == "fsdp2":
        mesh = init_device_mesh(device.type, (job.world_size,))
    else:
        mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("outer", "inner"))
    if job.wrapper == "tp":
        for layer in (net.lower, net.upper):
            plan = {"widen": ColwiseParallel(), "narrow": RowwiseParallel()}
            parallelize_module(layer, mesh["inner"], plan)
        mesh = mesh["outer"]
    options = {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    if "offload" in job.features:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device.type != "cpu")
    for module in (net.lower, net.upper, net):
        fsdp.fully_shard(module, mesh=mesh, **options)
    return net


WRAPPERS = {
    "plain": lambda net, *_: net,
    "ddp": lambda net, *_: nn.parallel.DistributedDataParallel(net),
    **dict.fromkeys(["fsdp1", "fsdp1-flat"], under_fsdp1),
    **dict.fromkeys(["fsdp2", "hsdp", "tp"], under_fsdp2),
}


def compiled(model, job, device):
    if not {"compiled", "graphs"} & {*job.features}:
        return model
    if device.type == "cpu":
        return torch.compile(model, backend="aot_eager")
    if "graphs" not in job.features:
        return torch.compile(model)
    torch.cuda.CUDAGraph.capture_end = end_capture_and_wait
    return torch.compile(model, mode="reduce-overhead")


def end_capture_and_wait(graph, end=torch.cuda.CUDAGraph.capture_end):
    """torch 2.11 zeroes the generator's offset on the capture's stream, and replays with no wait.

    On a shared card the zero can land last, and that step then draws the first step's numbers.
    """
    end(graph)
    torch.cuda.synchronize()


class Run:
    def __init__(self, job, device, seed):
        self.job, self.device = job, device
        # The ranks of a tensor-parallel pair take the same batch, and drop the same units.
        self.data_rank = dist.get_rank() // (2 if job.wrapper == "tp" else 1)
        torch.manual_seed(seed)
        self.net = Net().to(device)
        self.model = WRAPPERS[job.wrapper](self.net, job, device)
        self.forward = compiled(self.model, job, device)
        options = {"fused": True} if "fused" in job.features else {}
        # torch's foreach kernels cannot mix meshes.
        options |= {"foreach": False} if job.wrapper == "tp" else {}
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, **options)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.is_scaled = "scaler" in job.features
        self.scaler = torch.amp.GradScaler(device.type, growth_interval=3, enabled=self.is_scaled)
        torch.manual_seed(100 * (seed + 1) + self.data_rank)

    def checkpointer(self, root):
        state = {"scheduler": self.scheduler} | ({"scaler": self.scaler} if self.is_scaled else {})
        options = {"state": state, "every": SAVED_AT, "overlap": "overlap" in self.job.features}
        if self.job.fault.endswith("on-nodes"):
            local = f"{root}-node{dist.get_rank()}"
            options |= {"local": local, "local_every": COMPLETED, "rescue": False}
        return Checkpointer(root, self.model, self.optimizer, **options)

    def batches(self, start):
        generator = torch.Generator().manual_seed(self.data_rank)
        workers = {"num_workers": 2, "multiprocessing_context": "fork"}
        return DataLoader(
            torch.randint(TOKENS, (STEPS, BATCH), generator=generator)[start:],
            batch_size=None,
            generator=generator,
            pin_memory=self.device.type != "cpu",
            **(workers if "workers" in self.job.features else {}),
        )

    def update(self, batch):
        tokens = batch.to(self.device, non_blocking=True)
        with torch.autocast(self.device.type, torch.float16, enabled=self.is_scaled):
            loss = nn.functional.cross_entropy(self.forward(tokens).float(), tokens.roll(1))
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.scheduler.step()
        # As a loop that logs its loss waits for the device.
        if not self.job.fault.endswith("unsynchronized"):
            loss.item()

    def meet_fault(self, batch):
        """Returns the batch to go on with."""
        fault, is_last = self.job.fault, dist.get_rank() == self.job.world_size - 1
        if fault == "kill" or (fault == "kill-one" and is_last):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "sigterm":
            # As torchrun and Slurm do, which signal the loader's workers too.
            for process in [multiprocessing.current_process(), *multiprocessing.active_children()]:
                os.kill(process.pid, signal.SIGTERM)
        self.net.fails_in_backward = fault == "oom" or (fault.startswith("oom-one") and is_last)
        return batch + TOKENS if fault.startswith("bad-index") and is_last else batch


def first(job, device, root, say):
    whole = Run(job, device, seed=0)
    after_each = []
    for batch in whole.batches(0):
        whole.update(batch)
        after_each.append(digest(whole.model, whole.optimizer))
    say(expected=after_each[-1], after_each=after_each)

    run = Run(job, device, seed=0)
    with run.checkpointer(root) as checkpointer:
        for completed, batch in enumerate(run.batches(0)):
            if completed == COMPLETED:
                checkpointer.wait()
                say(met_fault=True, at_fault=digest(run.model, run.optimizer))
                dist.barrier()
                torch.ones(1, device=device).item()
                batch = run.meet_fault(batch)
            run.update(batch)
            checkpointer.step()


def resumed(job, device, root, say):
    run = Run(job, device, seed=1)
    checkpointer = run.checkpointer(root)
    start = checkpointer.resume(exact=True)
    say(loaded=digest(run.model, run.optimizer))
    with checkpointer:
        for batch in run.batches(start):
            run.update(batch)
            checkpointer.step()
    checkpointer.close()
    say(start=start, found=digest(run.model, run.optimizer))
