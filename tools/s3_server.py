"""A real S3 server on loopback: SeaweedFS, which `make test` installs."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import SystemRandom
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

KEY, SECRET, READER = "writer", "dummy-secret", "reader"
_GRPC = 10_000  # it also listens this far above each port


def program(name: str) -> str | None:
    return shutil.which(name, path=f"{Path(sys.prefix) / 's3' / 'bin'}{os.pathsep}{os.environ['PATH']}")


def environment(endpoint: str) -> dict[str, str]:
    """With these, no client can reach anything but `endpoint`."""
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_EC2_METADATA_DISABLED": "true"}
    files = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    endpoints = dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), endpoint)
    return keys | files | endpoints | dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), "us-east-1")


def client(endpoint: str, attempts: int = 5) -> Any:
    config = Config(retries={"total_max_attempts": attempts}, request_checksum_calculation="when_required")
    return boto3.Session(KEY, SECRET, region_name="us-east-1").client("s3", endpoint_url=endpoint, config=config)


def _find_free_ports() -> Iterator[int]:
    """Each is another, below the ports that the kernel hands out, and so is its twin."""
    for port in SystemRandom().sample(range(10_000, 20_000), 100):
        with suppress(OSError):
            for each in (port, port + _GRPC):
                socket.create_server(("127.0.0.1", each)).close()
            yield port
    raise RuntimeError("Too few of 100 ports on loopback are free.")


@contextmanager
def running(folder: Path, bucket: str) -> Iterator[str]:
    """Its endpoint, once `bucket` can be written. READER may only read."""
    users = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in ((KEY, ["Admin", "Read", "Write", "List"]), (READER, ["Read", "List"]))
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "users.json").write_text(json.dumps({"identities": users}))
    free = _find_free_ports()
    ports = {f"-{part}.port": next(free) for part in ("master", "volume", "filer", "s3")}
    flags = """-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3 -s3.port.iceberg=0
        -s3.config=users.json -master.volumeSizeLimitMB=2048 -volume.max=64 -volume.preStopSeconds=0""".split()
    command = [str(program("weed")), "server", *flags, *(f"{flag}={port}" for flag, port in ports.items())]
    endpoint, deadline = f"http://127.0.0.1:{ports['-s3.port']}", time.monotonic() + 90
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env={"HOME": str(folder)})
    try:
        while not _can_write(client(endpoint, attempts=1), bucket):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-2000:]}")
            time.sleep(0.2)
        yield endpoint
    finally:
        server.kill()
        server.wait()


def _can_write(s3: Any, bucket: str) -> bool:
    with suppress(BotoCoreError, ClientError):
        with suppress(ClientError):
            s3.create_bucket(Bucket=bucket)
        # A conditional write, since the first of these waits many seconds for the server's locks.
        s3.put_object(Bucket=bucket, Key=(key := f"ready-{time.time_ns()}"), Body=bytes(1 << 16), IfNoneMatch="*")
        s3.delete_object(Bucket=bucket, Key=key)
        return True
    return False
