"""Kills a forked rank in the middle of a real trainer's save."""

import os
import re
import signal

import pytest

from tools.ranks import RankError, torch


def die_writing(pattern):
    """The first torch file whose path matches is left half written."""
    save = torch.save

    def torn(state, path, *args, **kwargs):
        save(state, path, *args, **kwargs)
        if re.search(pattern, str(path)):
            os.truncate(path, os.path.getsize(path) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = torn


def expecting_a_kill():
    return pytest.raises(RankError, match="died|lost contact|Connection (closed|reset)")
