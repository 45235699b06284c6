"""Saves to and loads from an S3 server on loopback, near and as distant as S3 is.

The server shares the cores. The CPU time is the client's alone.
"""

import contextlib
import itertools
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import obstore.store
from contenders import Dcp, fast, local_bytes
from contest import Ours, Recipe, place_of, saves_and_loads
from measure import on_ranks
from models import BASE, DENSE, dense_run, noise
from report import OURS, RAW, Row, timed
from support.s3_connector import connector_reader, connector_writer
from support.s3_server import BUCKET, REGION
from throttle import DISTANT, bucket
from torch.distributed.checkpoint.fsspec_filesystem import FsspecReader, FsspecWriter

PART = 16 << 20
CONNECTOR = "s3torchconnector"
PEERS = {
    CONNECTOR: Dcp(connector_writer, connector_reader),
    "stock with s3fs": Dcp(FsspecWriter, FsspecReader),
}


class Raw:
    """The limit: as many bytes in one object, with no checksum, and read into no tensor."""

    def __init__(self, data, at_once):
        self._data, self._at_once = data, at_once
        self._store = obstore.store.S3Store(
            BUCKET, region=REGION, unsigned_payload=True, client_options={"allow_http": True}
        )

    def save(self, state, url):
        options = {"chunk_size": PART, "max_concurrency": self._at_once, "use_multipart": True}
        self._store.put(_key(url), self._data, **options)

    def load(self, state, url):
        def get(start):
            return len(self._store.get_range(_key(url), start=start, end=min(start + PART, size)))

        size = len(self._data)
        with ThreadPoolExecutor(self._at_once) as pool:
            assert sum(pool.map(get, range(0, size, PART))) == size


def _key(url):
    return url.split("/", 3)[3]


def compete(subject, entrants, place, options):
    def new_url():
        return contextlib.nullcontext(f"s3://{BUCKET}/{os.getpid()}/{next(numbers)}")

    numbers = itertools.count()
    return saves_and_loads(subject, entrants, new_url, options.rounds), place_of(place, subject)


def near(options):
    state = BASE.cut(options.scale).state()
    data = noise((local_bytes(state) // 4,)).numpy().tobytes()
    raws = {f"{RAW} requests, {at_once} at once": Raw(data, at_once) for at_once in (8, 16)}
    return compete(state, {OURS: fast(), **raws, **PEERS}, "bucket", options)


def distant(options):
    run = dense_run(options.scale / 2)
    recipes = {name: Recipe(peer) for name, peer in PEERS.items()}
    return compete(run, {OURS: Ours(), **recipes}, DISTANT, options)


def rows(options):
    warnings.filterwarnings("ignore", "fsync not supported|The given buffer is not writable")
    with bucket(options.disk, is_distant=False):
        costs, place = on_ranks(1, near, options)
    for call in costs:
        work = f"`dcp.{call}`: {BASE.name}"
        yield timed(work, place, costs[call])
        yield timed(work, place, costs[call], against=RAW, target=0.9 if call == "save" else None)
    ours, peer = (costs["save"][name].cpu_seconds for name in (OURS, CONNECTOR))
    yield Row(f"`dcp.save`, CPU time: {BASE.name}", place, ours, {CONNECTOR: peer}, target=2)
    with bucket(options.disk, is_distant=True):
        costs, place = on_ranks(1, distant, options)
    yield from (timed(f"`{call}`: {DENSE.name} and AdamW", place, costs[call]) for call in costs)
