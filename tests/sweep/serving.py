"""A process that has imported a Megatron once, and runs jobs in it. Two Megatrons cannot share a process."""

import os
import pickle
import subprocess
import sys
from contextlib import contextmanager, suppress

from tests.support.paths import ROOT
from tools.ranks import RankError


def serve(run):
    with os.fdopen(int(sys.argv[-1]), "wb") as answers, suppress(EOFError):
        while job := pickle.load(sys.stdin.buffer):
            try:
                answer = run(*job)
            except RankError as error:
                answer = error
            pickle.dump(answer, answers)
            answers.flush()


@contextmanager
def started(module, folder):
    """Yields a function that runs a job. Megatron prints much, so the answers have a pipe of their own."""
    ours, theirs = os.pipe()
    command = [sys.executable, "-m", module, folder, str(theirs)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "pass_fds": [theirs]}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process, os.fdopen(ours, "rb") as answers:
        os.close(theirs)

        def run(*job):
            pickle.dump(job, process.stdin)
            process.stdin.flush()
            if isinstance(answer := pickle.load(answers), RankError):
                raise answer
            return answer

        yield run
