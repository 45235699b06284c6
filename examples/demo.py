"""Train under FSDP2 on two ranks, save, resume on three, and check every value.

Run it with plain `python`; it starts `torchrun` itself. Stock DCP does the same beside it.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dcpfast import FastReader, FastWriter
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

VOCABULARY, WIDTH = 8000, 384


class SmallTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, batch_first=True) for _ in range(4)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.size(1))
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def build(name, pretrained):
    """The sharded model and its optimizer. Unless it is `pretrained`, its weights are random."""
    if name is None:
        model = SmallTransformer()
        blocks = model.blocks
    else:
        from transformers import AutoConfig, AutoModelForCausalLM

        if pretrained:
            model = AutoModelForCausalLM.from_pretrained(name).train()
        else:
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
        blocks = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4)


def train_step(model, optimizer):
    tokens = torch.arange(33).unsqueeze(0) * (dist.get_rank() + 1)
    output = model(tokens[:, :-1])
    logits = getattr(output, "logits", output)
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def state_of(model, optimizer):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def tensors_of(state, prefix=""):
    for key, value in state.items():
        if isinstance(value, dict):
            yield from tensors_of(value, f"{prefix}{key}.")
        elif isinstance(value, torch.Tensor):
            yield prefix + key, value


def digests(state):
    def digest(tensor):
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        return hashlib.sha256(whole.detach().contiguous().numpy()).hexdigest()

    return {key: digest(tensor) for key, tensor in sorted(tensors_of(state))}


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def timed(label, function, *args, **kwargs):
    dist.barrier()
    started = time.perf_counter()
    function(*args, **kwargs)
    say(f"  {label:<34}{time.perf_counter() - started:6.2f} s")


def train(folder, name):
    torch.manual_seed(0)
    model, optimizer = build(name, pretrained=True)
    losses = [train_step(model, optimizer) for _ in range(3)]
    state = state_of(model, optimizer)
    size = sum(tensor.numel() * tensor.itemsize for _, tensor in tensors_of(state))
    say(
        f"Trained on 2 ranks: loss {losses[0]:.3f} to {losses[-1]:.3f}. Saving {size / 1e6:.0f} MB."
    )
    timed("stock", dcp.save, state, storage_writer=dcp.FileSystemWriter(folder / "stock"))
    timed("dcpfast", dcp.save, state, storage_writer=FastWriter(folder / "dcpfast"))
    expected = digests(state)
    if dist.get_rank() == 0:
        (folder / "digests.json").write_text(json.dumps(expected))


def resume(folder, name):
    torch.manual_seed(1)
    model, optimizer = build(name, pretrained=False)
    state, expected = state_of(model, optimizer), json.loads((folder / "digests.json").read_text())
    say("Resuming on 3 ranks, from a cold cache.")
    for label, reader in [
        ("stock, its own checkpoint", dcp.FileSystemReader(folder / "stock")),
        ("stock, dcpfast's checkpoint", dcp.FileSystemReader(folder / "dcpfast")),
        ("dcpfast, verifying every byte", FastReader(folder / "dcpfast")),
    ]:
        for _, tensor in tensors_of(state):
            tensor.fill_(float("nan"))
        for file in reader.path.iterdir():
            with open(file, "rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        timed(label, dcp.load, state, storage_reader=reader)
        if digests(state) != expected:
            raise SystemExit(f"{label}: the loaded state is not the saved one")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    loss = train_step(model, optimizer)
    say(f"All {len(expected)} tensors were bit-identical each time. The next loss is {loss:.3f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a causal language model on Hugging Face")
    parser.add_argument("--phase", choices=["train", "resume"], help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, default=Path(), help="where to put the checkpoints")
    options = parser.parse_args()
    if options.phase is not None:
        warnings.filterwarnings("ignore", category=FutureWarning)
        dist.init_process_group("gloo")
        {"train": train, "resume": resume}[options.phase](options.folder, options.model)
        dist.barrier()
        dist.destroy_process_group()
        return
    model = ["--model", options.model] if options.model else []
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **os.environ}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    with tempfile.TemporaryDirectory(prefix="demo-", dir=options.folder) as folder:
        for phase, ranks in [("train", 2), ("resume", 3)]:
            script = [__file__, "--phase", phase, "--folder", folder, *model]
            subprocess.run(
                [*torchrun, f"--nproc-per-node={ranks}", *script], env=environment, check=True
            )


if __name__ == "__main__":
    main()
