import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.files import files_in
from tools import s3_server
from tools.proxy import Proxy
from unickpt.storage.s3 import lease

BUCKET = "checkpoints"


@pytest.fixture(scope="session")
def endpoint(tmp_path_factory):
    if not s3_server.program("weed"):
        pytest.skip("SeaweedFS is not installed")
    with s3_server.running(tmp_path_factory.mktemp("server"), BUCKET) as url:
        yield url


class Bucket:
    """A prefix of one test's own. unickpt reaches it through `proxy`, and the test directly."""

    def __init__(self, endpoint, proxy):
        self.s3, self.proxy, self.prefix = s3_server.client(endpoint), proxy, uuid.uuid4().hex
        self.endpoint = endpoint

    def __truediv__(self, name):
        return f"s3://{BUCKET}/{self.prefix}/{name}"

    def put(self, name, data):
        self.s3.put_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}", Body=data)

    def delete(self, name):
        self.s3.delete_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}")

    def upload(self, folder, name="saved"):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda item: self.put(f"{name}/{item[0]}", item[1]), files_in(folder).items()))
        return self / name

    def files(self, name):
        prefix = f"{self.prefix}/{name}/"
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        keys = [item["Key"] for page in pages for item in page.get("Contents", ()) if not item["Key"].endswith("/")]
        return {key[len(prefix) :]: self.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys}

    def uploads(self):
        return self.s3.list_multipart_uploads(Bucket=BUCKET, Prefix=self.prefix).get("Uploads", [])


@pytest.fixture
def bucket(endpoint, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.25)
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0.01)
    monkeypatch.chdir(tmp_path)
    with Proxy(endpoint) as proxy:
        for name, value in s3_server.environment(proxy.url).items():
            monkeypatch.setenv(name, value)
        yield Bucket(endpoint, proxy)


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """A checkpoint whose outputs have files of several parts."""
    from tools import synthetic

    shapes = {"embedding": (5000, 1000), "bias": (7,), "first": (700, 1000), "second": (900, 1000)}
    return synthetic.write(tmp_path_factory.mktemp("large"), shapes, synthetic.random_values(shapes), dp=2).parent
