"""What a job says in its log."""

import logging

from unickpt.distributed.communicator import Communicator
from unickpt.formats.notices import log
from unickpt.terminal import printable, printable_lines


def tell(comm: Communicator, level: int, lines: list[str]) -> None:
    """Logs a line on rank 0, with any further ones as its notes."""
    if comm.rank == 0:
        if log.level == logging.NOTSET:  # a resume is worth one line in any job's output
            log.setLevel(logging.INFO)
        text = "\n- ".join([f"unickpt: {printable(lines[0])}", *map(printable_lines, lines[1:])])
        log.log(level if log.hasHandlers() else logging.WARNING, "%s", text)
