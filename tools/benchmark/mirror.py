"""A job's save with and without a mirror, and its upload beside s5cmd's. The bucket is as far as in `bucket`."""

import os
import shutil
import time
from collections import defaultdict
from pathlib import Path

from tools import s3_server
from tools.benchmark import measure
from tools.benchmark.bucket import BANDWIDTH, LATENCY
from tools.benchmark.measure import Cost, python
from tools.proxy import Proxy

_URL = "s3://checkpoints/run"


def compare(output: Path, repeats: int) -> None:
    saves, uploads = defaultdict[str, list[Cost]](list), defaultdict[str, list[Cost]](list)
    for _ in range(repeats):
        shutil.rmtree(output, ignore_errors=True)
        with (
            s3_server.running(output / "server", "checkpoints") as endpoint,
            Proxy(endpoint, LATENCY, BANDWIDTH) as proxy,
        ):
            os.environ.update(s3_server.environment(proxy.url))
            costs = measure.last_line(python("-m", "tools.benchmark.saving", output / "run", _URL))
            for name in ("save_checkpoint", "with a mirror"):
                saves[name] += [Cost(*cost) for cost in costs[name]]
            s5cmd = [str(s3_server.program("s5cmd")), "--log", "error", "--endpoint-url", proxy.url, "cp"]
            for flags in ([], ["-c", "16", "-p", "8"]):
                os.sync()
                cost = measure.run([*s5cmd, *flags, f"{output}/run/", f"{_URL}-{time.time_ns()}/"], syncs=False)
                uploads[" ".join(["s5cmd cp", *flags])].append(cost)
            uploads["the mirror"] += [Cost(*cost) for cost in costs["upload"]]
    measure.report("Training is blocked, on two ranks", saves, cold=False)
    measure.report(
        f"Uploading {measure.size_of(output / 'run') / 1e9:.2f} GB (memory beyond the job's)", uploads, False
    )
    shutil.rmtree(output)
