"""A checkpoint in a real S3 server, behind a proxy that makes it far."""

import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

from tools import s3_server
from tools.benchmark import measure
from tools.benchmark.measure import Command, python
from tools.proxy import Proxy

LATENCY, BANDWIDTH = 0.03, 80e6
_URL = "s3://checkpoints/run"


def compare(saved: Path, output: Path, repeats: int) -> None:
    shutil.rmtree(data := output.with_name("server"), ignore_errors=True)
    with s3_server.running(data, "checkpoints") as endpoint, Proxy(endpoint, LATENCY, BANDWIDTH) as proxy:
        os.environ.update(s3_server.environment(proxy.url))
        s5cmd = [str(s3_server.program("s5cmd")), "--log", "error", "--endpoint-url"]
        subprocess.run([*s5cmd, endpoint, "cp", f"{saved}/", f"{_URL}/"], check=True)
        commands: dict[str, Command] = {
            "s5cmd cp -c 16 -p 8": [*s5cmd, proxy.url, "cp", "-c", "16", "-p", "8", f"{_URL}/*", output],
            "unickpt convert": python("-m", "unickpt", "convert", _URL, output / "universal"),
        }
        measure.compare("From a bucket at 30 ms and 80 MB/s a connection", commands, saved, output, repeats, False)
        commands |= {
            "unickpt inspect": python("-m", "unickpt", "inspect", _URL),
            "unickpt.load into DP2": python("-m", "tools.benchmark.resume", "engine", _URL),
            "unickpt convert, to the bucket": python("-m", "unickpt", "convert", _URL),
        }
        print("\nRequests and bytes")
        for name, command in commands.items():
            proxy.reset()
            cost = measure.run(command)
            shutil.rmtree(output, ignore_errors=True)
            kinds = Counter(request.method for request in proxy.requests)
            down, up = (proxy.counts[way] / 1e6 for way in ("down", "up"))
            print(
                f"  {name:<34}{dict(kinds)}, {down:,.1f} MB down, {up:,.1f} MB up, {cost.peak_mib:.0f} MiB", flush=True
            )
    shutil.rmtree(data)
