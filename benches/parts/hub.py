"""A Hugging Face folder: into FSDP2 on two ranks, out again, and tensor by tensor.

Every turn has fresh processes. A peer that needs more memory than there is, is left out.
"""

import dcpfast
import torch
import torch.distributed.checkpoint as dcp
import transformers
from contenders import local, rank, sync_all
from contest import empty_folder
from measure import evict, fits, measure, on_ranks, take_turns
from models import BASE, EXPERTS, checksum_of, noise, sharded
from report import OURS, timed
from safetensors import safe_open
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import AutoConfig, AutoModelForCausalLM

RANKS = 2
# So that no turn pays for an import.
IMPORTED = transformers.OlmoeForCausalLM, transformers.MistralForCausalLM


def on_meta(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def publish(folder, shape):
    """Returns the checksums of each rank's shards."""
    model = on_meta(shape.config())
    state = {key: noise(blank.shape, shape.dtype) for key, blank in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    dcpfast.export(folder, model)
    return [[checksum_of(whole.chunk(RANKS)[n]) for whole in state.values()] for n in range(RANKS)]


def blank_of(folder):
    return sharded(on_meta(AutoConfig.from_pretrained(folder)))


def by_dcpfast(folder):
    dcpfast.load(folder, model := blank_of(folder))
    return model


def by_transformers(folder):
    return sharded(AutoModelForCausalLM.from_pretrained(folder))


def by_torch(folder):
    model = blank_of(folder).to_empty(device="cpu")
    dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    return model


def by_slices(folder):
    model = blank_of(folder).to_empty(device="cpu")
    state = model.state_dict()
    for key, file in keys_of(folder):
        shard = state[key].to_local()
        shard.copy_(file.get_slice(key)[rank() * len(shard) : (rank() + 1) * len(shard)])
    return model


def keys_of(folder, **options):
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt", **options) as file:
            yield from ((key, file) for key in file.offset_keys())


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def timed_load(load, folder, checksums):
    evict(folder)
    shards, models = size_of(folder) // RANKS, []
    cost = measure(lambda: models.append(load(folder)), allocates=shards)
    assert [checksum_of(local(own)) for own in models[0].state_dict().values()] == checksums[rank()]
    return cost._replace(extra_mib=cost.extra_mib - shards / 2**20)


def export_by_transformers(out, model):
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_model_state_dict(model, options=options)
    if rank() == 0:
        plain = on_meta(model.config)
        plain.barrier_after_gathered_checkpoint_save = lambda _: None
        plain.save_pretrained(out, state_dict=state)
    sync_all(out.parent)


def timed_export(export, folder):
    model = by_dcpfast(folder)
    with empty_folder(folder.parent) as parent:
        cost = measure(lambda: export(parent / "out", model), allocates=size_of(folder) // RANKS)
        assert rank() or dcpfast.diff(folder, parent / "out")["identical"]
    return cost


def by_safetensors(backend):
    return lambda folder: (
        (key, file.get_tensor(key)) for key, file in keys_of(folder, backend=backend)
    )


def timed_tensors(tensors, folder, is_cached):
    """As an inference engine does, it copies each tensor into memory of its own."""

    def consume():
        for key, tensor in tensors(folder):
            room[key].copy_(tensor)

    # An idle thread of OpenMP would spin, and take a core from whoever reads.
    torch.set_num_threads(1)
    # This brings the files into the cache.
    room, checksums = {}, {}
    for key, tensor in by_safetensors("pread")(folder):
        room[key], checksums[key] = torch.zeros_like(tensor), checksum_of(tensor)
    if not is_cached:
        evict(folder)
    cost = measure(consume)
    assert {key: checksum_of(tensor) for key, tensor in room.items()} == checksums
    return cost


def rows(options):
    def contest(work, ranks, timer, contenders, *more, medium="disk"):
        def turn(_name, contender):
            return {work: on_ranks(ranks, timer, contender, folder, *more)}

        costs = take_turns(contenders, turn, options.rounds)[work]
        size = f"{size_of(folder) / ranks / 1e6:,.0f} MB"
        return timed(work, f"{medium}, {f'{ranks} x ' * (ranks > 1)}{size}", costs)

    def if_it_fits(peers):
        return peers if fits(", ".join(peers), 4 * size_of(folder)) else {}

    transformers.logging.disable_progress_bar()
    checksums = on_ranks(1, publish, folder := options.disk / "base", BASE.cut(options.scale))
    loads = {OURS: by_dcpfast, "HuggingFaceStorageReader": by_torch, "safetensors": by_slices}
    yield contest(f"`load`: {BASE.name} from the Hub's files", RANKS, timed_load, loads, checksums)
    checksums = on_ranks(1, publish, folder := options.disk / "experts", EXPERTS.cut(options.scale))
    loads = {OURS: by_dcpfast} | if_it_fits({"from_pretrained": by_transformers})
    yield contest(
        f"`load`: {EXPERTS.name} from the Hub's files", RANKS, timed_load, loads, checksums
    )
    exports = {OURS: dcpfast.export} | if_it_fits({"save_pretrained": export_by_transformers})
    yield contest(f"`export`: {EXPERTS.name}", RANKS, timed_export, exports)
    readers = {f"safetensors, {how}": by_safetensors(how) for how in ("mmap", "pread")}
    readers[OURS] = dcpfast.tensors
    for medium in ("disk", "page cache"):
        work, is_cached = f"`tensors`: {EXPERTS.name}", medium != "disk"
        yield contest(work, 1, timed_tensors, readers, is_cached, medium=medium)
