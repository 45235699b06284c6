"""`dcpfast.tensors`."""

import collections
import concurrent.futures
import itertools
import mmap
import warnings
import weakref
from collections.abc import Iterator

import torch

from dcpfast._io.batches import batches
from dcpfast._io.options import PathLike, ReaderOptions, StorageOptions, locate
from dcpfast.errors import NotSupported, ResumeWarning
from dcpfast.training.load.saved.contents import Saved, SavedTensor, Source
from dcpfast.training.state import schema

__all__ = ["tensors"]

_BATCH_BYTES = 16 << 20
_BATCHES_AHEAD = 2
_KEPT_BYTES = 64 << 20
# The allocator reuses what is smaller.
_LEAST_KEPT = 128 << 10

_Batch = list[tuple[str, torch.Tensor]]


def tensors(
    path: PathLike,
    device: torch.device | str | int = "cpu",
    *,
    storage_options: StorageOptions = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor of a checkpoint, whole and verified, under its stored key.

    The next ones are read while the caller uses this one. Memory stays bounded unless the caller
    keeps them, which it may. It takes no collective.

    Args:
        path: A Hugging Face folder, or any other checkpoint that the tools read.
        device: Where the tensors are put.
        storage_options: For a URL, its endpoint, keys and so on, under fsspec's names.

    Raises:
        CheckpointError: For damage, when the iteration gets there. No damaged tensor is yielded.
    """
    # An engine's workers all read the same bytes, so those had best be in the page cache.
    options = ReaderOptions(direct_io=False)
    saved = Saved(Source(locate(path, storage_options), options, only_dcp=False), rank=0)
    skipped = ["it lacks the weights that skip_frozen left out"] * (schema.SKIPPED in saved.entries)
    for doubt in saved.doubts + skipped:
        warnings.warn(f"{saved.path}: {doubt}", ResumeWarning, stacklevel=2)
    keys = (key for key in saved.entries if not key.startswith(f"{schema.OWN}."))
    entries = {key: entry for key in keys if (entry := saved.tensor_entry(key))}
    for key, entry in entries.items():
        if not isinstance(entry.dtype, torch.dtype) or entry.layout is not torch.strided:
            problem = f"{saved.path}: key {key!r} is no dense tensor that this torch can hold"
            raise NotSupported(problem, str(saved.path), key)
    return _stream(saved, entries, torch.device(device))


def _stream(
    saved: Saved, entries: dict[str, SavedTensor], device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    memory = _Memory()

    def start(keys: list[str]) -> tuple[_Batch, concurrent.futures.Future[None]]:
        batch = [(key, memory.tensor_like(entries[key])) for key in keys]
        return batch[::-1], reader.submit(saved.fill, saved.reads_for(batch))

    with saved.load.in_background() as reader:
        started = map(start, batches(entries, lambda key: _size(entries[key]), _BATCH_BYTES))
        ahead = collections.deque(itertools.islice(started, _BATCHES_AHEAD))
        while ahead:
            batch, reading = ahead.popleft()
            reading.result()
            ahead.extend(itertools.islice(started, 1))
            while batch:
                yield batch[-1][0], batch.pop()[1].to(device)


def _size(entry: SavedTensor) -> int:
    return int(entry.shape.numel() * entry.dtype.itemsize)


class _Memory:
    """Reuses the memory of tensors that the caller has dropped. New pages cost more than a read."""

    def __init__(self) -> None:
        self._lent: dict[int, tuple[object, mmap.mmap]] = {}
        """By the identity of a weak reference to their lease, which is held here too."""
        # Any thread may drop a tensor, so only the atomic methods of a deque are used on it.
        self._dropped: collections.deque[object] = collections.deque()
        self._free: list[mmap.mmap] = []

    def tensor_like(self, entry: SavedTensor) -> torch.Tensor:
        if (size := _size(entry)) < _LEAST_KEPT:
            return torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        lease = memoryview(pages := self._pages(size))
        watch = weakref.ref(lease, self._dropped.append)
        self._lent[id(watch)] = watch, pages
        return torch.frombuffer(lease, dtype=entry.dtype).view(*entry.shape)

    def _pages(self, size: int) -> mmap.mmap:
        while self._dropped:
            self._free.append(self._lent.pop(id(self._dropped.popleft()))[1])
        # The last to be dropped are the likeliest to be in the CPU's cache.
        for number in reversed(range(len(self._free))):
            if len(self._free[number]) == size:
                return self._free.pop(number)
        while self._free and sum(map(len, self._free)) > _KEPT_BYTES:
            del self._free[0]
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            pages.madvise(mmap.MADV_HUGEPAGE)
        return pages
