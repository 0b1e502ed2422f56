"""Overlaps the waits for a far store, in code that reads one file after another."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from unickpt.storage.stores import get_access

Item = TypeVar("Item")
Result = TypeVar("Result")

_AHEAD = 16


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """As `map`, with results and errors in order. `work` has to be safe in threads."""
    if not get_access().is_remote:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(_AHEAD) as threads:
        started: deque[Future[Result]] = deque()
        for item in items:
            started.append(threads.submit(copy_context().run, work, item))
            if len(started) > _AHEAD:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
