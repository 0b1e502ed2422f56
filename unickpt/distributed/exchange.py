"""Questions and answers between the ranks of a gloo group."""

import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from unickpt.distributed.communicator import Handler
from unickpt.errors import UnickptError

_KNOCK = 0  # the tag of a message that announces a question. The question and its answer have tags of their own
_IDLE = timedelta(days=7)
_ANSWERERS = 8
_RAW = -1  # in place of an answer's size: it is the buffer that the asker holds ready


class Exchange:
    """One thread listens for any rank, and a few answer."""

    def __init__(self, group: Any, handler: Handler, patience: timedelta) -> None:
        self._group, self._handler, self._patience = group, handler, patience
        self._rank, self._tags = dist.get_rank(), itertools.count(1)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _send(self, data: Any, rank: int, tag: int) -> None:
        dist.isend(torch.frombuffer(data, dtype=torch.uint8), rank, self._group, tag).wait(self._patience)

    def _receive(self, into: Any, rank: int | None, tag: int) -> Any:
        work = dist.irecv(torch.frombuffer(into, dtype=torch.uint8), rank, self._group, tag)
        work.wait(_IDLE if rank is None else self._patience)
        return into

    def ask(self, rank: int, question: Any, into: memoryview | None = None) -> Any:
        tag, text = 2 * next(self._tags), bytearray(pickle.dumps(question))
        self._send(np.array([self._rank, tag, len(text)], np.int64), rank, _KNOCK)
        self._send(text, rank, tag)
        (size,) = self._receive(np.zeros(1, np.int64), rank, tag + 1)
        if size == _RAW:
            return self._receive(into, rank, tag + 1)
        if isinstance(answer := pickle.loads(self._receive(bytearray(size), rank, tag + 1)), UnickptError):
            raise answer
        return answer

    def _listen(self) -> None:
        with suppress(RuntimeError), ThreadPoolExecutor(_ANSWERERS) as threads:  # the askers report a lost rank
            while (knock := self._receive(np.zeros(3, np.int64), None, _KNOCK).tolist())[1]:
                threads.submit(self._answer, *knock)

    def _answer(self, rank: int, tag: int, size: int) -> None:
        question = pickle.loads(self._receive(bytearray(size), rank, tag))
        try:
            answer = self._handler(question)
        except UnickptError as error:
            answer = error
        except Exception as error:
            answer = UnickptError(f"Rank {self._rank} failed: {type(error).__name__}: {error}")
        is_raw = isinstance(answer, memoryview)
        data = answer if is_raw else bytearray(pickle.dumps(answer))
        self._send(np.array([_RAW if is_raw else len(data)], np.int64), rank, tag + 1)
        self._send(data, rank, tag + 1)

    def close(self) -> None:
        """All call it once none asks any more. gloo cannot cancel a wait, so each wakes the next one's listener."""
        self._send(np.zeros(3, np.int64), (self._rank + 1) % dist.get_world_size(), _KNOCK)
        self._listener.join()
