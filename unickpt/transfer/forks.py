"""Helper processes for work that is all Python, where threads would only take turns."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from unickpt.storage.stores import get_access

Result = TypeVar("Result")

_is_allowed = ContextVar("is_allowed", default=False)


@contextmanager
def allowed() -> Iterator[None]:
    """Allows forks, for a process of our own. In a training job, a fork can upset MPI and the network's drivers."""
    token = _is_allowed.set(sys.platform == "linux")
    try:
        yield
    finally:
        _is_allowed.reset(token)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_processes() -> int:
    return count_cores() if _is_allowed.get() and not get_access().is_remote else 1


@contextmanager
def started(works: Sequence[Callable[[], Result]]) -> Iterator[Iterator[Result]]:
    """Runs each in a fork. One that fails gives no result, and the caller does that work itself."""
    helpers: list[tuple[Any, Any]] = []

    def serve(work: Callable[[], Result], receiver: Any, sender: Any) -> None:
        with suppress(BaseException):
            for inherited in (receiver, *(other for _, other in helpers)):
                inherited.close()  # so that sending fails if the parent is killed
            sender.send(work())

    def results() -> Iterator[Result]:
        for _, receiver in helpers:
            with suppress(EOFError, OSError):
                yield receiver.recv()

    try:
        for work in works:
            import multiprocessing  # slow to import, and seldom wanted

            with suppress(OSError):
                receiver, sender = multiprocessing.Pipe(duplex=False)
                with sender:
                    process = multiprocessing.get_context("fork").Process(target=serve, args=(work, receiver, sender))
                    process.start()
                helpers.append((process, receiver))
        yield results()
    finally:
        for process, receiver in helpers:
            process.kill()
            process.join()
            receiver.close()
