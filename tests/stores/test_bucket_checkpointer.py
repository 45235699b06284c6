"""A Checkpointer whose root is a URL."""

import dataclasses
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import dcpfast
import pytest
from dcpfast import Checkpointer, CheckpointError, ResumeWarning
from support import s3_faults as faults
from support.buckets import forked, raises
from support.checkpoints import assert_same
from support.fine_tuning import FROZEN_BYTES, FineTune
from support.jobs import Crash, Job, exiting, statuses, trained, weights_after
from support.ranks import run_ranks, start_ranks
from support.runs import STEPS, Case
from support.s3_proxy import ALWAYS
from support.training import weights

GIVING_UP = {"storage_options": {"retry_timeout": 1}}


def train(root, steps, **options):
    job = Job(root.url, **options)
    with job.checkpointer:
        job.checkpointer.resume()
        return job.train(steps)


def resumed(root, **how):
    job = Job(root.url, seed=1)
    return job.checkpointer.resume(**how), job.weights()


def folders(*steps):
    return [f"step-{step:06}" for step in steps]


@pytest.mark.parametrize(("kind", "world_size"), [("plain", 1), ("fsdp2", 2)])
def test_a_run_resumes_exactly(root, kind, world_size):
    def job(rank):
        expected = weights(Case(kind).run(STEPS).model)
        trained(root.url, 3, kind, every=2)
        assert_same(weights(trained(root.url, STEPS, kind, every=2).model), expected)

    run_ranks(world_size, job)
    assert root.children() == folders(2, 3, 4, 5)


def test_paths_are_urls(root):
    committed, url = [], (root / "step-000002").url
    job = train(root, 2, every=2, on_commit=lambda step, path: committed.append(path))
    assert committed == [url] and job.checkpointer.stats.path == url
    assert job.checkpointer.resume(at=url) == 2
    assert job.checkpointer.report.path == url


def test_retention_keeps_the_newest_the_milestones_and_what_is_not_ours(root):
    (root / "step-000001/notes.txt").write(b"mine")
    (root / "logs/a.txt").write(b"mine")
    train(root, 7, every=1, keep=2, keep_every=3)
    assert root.children() == ["logs", *folders(1, 3, 6, 7)]
    assert (root / "step-000001").names() == ["notes.txt"]
    assert len((root / "step-000007").names()) == 2


def test_retention_is_quiet_about_a_folder_that_is_gone_and_still_listed(root, proxy, caplog):
    def listing_it(request, exchange):
        reply = exchange.ask(request)
        folder = f"<CommonPrefixes><Prefix>{root.key}/step-000001/</Prefix></CommonPrefixes>"
        body = reply.body.replace(b"</ListBucketResult>", f"{folder}</ListBucketResult>".encode())
        exchange.send(dataclasses.replace(reply, body=body))

    rule = proxy.on(lambda it: it.query.get("prefix") == f"{root.key}/", listing_it, ALWAYS)
    train(root, 8, every=2, keep=1)
    assert (root.children(), caplog.messages) == (folders(8), []) and rule.hits > 0


def test_tags_and_going_back(root, tmp_path):
    job = Job(root.url, every=1, keep=1)
    with job.checkpointer:
        job.train(2).checkpointer.save(tag="best")
        job.train(3)
    assert root.children() == ["dcpfast-run.json", *folders(2, 5)]
    assert resumed(root, at="best") == (2, weights_after(2, tmp_path))
    with job.checkpointer:
        job.checkpointer.resume(at="best")
        job.train(1)
    assert json.loads((root / "dcpfast-run.json").read())["line"] == 2
    assert resumed(root) == (3, weights_after(3, tmp_path))


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_crash_is_rescued(root, tmp_path, world_size):
    def crash(rank):
        job = Job(root.url, every=2)
        with pytest.raises(Crash), job.checkpointer:
            job.train(3)
            raise Crash

    run_ranks(world_size, crash)
    assert root.children()[0].startswith("rescue-000003-")
    expected = (3, weights_after(3, tmp_path))
    assert run_ranks(world_size, lambda rank: resumed(root)) == [expected] * world_size
    run_ranks(world_size, lambda rank: train(root, 1, every=1, keep=1) and None)
    assert root.children() == folders(4)


def test_a_stop_signal_saves_the_step(root):
    @exiting
    def job(rank):
        job = Job(root.url)
        with job.checkpointer:
            job.train(2)
            os.kill(os.getpid(), signal.SIGTERM)
            job.train(1000)

    with start_ranks(1, job) as started:
        assert statuses(started) == [128 + signal.SIGTERM]
    assert resumed(root)[0] == 3


def test_a_damaged_checkpoint_is_passed_over(root, tmp_path):
    train(root, 2, every=1)
    (root / "step-000002").data_files()[0].delete()
    with pytest.warns(ResumeWarning, match="step-000002"):
        assert resumed(root) == (1, weights_after(1, tmp_path))


@pytest.mark.filterwarnings("ignore::dcpfast.ResumeWarning")
@pytest.mark.parametrize("at", ["is_upload", "is_commit"])
def test_a_killed_save_is_passed_over_and_cleared_away(root, proxy, at):
    train(root, 2, every=2)
    proxy.on(lambda request: getattr(request, at), gate := faults.Gate(faults.reset))
    with forked(lambda: train(root, 1, every=1)):
        gate.wait_for_a_request()
    gate.open()
    assert resumed(root)[0] == 2
    train(root, 2, every=2, keep=1)
    assert root.children() == folders(4)


@pytest.mark.filterwarnings("ignore::dcpfast.ResumeWarning")
@pytest.mark.parametrize("allowed", range(5))
def test_retention_that_is_cut_off_is_finished_later(root, proxy, allowed):
    train(root, 1, every=1)
    proxy.on(lambda request: request.kind == "delete", faults.no_fault, allowed)
    proxy.on(lambda request: request.kind == "delete", faults.denied, ALWAYS)
    train(root, 1, every=1, keep=1)
    proxy.mend()
    assert resumed(root)[0] == 2
    train(root, 1, every=1, keep=1)
    assert root.children() == folders(3)


@pytest.mark.parametrize("fault", [faults.denied, faults.slow_down, faults.reset])
@pytest.mark.parametrize("kind", ["list", "get"])
def test_a_store_that_fails_never_sends_the_run_back(root, proxy, fault, kind):
    def applies(request):
        return request.kind == kind and (kind == "list" or "step-000002" in request.key)

    train(root, 2, every=1)
    proxy.on(applies, fault, ALWAYS)
    with raises((OSError, CheckpointError)):
        Job(root.url, **GIVING_UP).checkpointer.resume()


def test_a_background_save_that_fails_is_reported_and_the_next_one_works(root, proxy):
    job = Job(root.url, **GIVING_UP).train(1)
    proxy.on(lambda request: request.is_upload, faults.slow_down, ALWAYS)
    job.checkpointer.save()
    with raises((OSError, CheckpointError), "SlowDown|503"):
        job.checkpointer.wait()
    proxy.mend()
    job.train(1).checkpointer.save()
    job.checkpointer.close()
    assert resumed(root)[0] == 2


def test_the_newest_checkpoint_is_found_past_the_first_1000_keys(root, proxy):
    train(root, 2, every=2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: (root / f"log-{n}.txt").write(b"x"), range(1050)))
    assert resumed(root)[0] == 2
    assert any("continuation-token" in request.query for request in proxy.requests)


def test_a_run_that_is_copied_to_a_disk_resumes_there(root, tmp_path):
    run = trained(root.url, 2, every=2)
    copy = Case("plain", seed=1)
    assert copy.call(Checkpointer, root.download(tmp_path)).resume() == 2
    assert_same(weights(copy.model), weights(run.model))


@pytest.mark.filterwarnings("ignore::dcpfast.ResumeWarning")
def test_a_folder_that_is_only_another_tools_marker_is_passed_over(root, proxy):
    def listing_the_marker(request, exchange):
        """SeaweedFS makes a real folder of a marker, and S3 lists it as an object."""
        reply = exchange.ask(request)
        marker = (
            f"<Contents><Key>{root.key}/step-000009/</Key><Size>0</Size>"
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>"
        )
        body = reply.body.replace(b"</ListBucketResult>", marker.encode())
        exchange.send(dataclasses.replace(reply, body=body))

    train(root, 2, every=2)
    (root / "step-000009/").write(b"")
    rule = proxy.on(lambda it: "step-000009" in str(it.query), listing_the_marker, ALWAYS)
    assert resumed(root)[0] == 2 and rule.hits > 0


@pytest.mark.parametrize("steps", [0, 2])
def test_a_folder_that_the_server_lists_after_its_last_object_is_passed_over(root, proxy, steps):
    def listing_it(request, exchange):
        reply = exchange.ask(request)
        folder = f"<CommonPrefixes><Prefix>{root.key}/step-000009/</Prefix></CommonPrefixes>"
        body = reply.body.replace(b"</ListBucketResult>", f"{folder}</ListBucketResult>".encode())
        exchange.send(dataclasses.replace(reply, body=body))

    rule = proxy.on(lambda it: it.query.get("prefix") == f"{root.key}/", listing_it, ALWAYS)
    train(root, steps, every=2, keep=1)
    assert resumed(root)[0] == steps and rule.hits > 0


def test_unchanged_tensors_are_copied_on_the_server(root, tmp_path):
    run = FineTune()
    checkpointer = Checkpointer(root.url, run.model, run.optimizer, every=1, keep=2)
    for _ in range(3):
        run.step()
        checkpointer.step()
    checkpointer.close()
    assert checkpointer.stats.shared_bytes == FROZEN_BYTES
    other = FineTune(seed=1)
    assert Checkpointer(root.download(tmp_path), other.model, other.optimizer).resume() == 3
    assert_same(other.model.state_dict(), run.model.state_dict())


def test_a_restarted_job_takes_over_and_one_that_is_behind_is_refused(root):
    old, behind = train(root, 1, every=1, keep=1), Job(root.url)
    behind.checkpointer.resume()
    old.train(1).checkpointer.wait()
    with pytest.raises(CheckpointError, match="another job has saved step-000002"):
        behind.train(1)
    new = train(root, 1, every=1, keep=1)
    before = root.contents()
    with pytest.raises(CheckpointError, match="another job has taken it over"):
        old.train(1).checkpointer.wait()
    assert root.contents() == before and resumed(root) == (3, new.weights())
    assert [start["step"] for start in dcpfast.ls(root.url)["starts"]] == [0, 2]


def test_a_damaged_checkpoint_is_set_aside(root):
    train(root, 2, every=1)
    (root / "step-000002").data_files()[0].delete()
    with pytest.warns(ResumeWarning, match="step-000002"):
        train(root, 2, every=1, keep=1)
    assert root.children() == ["dcpfast-run.json", "step-000002", "step-000003-line2"]
    assert [found["ok"] for found in dcpfast.verify(root.url)["checkpoints"]] == [False, True]
