"""Checkpoints in a real S3 server."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import unickpt
from tests.support import jobs
from tests.support.files import files_in, flip_data_bit, tag_of
from tests.support.jobs import Job
from tests.support.paths import DATA, sample
from tools import s3_server
from tools.ranks import RankError, launch, torch
from unickpt import DamagedCheckpointError, StorageError
from unickpt.frameworks.huggingface.trainer_folder import find_scheduler_file

MEGATRON, ZERO2 = sample("megatron-gpt-bf16-tp2pp2dp2"), sample("ds0.20-zero2-bf16-dp3-frozen-tied")
STORED = sorted(folder for folder in (DATA / "formats").iterdir() if not folder.name.startswith("restart"))


@pytest.mark.parametrize(
    "folder",
    [MEGATRON, sample("dcp-torchao-delayed-dp2"), sample("olmo-local-dp3"), *STORED],
    ids=lambda folder: folder.parent.name if folder.name == "ckpt" else folder.name,
)
def test_every_format_reads_as_on_a_disk_though_requests_fail(folder, bucket, cli):
    inner = "/model.ckpt" * folder.name.startswith("lightning")
    url, local = bucket.upload(folder) + inner, f"{folder}{inner}"
    bucket.proxy.fail = bucket.proxy.cut = 0.05
    assert cli("inspect", url, "--json")[1].replace(url, local) == cli("inspect", local, "--json")[1]
    assert unickpt.verify(url).ok and unickpt.diff(local, url).same


def test_cut_bodies_go_on_from_the_byte_that_was_reached(large, bucket, tmp_path):
    url = bucket.upload(large)
    bucket.proxy.cut = 0.4
    result = unickpt.convert(url, tmp_path / "far/out")
    assert bucket.proxy.counts["cut"] > 5 and bucket.proxy.counts["down"] < 1.05 * result.bytes_read
    unickpt.convert(large, tmp_path / "near/out")
    assert files_in(tmp_path / "far") == files_in(tmp_path / "near")


def test_small_reads_share_their_requests(bucket, cli, tmp_path):
    url, files = bucket.upload(MEGATRON), len(files_in(MEGATRON))
    assert cli("inspect", url)[0] == 0 and len(bucket.proxy.requests) < files + 8
    bucket.proxy.reset()
    assert cli("convert", url, tmp_path / "out")[0] == 0 and len(bucket.proxy.requests) < 2 * files


def test_a_runs_checkpoints_are_listed(bucket, cli):
    for name in ("run/first", "run/second"):
        bucket.upload(tag_of(ZERO2), name)
    rows = json.loads(cli("inspect", bucket / "run", "--all", "--json")[1])["checkpoints"]
    assert [(row["name"], row["complete"], row["time"][:2]) for row in rows] == [
        (n, True, "20") for n in ("first", "second")
    ]


def test_a_listing_of_more_than_a_page_is_whole(bucket):
    for number in range(1005):
        bucket.put(f"saved/{tag_of(ZERO2).name}/.{number}", b"")
    assert unickpt.diff(ZERO2, bucket.upload(ZERO2)).same
    assert any("continuation-token" in request.path for request in bucket.proxy.requests)


@pytest.mark.parametrize("typed", [Path, "{}/".format, lambda url: url.replace("/saved", "//./saved"), str])
def test_urls_as_people_type_them_with_any_characters_and_folder_markers(typed, bucket):
    url = bucket.upload(ZERO2, "a b+%20ü/saved")
    bucket.put("a b+%20ü/saved/", b"")
    assert unickpt.open(typed(url)).path == f"{url}/{tag_of(ZERO2).name}"


def test_a_checkpoint_may_be_a_whole_bucket(bucket, cli):
    bucket.s3.create_bucket(Bucket=bucket.prefix)
    for name, data in files_in(tag_of(ZERO2)).items():
        bucket.s3.put_object(Bucket=bucket.prefix, Key=name, Body=data)
    assert unickpt.diff(ZERO2, f"s3://{bucket.prefix}").same and unickpt.verify(f"s3://{bucket.prefix}/").ok
    assert all(request.path.startswith(f"/{bucket.prefix}") for request in bucket.proxy.requests)
    assert "Give a folder in it" in cli("convert", "--to", "universal", ZERO2, f"s3://{bucket.prefix}")[2]
    assert "Give a folder in it" in cli("convert", "--to", "universal", f"s3://{bucket.prefix}")[2]


def test_rights_to_the_checkpoints_own_prefix_are_enough(bucket):
    url = f"{bucket.upload(ZERO2)}/{tag_of(ZERO2).name}"
    bucket.proxy.intercept = lambda request: None if tag_of(ZERO2).name in request.path else (403, "AccessDenied")
    assert unickpt.verify(url).ok and bucket.proxy.counts["refused"]
    with pytest.raises(StorageError, match="may hold the schedule"):  # unless a job needs what may be beside it
        find_scheduler_file(url)


@pytest.mark.parametrize(
    ("variables", "refusal", "cause"),
    [
        ({"AWS_ACCESS_KEY_ID": "stranger"}, None, "does not know the access key"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, None, "the secret key is wrong"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, None, "finds no credentials"),
        ({"AWS_PROFILE": "absent"}, None, "ProfileNotFound"),
        ({}, (403, "AccessDenied"), "access is denied"),
        ({}, (400, "ExpiredToken"), "has expired"),
        ({}, (503, "SlowDown"), "SlowDown (503)"),
    ],
)
def test_each_refusal_has_its_own_message_and_is_no_damage(variables, refusal, cause, bucket, cli, monkeypatch):
    url, bucket.proxy.intercept = bucket.upload(ZERO2), lambda request: refusal
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    status, out, errors = cli("verify", url)
    assert (status, out) == (2, "") and cause in errors and "-secret" not in errors
    with pytest.raises(StorageError) as raised:
        unickpt.convert(url, "out", weights_only=True)
    assert not isinstance(raised.value, DamagedCheckpointError)


def test_what_is_absent_is_named(bucket, cli):
    assert "the bucket no-such-bucket does not exist" in cli("inspect", "s3://no-such-bucket/run")[2]
    assert "typo: does not exist" in cli("inspect", bucket / "typo")[2]
    errors = cli("inspect", f"s3://{s3_server.KEY}:{s3_server.SECRET}@bucket/run")[2]
    assert "no host or credentials" in errors and s3_server.SECRET not in errors
    url = bucket.upload(ZERO2)
    bucket.delete(f"saved/{(shard := min(ZERO2.rglob('*optim_states.pt'))).relative_to(ZERO2)}")
    assert shard.name in unickpt.verify(url).problems[0]


def test_a_denied_shard_does_not_pass_for_a_lost_one(bucket):
    url = bucket.upload(ZERO2)
    bucket.proxy.intercept = lambda request: (403, "AccessDenied") if "optim_states" in request.path else None
    with pytest.raises(StorageError, match="optim_states.pt: access is denied"):
        unickpt.convert(url, "out", weights_only=True)


def test_an_object_that_changes_is_an_error(large, bucket, copy):
    flip_data_bit(shard := min((changed := copy(large)).rglob("*optim_states.pt")))
    checkpoint = unickpt.open(url := bucket.upload(large), verify=False)
    np.testing.assert_array_equal(checkpoint.read("first"), unickpt.open(large).read("first"))
    bucket.put(f"saved/{shard.relative_to(changed)}", shard.read_bytes())
    for _ in range(2):  # also once another command has listed the new version
        with pytest.raises(DamagedCheckpointError, match="changed while it was being read"):
            checkpoint.read("embedding")
        assert "CRC-32" in unickpt.verify(url).problems[0]


def test_without_the_extra_it_says_how_to_install_it_and_local_work_never_imports_it():
    script = "import sys; sys.modules['boto3'] = sys.modules['fsspec'] = None; from unickpt.cli.main import main\n"
    script += "print([main(['verify', '-q', path]) for path in sys.argv[1:]])"
    done = subprocess.run([sys.executable, "-c", script, ZERO2, "s3://a/b", "gs://a/b"], capture_output=True, text=True)
    assert done.stdout.strip() == "[0, 2, 2]"
    assert "pip install 'unickpt[s3]'" in done.stderr and "pip install 'unickpt[gs]'" in done.stderr


def test_a_job_resumes_though_requests_fail(bucket, original):
    url = bucket.upload((run := original(Job())).folder)
    bucket.proxy.fail = bucket.proxy.cut = 0.05
    jobs.assert_goes_on(jobs.resumed_by_plugin(Job(dp=3, stage=3), url), run)


def test_a_job_starts_afresh_in_an_empty_prefix_but_not_in_a_missing_bucket(bucket):
    assert launch(2, lambda: unickpt.load(torch.nn.Linear(1, 1), bucket / "run")) == [(None, None)] * 2
    with pytest.raises(RankError, match="StorageError.*does not exist"):
        launch(2, lambda: unickpt.load(torch.nn.Linear(1, 1), "s3://no-such-bucket/run"))


@pytest.mark.parametrize("by_dcp", [False, True])
def test_each_rank_fetches_only_its_own_ranges(by_dcp, large, bucket):
    from torch.distributed import checkpoint, device_mesh, fsdp

    saved, url = unickpt.open(large), bucket.upload(large)

    def work():
        model = torch.nn.Module()
        for name in saved:
            model.register_parameter(name, torch.nn.Parameter(torch.zeros(saved.info(name).shape)))
        fsdp.fully_shard(model, mesh=device_mesh.init_device_mesh("cpu", (3,)))
        if by_dcp:
            checkpoint.load({"model": model.state_dict()}, storage_reader=unickpt.storage_reader(url, verify=False))
        else:
            unickpt.load(model, url)
        return np.array_equal(model.embedding.full_tensor().detach(), saved.read("embedding"))

    assert launch(3, work) == [True] * 3
    assert bucket.proxy.counts["down"] < 1.15 * sum(saved.read(name).nbytes for name in saved)


def test_an_average_takes_sources_from_a_disk_and_a_bucket(bucket, tmp_path):
    for name, value in (("near", 1.0), ("far", 4.0)):
        (tmp_path / name).mkdir()
        save_file({"weight": np.full((3, 2), value, "float32")}, tmp_path / name / "model.safetensors")
    soup = unickpt.average([tmp_path / "near", bucket.upload(tmp_path / "far")], bucket / "soup", weights=[2, 1])
    assert unickpt.open(soup).read("weight").tolist() == [[2, 2]] * 3
