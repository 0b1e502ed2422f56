"""What a job says in its log, and when a load fails halfway."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from unickpt.distributed.communicator import Communicator
from unickpt.errors import Problem, UnickptError, as_problem
from unickpt.formats.notices import log
from unickpt.terminal import printable, printable_lines

_HALF_LOADED = "The job is partly loaded: do not train with it before a load succeeds."


@contextmanager
def marking_half_loaded() -> Iterator[None]:
    try:
        yield
    except UnickptError as error:
        *others, last = map(as_problem, error.problems)
        raise type(error)(*others, Problem(f"{last}\n{_HALF_LOADED}", path=last.path)) from error


def tell(comm: Communicator, level: int, lines: list[str]) -> None:
    """Logs a line on rank 0, with any further ones as its notes."""
    if comm.rank == 0:
        if log.level == logging.NOTSET:  # a resume is worth one line in any job's output
            log.setLevel(logging.INFO)
        text = "\n- ".join([f"unickpt: {printable(lines[0])}", *map(printable_lines, lines[1:])])
        log.log(level if log.hasHandlers() else logging.WARNING, "%s", text)
