"""`unickpt`, but worker 1 is killed once worker 0 has noted some finished files."""

import os
import signal
import sys
import time
from pathlib import Path

from unickpt.cli.main import main
from unickpt.transfer import copying


def die(copier, *_):
    while not any(path.stat().st_size for path in Path(copier.staging.path_of("")).parent.glob("journal.*")):
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


if os.environ["RANK"] == "1":
    copying.Copier.write = die
sys.exit(main())
