"""Runs cases in a child process, under a cap on time and memory."""

import contextlib
import logging
import multiprocessing
import os
import resource
import shutil
import signal
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import NamedTuple

import unickpt
from tools.fuzz.targets import TARGETS

SECONDS = 30  # for one case
MEMORY_BYTES = 1 << 30  # beyond what the process holds at the start
FILE_BYTES = 64 << 20


class Outcome(NamedTuple):
    case: int
    kind: str  # accepted or refused, by the first step; or failed
    detail: str = ""


def _run_case(name: str, seed: int, case: int, folder: Path) -> Outcome:
    target, rng, refusals = TARGETS[name], Random(f"{name} {seed} {case}"), []
    try:
        path = target.sample(rng, folder)
        target.mutate(rng, path)
        for number, step in enumerate(target.steps(path)):
            try:
                step()
            except unickpt.UnickptError as error:
                refusals.append((number, str(error).encode()))
    except Exception:
        return Outcome(case, "failed", traceback.format_exc(limit=-4))
    return Outcome(case, "refused" if refusals and refusals[0][0] == 0 else "accepted")


def cap_resources(seconds: int = SECONDS, memory: int = MEMORY_BYTES) -> None:
    """For a child process, which is killed when its time is up."""
    with contextlib.suppress(FileNotFoundError):  # only Linux has it, and enforces the cap
        held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (held + memory, held + memory))
    resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_BYTES, FILE_BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)


def _work(name: str, seed: int, numbers: range, folder: Path, results: Connection) -> None:
    cap_resources()
    logging.disable(logging.WARNING)
    os.fsync = lambda _: None  # most of a small conversion's time
    for case in numbers:
        signal.alarm(SECONDS)
        (folder / str(case)).mkdir()
        outcome = _run_case(name, seed, case, folder / str(case))
        if outcome.kind != "failed":
            shutil.rmtree(folder / str(case))
        results.send(outcome)


def fuzz(name: str, seed: int, numbers: range, folder: Path) -> list[Outcome]:
    """The inputs that failed stay in `folder`."""
    outcomes: list[Outcome] = []
    context = multiprocessing.get_context("fork")
    while rest := numbers[len(outcomes) :]:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(name, seed, rest, folder, sender))
        child.start()
        sender.close()
        with receiver, contextlib.suppress(EOFError):
            while True:
                outcomes.append(receiver.recv())
        child.join()
        if len(outcomes) < len(numbers):
            cause = "ran out of time" if child.exitcode == -signal.SIGALRM else f"ended with status {child.exitcode}"
            outcomes.append(Outcome(numbers[len(outcomes)], "failed", f"The process {cause}."))
    return outcomes
