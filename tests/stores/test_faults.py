"""A network and a server that fail: retries within a deadline, aborts, and Ctrl-C."""

import itertools
import os
import signal
import subprocess
import time

import dcpfast
import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcpfast import CheckpointError, CorruptCheckpoint
from support import s3_faults as faults
from support.buckets import LARGE, NEW, OLD, assert_succeeds, forked, raises
from support.checkpoints import assert_same, loaded_like, save
from support.commands import command_line, report
from support.s3_proxy import ALWAYS

IMPATIENT = {"storage_options": {"read_timeout": 2, "retry_timeout": 30}}
GIVING_UP = {"storage_options": {"read_timeout": 1, "retry_timeout": 1}}
PROMPTLY = 20
"""Seconds. Less than the default timeouts, which are all that would otherwise end a stall."""

REFUSALS = [faults.slow_down, faults.internal_error, faults.reset, faults.stall]
BAD_BODIES = [faults.short_body, faults.short_body_that_says_so, faults.stall_in_the_body]


def of_kind(kind):
    return lambda request: request.kind == kind


def is_download(request):
    return request.is_download


def is_second_part(request):
    return request.query.get("partNumber") == "2"


@pytest.mark.parametrize("fault", REFUSALS)
def test_a_save_outlasts_a_fault_in_each_kind_of_request(place, proxy, fault):
    save(OLD, place.url)
    kinds = ["list", "create", "part", "complete", "put", "delete"]
    rules = [proxy.on(of_kind(kind), fault) for kind in kinds]
    save(LARGE, place.url, storage_options={"read_timeout": 1, "retry_timeout": 60})
    assert [rule.hits for rule in rules] == [1] * len(kinds)
    place.assert_holds_only(LARGE)


@pytest.mark.parametrize("kind", ["part", "complete"])
def test_a_save_outlasts_a_lost_reply(place, proxy, kind):
    rule = proxy.on(of_kind(kind), faults.lost_reply)
    save(LARGE, place.url)
    assert rule.hits == 1
    place.assert_holds_only(LARGE)


def test_a_completion_that_fails_with_status_200_is_tried_again(place, proxy):
    """S3 sends the status before it has joined the parts."""
    rule = proxy.on(of_kind("complete"), faults.answer(200, "InternalError"))
    save(LARGE, place.url)
    assert rule.hits == 1
    place.assert_holds_only(LARGE)


@pytest.mark.parametrize("fault", [*REFUSALS, *BAD_BODIES, faults.altered_download])
@pytest.mark.parametrize("file", [".metadata", ".distcp"])
def test_a_load_outlasts_a_fault(place, proxy, fault, file):
    save(OLD, place.url)
    rule = proxy.on(lambda request: request.kind == "get" and request.key.endswith(file), fault)
    assert_same(loaded_like(OLD, place.url, **IMPATIENT), OLD)
    assert rule.hits == 1


def test_a_listing_that_is_cut_short_is_asked_for_again(place, proxy):
    save(OLD, place.url)
    rule = proxy.on(of_kind("list"), faults.short_body)
    assert dcpfast.clean(place.url)["leftovers"] == []
    assert rule.hits == 1


@pytest.mark.parametrize("fault", [faults.short_body, faults.altered_download])
def test_so_do_the_tools_and_a_load_of_stocks_checkpoint(root, proxy, fault):
    dcp.save(OLD, checkpoint_id=(root / "stock").url)
    save(OLD, (root / "ours").url)
    copy = root / "copy"
    for place in (root / "stock", root / "ours"):
        rules = [proxy.on(is_download, fault)]
        assert_same(loaded_like(OLD, place.url), OLD)
        rules.append(proxy.on(is_download, fault))
        assert report("verify", place.url)["ok"]
        rules.append(proxy.on(is_download, fault))
        report("reshard", place.url, copy.url, "--world-size=2", "--overwrite")
        copy.assert_holds(OLD)
        assert [rule.hits for rule in rules] == [1, 1, 1]


def test_downloads_that_are_always_altered_are_called_corrupt(place, proxy):
    save(OLD, place.url)
    rule = proxy.on(is_download, faults.altered_download, ALWAYS)
    with raises(CorruptCheckpoint):
        loaded_like(OLD, place.url)
    assert 3 <= rule.hits <= 12


@pytest.mark.parametrize("state", [NEW, LARGE], ids=["one request", "several parts"])
@pytest.mark.parametrize("what", ["is_upload", "is_commit"])
def test_an_altered_upload_is_refused_by_its_checksum_and_sent_again(place, proxy, state, what):
    proxy.on(lambda request: getattr(request, what), faults.altered_upload)
    save(state, place.url)
    assert [request.status for request in proxy.requests].count(400) == 1
    place.assert_holds_only(state)


def test_with_no_such_checksum_the_load_finds_it(place, proxy, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    proxy.on(lambda request: request.is_upload, faults.altered_upload)
    save(OLD, place.url)
    assert not any("x-amz-checksum-crc64nvme" in request.headers for request in proxy.requests)
    with raises(CorruptCheckpoint):
        loaded_like(OLD, place.url)


def test_retries_back_off(place, proxy):
    proxy.on(lambda request: request.is_upload, faults.slow_down, ALWAYS)
    with raises(OSError, "SlowDown|503"):
        save(OLD, place.url, storage_options={"retry_timeout": 3})
    assert 3 <= sum(request.is_upload for request in proxy.requests) <= 30


def test_a_slow_download_is_not_a_stall(place, proxy):
    def trickle(request, exchange):
        reply = exchange.ask(request)
        exchange.send(reply, only=0)
        for start in range(0, len(reply.body), step := len(reply.body) // 12):
            time.sleep(0.25)
            exchange.wfile.write(reply.body[start : start + step])

    save(OLD, place.url)
    proxy.on(is_download, trickle, ALWAYS)
    options = {"read_timeout": 2, "retry_timeout": 0.1}
    assert_same(loaded_like(OLD, place.url, storage_options=options), OLD)


@pytest.mark.parametrize("fault", [faults.slow_down, faults.reset, faults.stall, faults.denied])
@pytest.mark.parametrize("applies", [is_second_part, of_kind("complete")], ids=["part", "complete"])
def test_an_upload_that_fails_for_good_is_aborted(place, proxy, fault, applies):
    def job():
        with raises(OSError, place.key):
            save(LARGE, place.url, **GIVING_UP)

    save(OLD, place.url)
    proxy.on(applies, fault, ALWAYS)
    with forked(job) as child:
        # A server gets ten times as long to complete an upload, and a second try.
        assert_succeeds(child, 3 * PROMPTLY)
    place.assert_holds_only(OLD)


def test_an_abort_is_itself_retried(place, proxy):
    proxy.on(is_second_part, faults.denied, ALWAYS)
    rule = proxy.on(of_kind("abort"), faults.slow_down, 2)
    with raises(PermissionError):
        save(LARGE, place.url)
    assert (rule.hits, place.uploads(), place.names()) == (2, [], [])


def test_an_error_of_the_callers_aborts_the_upload(place, proxy):
    class Failing(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item):
            if next(calls) == 2:
                gate.wait_for_a_request()
                gate.open()
                raise ZeroDivisionError
            return super().resolve_data(write_item)

    calls = itertools.count()
    proxy.on(of_kind("part"), gate := faults.Gate())
    with raises(ZeroDivisionError):
        save(dict.fromkeys("abc", LARGE["weight"]), place.url, planner=Failing())
    assert (place.uploads(), place.names()) == ([], [])


@pytest.mark.parametrize("fault", [*REFUSALS, *BAD_BODIES])
def test_a_download_that_fails_for_good_is_no_damage(place, proxy, fault):
    """Or `resume()` would go back to an older checkpoint whenever the network is down."""

    def job():
        with raises(OSError, place.key) as caught:
            loaded_like(OLD, place.url, **GIVING_UP)
        assert not isinstance(caught.value, CheckpointError)

    def hopeless(request, exchange):
        # A client that asks again for the rest only would get there by halves.
        (fault if next(tries) < 3 else faults.reset)(request, exchange)

    tries = itertools.count()
    save(OLD, place.url)
    proxy.on(is_download, hopeless if fault in BAD_BODIES else fault, ALWAYS)
    with forked(job) as child:
        assert_succeeds(child, PROMPTLY)


INTERRUPTED = {
    "a save's listing": (of_kind("list"), lambda url: save(LARGE, url)),
    "a save's part": (is_second_part, lambda url: save(LARGE, url)),
    "a save's completion": (of_kind("complete"), lambda url: save(LARGE, url)),
    "dcpfast.save": (is_second_part, lambda url: dcpfast.save(url, torch.nn.Linear(3000, 3000))),
    "a load's metadata": (of_kind("get"), lambda url: loaded_like(OLD, url)),
    "a load's data": (is_download, lambda url: loaded_like(OLD, url)),
    "tensors, which reads on a thread": (is_download, lambda url: [*dcpfast.tensors(url)]),
    "verify": (is_download, dcpfast.verify),
}


@pytest.mark.parametrize("fault", [faults.stall, faults.slow_down])
@pytest.mark.parametrize(("applies", "call"), INTERRUPTED.values(), ids=INTERRUPTED)
def test_ctrl_c(place, proxy, applies, call, fault):
    def job():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with raises(KeyboardInterrupt):
            call(place.url)

    save(OLD, place.url)
    proxy.on(applies, gate := faults.Gate(fault), ALWAYS)
    gate.open()
    with forked(job) as child:
        gate.wait_for_a_request()
        os.kill(child.pid, signal.SIGINT)
        assert_succeeds(child, PROMPTLY)
    place.assert_holds_only(OLD)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_binary_and_aborts_its_upload(place, proxy, path, number):
    save(LARGE, path)
    proxy.on(is_second_part, gate := faults.Gate(faults.stall), ALWAYS)
    gate.open()
    with subprocess.Popen(command_line("reshard", path, place.url, "--world-size=1")) as tool:
        try:
            gate.wait_for_a_request()
            tool.send_signal(number)
            assert tool.wait(PROMPTLY) == 128 + number
        finally:
            tool.kill()
    assert (place.uploads(), place.names()) == ([], [])


def test_a_child_that_is_forked_during_an_upload_leaves_it_alone(place, proxy):
    """As a data loader's worker is, during a background save. This one even unwinds the save."""

    class Forking(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item):
            if next(calls) == 2:
                gate.wait_for_a_request()
                if not (child := os.fork()):
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(PROMPTLY)
                    raise SystemExit
                statuses.append(os.waitpid(child, 0)[1])
                gate.open()
            return super().resolve_data(write_item)

    parent, statuses, calls = os.getpid(), [], itertools.count()
    state = dict.fromkeys("abc", LARGE["weight"])
    proxy.on(of_kind("part"), gate := faults.Gate())
    try:
        save(state, place.url, planner=Forking())
    finally:
        if os.getpid() != parent:
            os._exit(0)
    assert statuses == [0]
    place.assert_holds_only(state)
