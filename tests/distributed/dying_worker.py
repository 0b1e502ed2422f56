"""`unickpt`, but worker 1 is killed once worker 0 has noted some finished files."""

import os
import signal
import sys
import time
from pathlib import Path

from unickpt.cli.main import main
from unickpt.transfer import output


def die(job, *_):
    while not any(path.stat().st_size for path in Path(job._staging.folder).glob("journal.*")):
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


if os.environ["RANK"] == "1":
    output._Job._write_task = die
sys.exit(main())
