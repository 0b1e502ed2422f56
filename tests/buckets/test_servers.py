"""The habits of other servers than SeaweedFS, which the proxy plays."""

import os
from contextlib import suppress
from itertools import count
from urllib.parse import parse_qs, urlsplit

import pytest

import unickpt
from tests.buckets.test_writing import ZERO2, ZERO3, assert_tidy, killed, on_a_disk
from tools.ranks import launch
from unickpt import OutputError, StorageError
from unickpt.storage.s3 import lease


def as_ceph(request):
    if request.method == "PUT" and request.headers.get("If-Match", "").startswith('"'):
        return 412, "PreconditionFailed"


def without_conditions(request):
    if request.method in ("PUT", "POST") and {"If-Match", "If-None-Match"} & set(request.headers):
        return 501, "NotImplemented"


def without_if_match(request):
    if request.method == "PUT" and "If-Match" in request.headers:
        return 501, "NotImplemented"


def under_object_lock(request):
    if request.method == "PUT" and not any(name.lower() == "content-md5" for name in request.headers):
        return 400, "InvalidRequest"


def as_directory_bucket(request):
    if not parse_qs(urlsplit(request.path).query).get("prefix", ["/"])[0].endswith("/"):
        return 400, "InvalidRequest"


def throttling(request, requests=count()):  # noqa: B008
    if next(requests) % 5 == 0:
        return 429, "NotOnAnyList"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(lease, "PAUSES", (0.01,) * len(lease.PAUSES))
    monkeypatch.setattr(lease, "SILENT_BEATS", 1)


@pytest.mark.parametrize(
    "habit", [as_ceph, without_conditions, without_if_match, under_object_lock, as_directory_bucket, throttling]
)
def test_outputs_are_written_replaced_and_taken_over_from_a_killed_run(habit, bucket, tmp_path):
    pair = {"to": "torch", "with_optimizer": True}
    assert killed(
        bucket, lambda each: "partNumber" in each.path, lambda: unickpt.convert(ZERO2, bucket / "new/out", **pair)
    )
    bucket.proxy.intercept = habit
    for source in (ZERO3, ZERO2):
        unickpt.convert(source, bucket / "new/out", force=True, **pair)
        assert_tidy(bucket, on_a_disk(tmp_path, unickpt.convert, source, **pair))
    assert unickpt.verify(unickpt.reshape(ZERO2, bucket / "run/out", dp=1)).ok
    assert bucket.proxy.counts["refused"] or habit is as_directory_bucket


def test_without_conditions_one_of_rival_writers_wins(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SILENT_BEATS", 100)
    bucket.proxy.intercept = without_conditions

    def work():
        with suppress(OutputError):
            return unickpt.reshape((ZERO2, ZERO3)[int(os.environ["RANK"])], bucket / "new/out", dp=2).source

    (winner,) = filter(None, launch(2, work))
    assert_tidy(bucket, on_a_disk(tmp_path, unickpt.reshape, winner, dp=2))


def test_a_server_that_fails_every_condition_is_given_up(bucket):
    bucket.proxy.intercept = lambda request: (412, "PreconditionFailed") if request.method == "PUT" else None
    with pytest.raises(StorageError, match="refuses every conditional write"):
        unickpt.convert(ZERO2, bucket / "new/out", to="dcp")
    assert bucket.proxy.counts["refused"] <= 2 * len(lease.PAUSES)


@pytest.mark.parametrize("setting", [None, "when_supported"])
def test_uploads_have_checksums_only_on_request(setting, bucket, monkeypatch):
    if setting:
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", setting)
    unickpt.convert(ZERO2, bucket / "new/out", to="dcp")
    headers = {name.lower() for each in bucket.proxy.requests if each.method == "PUT" for name in each.headers}
    assert "content-md5" not in headers and ("x-amz-checksum-crc32" in headers) == bool(setting)


@pytest.mark.parametrize(
    ("refusal", "cause"), [((403, "AccessDenied"), "kms:GenerateDataKey"), ((400, "KMS.DisabledException"), "KMS key")]
)
def test_a_refusal_under_sse_kms_names_the_key(refusal, cause, bucket):
    bucket.proxy.intercept = lambda request: refusal if "partNumber" in request.path else None
    with pytest.raises(StorageError, match=cause):
        unickpt.convert(ZERO2, bucket / "new/out", to="dcp")


def test_an_answer_that_is_no_listing_is_no_empty_prefix(bucket, monkeypatch):
    monkeypatch.setattr("unickpt.storage.s3.client.list_pages", lambda *_, **__: [{}])  # as botocore parses a web page
    with pytest.raises(StorageError, match="is not a listing"):
        unickpt.open(bucket / "run")
