"""Outputs in a real S3 server."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress

import pytest

import unickpt
from tests.support.files import files_in, flip_data_bit
from tests.support.paths import sample
from tools import s3_server
from tools.proxy import Proxy
from tools.ranks import launch
from unickpt import DamagedCheckpointError, OutputError, StorageError
from unickpt.storage.s3 import lease
from unickpt.storage.s3.store import S3Store

ZERO2, ZERO3 = sample("ds0.20-zero2-bf16-dp3-frozen-tied"), sample("ds0.20-zero3-bf16-dp3-extrastate")
FORK, PATIENCE = multiprocessing.get_context("fork"), 120


def on_a_disk(tmp_path, command, source, **options):
    command(source, (folder := tmp_path / str(len(os.listdir(tmp_path)))) / "out", **options)
    return files_in(folder)


def shown(bucket):
    return {name: data for name, data in bucket.files("new").items() if not name.startswith(".")}


def assert_tidy(bucket, expected):
    assert bucket.files("new") == expected and not bucket.uploads()


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (unickpt.convert, {}),
        (unickpt.convert, {"to": "safetensors"}),
        (unickpt.convert, {"to": "dcp"}),
        (unickpt.convert, {"to": "torch", "with_optimizer": True}),
        (unickpt.reshape, {"dp": 3}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value.get("to", "")),
)
def test_from_bucket_to_bucket_gives_a_disks_bytes_though_requests_fail(command, options, large, bucket, tmp_path):
    url = bucket.upload(large)
    bucket.proxy.fail = bucket.proxy.cut = 0.05
    result = command(url, bucket / "new/out", **options)
    assert not os.listdir(tmp_path) and any("partNumber=3" in request.path for request in bucket.proxy.requests)
    assert_tidy(bucket, on_a_disk(tmp_path, command, large, **options))
    with pytest.raises(OutputError, match="--force"):
        command(url, result, **options)


def test_many_workers_fill_one_object(large, bucket, tmp_path):
    url = bucket.upload(large)
    read = launch(3, lambda: unickpt.convert(url, bucket / "new/out", to="dcp", distributed=True).bytes_read)
    assert len(set(read)) == 1
    assert_tidy(bucket, on_a_disk(tmp_path, unickpt.convert, large, to="dcp"))


def test_the_default_output_and_an_empty_file(bucket, copy, tmp_path):
    (folder := copy(ZERO2, "trainer")).joinpath("empty").touch()
    url = bucket.upload(folder)
    assert unickpt.verify(unickpt.convert(url, to="universal")).path.endswith("_universal")
    unickpt.reshape(url, bucket / "new/out", dp=2, keep_layout=True)
    assert_tidy(bucket, on_a_disk(tmp_path, unickpt.reshape, folder, dp=2, keep_layout=True))


def test_parts_grow_so_that_a_file_has_at_most_ten_thousand():
    for size in (1, 83_886_080_000, 83_886_080_001, 5 << 40):
        assert 5 << 20 <= S3Store().part_bytes(size) <= 5 << 30 and size / S3Store().part_bytes(size) <= 10_000


def killed(bucket, is_fatal, work):
    """Runs `work` in a process that is killed at a request, which the server never sees. False if none was fatal.

    The process has a proxy of its own, so that none of its requests reaches the server after this has returned.
    """

    def through_own_proxy():
        os.environ.update(s3_server.environment(proxy.url))
        work()

    process, is_dead = FORK.Process(target=through_own_proxy), threading.Event()

    def intercept(request):
        if is_dead.is_set() or is_fatal(request):
            is_dead.set()
            process.kill()
            return 500, "InternalError"

    with Proxy(bucket.endpoint) as proxy:
        proxy.intercept = intercept
        process.start()
        process.join()
        proxy.settle()
    assert process.exitcode == -signal.SIGKILL * is_dead.is_set()
    return is_dead.is_set()


def test_after_a_kill_the_same_command_goes_on_from_the_finished_parts(large, bucket, tmp_path):
    def is_fatal(request):
        return request.method == "PUT" and request.path.endswith(".uploads")

    assert killed(bucket, is_fatal, lambda: unickpt.reshape(large, bucket / "new/out", dp=3))
    with pytest.raises(unickpt.CheckpointNotFoundError):
        unickpt.open(bucket / "new")
    bucket.proxy.reset()
    result = unickpt.reshape(large, bucket / "new/out", dp=3)
    assert result.bytes_written == 0 and bucket.proxy.counts["up"] < 1 << 20
    assert_tidy(bucket, on_a_disk(tmp_path, unickpt.reshape, large, dp=3))


def test_another_command_aborts_what_a_killed_one_left(bucket, tmp_path):
    assert killed(
        bucket,
        lambda request: "partNumber" in request.path,
        lambda: unickpt.convert(ZERO2, bucket / "new/out", to="universal"),
    )
    assert bucket.uploads()
    unickpt.convert(ZERO3, bucket / "new/out", to="dcp")
    assert_tidy(bucket, on_a_disk(tmp_path, unickpt.convert, ZERO3, to="dcp"))


@pytest.mark.parametrize(
    ("command", "old", "new"),
    [
        (unickpt.reshape, (ZERO2, {"dp": 2}), (ZERO3, {"dp": 1})),
        (unickpt.convert, *((source, {"to": "torch", "with_optimizer": True}) for source in (ZERO2, ZERO3))),
    ],
    ids=["a folder", "a pair of files"],
)
def test_a_kill_at_any_write_of_force_never_mixes_old_and_new(command, old, new, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SILENT_BEATS", 0)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 60)
    before, after = (on_a_disk(tmp_path, command, source, **options) for source, options in (old, new))
    seen = set()
    for count in range(1, 100):
        command(old[0], bucket / "new/out", force=True, **old[1])
        writes = []

        def is_fatal(request, writes=writes, count=count):
            writes += [request] * (request.method != "GET")
            return len(writes) >= count

        if not killed(bucket, is_fatal, lambda: command(new[0], bucket / "new/out", force=True, **new[1])):
            break
        left = {name: data for name, data in shown(bucket).items() if "unickpt-unfinished" not in name}
        assert left.items() <= before.items() or left.items() <= after.items()
        try:
            assert unickpt.verify(bucket / "new/out").ok and left in (before, after)
            seen.add("old" if left == before else "new")
        except (AssertionError, unickpt.CheckpointNotFoundError):
            with pytest.raises(unickpt.UnickptError, match="not finished|does not exist"):
                unickpt.open(bucket / "new/out")
            seen.add("refused")
        command(new[0], bucket / "new/out", force=True, **new[1])
        assert_tidy(bucket, after)
    assert seen == {"old", "refused", "new"}


def test_an_unfinished_output_is_no_empty_folder_to_a_job_nor_sound_on_a_disk(bucket, copy):
    from tools.ranks import RankError, torch

    def is_fatal(request):
        return request.method == "POST" and "uploadId" in request.path

    assert killed(bucket, is_fatal, lambda: unickpt.reshape(ZERO2, bucket / "new/out", dp=2))
    with pytest.raises(RankError, match="not finished"):
        launch(1, lambda: unickpt.load(torch.nn.Linear(1, 1), bucket / "new"))
    (copy(ZERO2) / ".unickpt-unfinished").touch()
    with pytest.raises(DamagedCheckpointError, match="not finished"):
        unickpt.open(next(path for path in copy(ZERO2, "other").parent.glob("saved/*") if path.is_dir()))
    bucket.proxy.reset()
    unickpt.reshape(ZERO2, bucket / "new/out", dp=2)
    assert unickpt.verify(bucket / "new").ok and not any("partNumber" in each.path for each in bucket.proxy.requests)


@pytest.mark.parametrize("sources", [(ZERO2, ZERO3, ZERO2), (ZERO3,) * 3], ids=["different", "the same"])
def test_of_rival_writers_exactly_one_wins(sources, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SILENT_BEATS", 100)
    bucket.proxy.latency, bucket.proxy.cut = 0.02, 0.1

    def work():
        with suppress(OutputError):
            return unickpt.reshape(sources[int(os.environ["RANK"])], bucket / "new/out", dp=2).source

    (winner,) = filter(None, launch(3, work))
    assert_tidy(bucket, on_a_disk(tmp_path, unickpt.reshape, winner, dp=2))


def test_a_writer_that_was_taken_for_dead_stops(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SILENT_BEATS", 0)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 60)
    rival = FORK.Process(target=lambda: unickpt.reshape(ZERO3, bucket / "new/out", dp=2))

    def overtake(request):
        if request.path.endswith(".uploads"):
            bucket.proxy.intercept = lambda request: None
            rival.start()
            rival.join()

    bucket.proxy.intercept = overtake
    with pytest.raises(OutputError, match="another conversion"):
        unickpt.reshape(ZERO2, bucket / "new/out", dp=2)
    assert shown(bucket) == on_a_disk(tmp_path, unickpt.reshape, ZERO3, dp=2) and not bucket.uploads()


def test_a_damaged_source_leaves_the_old_output_and_no_upload(bucket, copy):
    unickpt.convert(ZERO2, bucket / "new/out", to="dcp")
    before = bucket.files("new")
    flip_data_bit(min((folder := copy(ZERO3)).rglob("*optim_states.pt")))
    with pytest.raises(DamagedCheckpointError, match="CRC-32"):
        unickpt.convert(folder, bucket / "new/out", to="dcp", force=True)
    assert_tidy(bucket, before)


def test_force_replaces_neither_the_source_nor_a_strangers_files(bucket):
    url = bucket.upload(ZERO2)
    bucket.put("new/notes.txt", b"mine")
    for destination, cause in ((url, "is the source"), (bucket / "new", "not an earlier output")):
        with pytest.raises(OutputError, match=cause):
            unickpt.convert(url, destination, to="universal", force=True)
    assert {request.method for request in bucket.proxy.requests} == {"GET"}


@pytest.mark.parametrize("state", ["whole", "without an inventory", "unfinished"])
def test_force_keeps_what_was_added_or_changed(state, bucket):
    unickpt.convert(ZERO2, bucket / "new/out", to="dcp")
    written = bucket.files("new")
    if state != "whole":
        bucket.delete("new/out/.unickpt-files")
    if state == "unfinished":
        bucket.put("new/out/.unickpt-unfinished", b"")
    bucket.put("new/out/.notes", b"mine")
    bucket.put("new/out/__0_0.distcp", bytes(len(written["out/__0_0.distcp"])))
    before = bucket.files("new")
    with pytest.raises(OutputError, match=r"2 files .*: \.notes, __0_0\.distcp\. Choose"):
        unickpt.convert(ZERO2, bucket / "new/out", to="dcp", force=True)
    assert_tidy(bucket, before)
    for name in (".notes", "__0_0.distcp"):
        bucket.delete(f"new/out/{name}")
    unickpt.convert(ZERO2, bucket / "new/out", to="dcp", force=True)
    assert_tidy(bucket, written)


def test_a_pointer_does_not_go_back(bucket):
    bucket.upload(sample("ds0.10-zero2-fp16-dp3") / "global_step4", "new/last")
    bucket.put("new/latest", b"last")
    with pytest.raises(OutputError, match="at step 4, and this output is at step 3"):
        unickpt.reshape(ZERO2, bucket / "new/out", dp=2, force=True)
    assert {request.method for request in bucket.proxy.requests} == {"GET"}


def test_credentials_that_may_only_read(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.READER)
    with pytest.raises(StorageError, match="access is denied.*PutObject"):
        unickpt.convert(bucket.upload(ZERO2), to="universal")


def test_a_server_that_ignores_conditions_gets_a_warning(bucket, caplog, monkeypatch):
    unickpt.convert(ZERO2, bucket / "new/first", to="dcp")
    assert "ignores the conditions" not in caplog.text
    upload = lease.upload
    monkeypatch.setattr(lease, "upload", lambda *args, IfNoneMatch=None, **more: upload(*args, **more))
    unickpt.convert(ZERO2, bucket / "new/second", to="dcp")
    assert "ignores the conditions" in caplog.text


def test_a_rerun_writes_all_again_if_the_unfinished_folder_was_removed(bucket, tmp_path):
    completed = []

    def is_fatal(request):
        completed.extend([request] * (request.method == "POST" and "uploadId" in request.path))
        return len(completed) > 2

    assert killed(bucket, is_fatal, lambda: unickpt.convert(ZERO2, bucket / "new/out", to="universal"))
    for name in bucket.files("new/out"):
        bucket.delete(f"new/out/{name}")
    unickpt.convert(ZERO2, bucket / "new/out", to="universal")
    assert_tidy(bucket, on_a_disk(tmp_path, unickpt.convert, ZERO2, to="universal"))


def test_another_programs_upload_is_left_alone(bucket):
    bucket.s3.create_multipart_upload(Bucket="checkpoints", Key=f"{bucket.prefix}/new/out/theirs")
    assert "take no URL" in unickpt.convert(ZERO2, bucket / "new/out", to="dcp").advice[-1]
    assert len(bucket.uploads()) == 1


def test_outputs_that_a_disk_would_refuse_or_misplace(bucket, cli):
    assert "which is a file" in cli("convert", "--to", "universal", ZERO2, f"{bucket.upload(ZERO2)}/latest/out")[2]
    for typo in ("s3//checkpoints/out", "s3:checkpoints/out"):
        assert "mistyped URL" in cli("convert", "--to", "universal", ZERO2, typo)[2]
    assert not os.listdir()


def test_a_signal_ends_a_command_whose_server_has_stalled(bucket, monkeypatch):
    from unickpt.cli import main

    monkeypatch.setattr(main, "_GRACE_SECONDS", 0.2)
    monkeypatch.setattr(sys, "argv", ["unickpt", "convert", "--to", "universal", str(ZERO2), bucket / "new/out", "-q"])
    process = FORK.Process(target=lambda: sys.exit(main.main()))
    has_stalled, is_over = threading.Event(), threading.Event()

    def stall(request):
        if "partNumber" in request.path:
            has_stalled.set()
            is_over.wait()
            return 500, "InternalError"

    bucket.proxy.intercept = stall
    process.start()
    try:
        assert has_stalled.wait(PATIENCE)
        process.terminate()
        process.join(PATIENCE)
        assert process.exitcode == 128 + signal.SIGTERM
    finally:
        process.kill()
        is_over.set()
