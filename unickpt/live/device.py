"""Copies to a live tensor go through two buffers, so that one is read and checked while the other is on its way."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from unickpt.core.dtypes import Array

_MADV_POPULATE_WRITE = 23
_WORTH_PREFAULTING = 1 << 20
BUFFER_BYTES = 4 << 20  # large enough for a copy to reach the link's bandwidth
Copies = Sequence[tuple[Any, Any]]  # each a target and its source
Wait = Callable[[], object]


class Device:
    """All that the copies need of a device. This one is the CPU, and any device without streams."""

    def allocate(self, size: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def start(self, copies: Copies) -> Wait:
        """The sources must stay as they are until the result has been called."""
        for target, source in copies:
            target.copy_(source)
        return lambda: None


class Accelerator(Device):
    """Pinned memory, and a stream of its own. It is made in the thread that uses it."""

    def __init__(self, device: Any) -> None:
        self._module = torch.get_device_module(device)
        self._module.set_device(device)  # a new thread is on the first device, and would open a context there
        self._stream = self._module.Stream(device)

    def allocate(self, size: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def start(self, copies: Copies) -> Wait:
        with self._module.stream(self._stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
            wait: Wait = self._stream.record_event().synchronize
        return wait


def _has_streams(device: Any) -> bool:
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "Stream")


def open_device(device: Any) -> Device:
    return Accelerator(device) if _has_streams(device) else Device()


def prefault(out: Array) -> None:
    """For host memory that is about to be written in full. One call is cheaper than a fault for each new page."""
    if out.nbytes >= _WORTH_PREFAULTING and sys.platform == "linux":
        before = out.ctypes.data % mmap.PAGESIZE
        start, size = ctypes.c_void_p(out.ctypes.data - before), ctypes.c_size_t(out.nbytes + before)
        ctypes.CDLL(None).madvise(start, size, _MADV_POPULATE_WRITE)  # only advice, so a failure does no harm


def synchronize(device: Any) -> None:
    """Waits for the work on the job's own streams, which those of the copies do not."""
    if _has_streams(device):
        torch.get_device_module(device).synchronize(device)


class Uploader:
    """One thread's pair of buffers for one device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers = [device.allocate(BUFFER_BYTES) for _ in range(2)]
        self._waits: list[Wait] = [lambda: None] * 2
        self._turn = 0

    def take(self, numel: int, dtype: Any) -> Any:
        """A flat tensor to fill, once the last copy from its memory is done."""
        self._turn = 1 - self._turn
        self._waits[self._turn]()
        return self._buffers[self._turn].view(dtype)[:numel]

    def send(self, copies: Copies) -> None:
        """Their sources are in what `take` gave last."""
        self._waits[self._turn] = self._device.start(copies)

    def finish(self) -> None:
        for wait in self._waits:
            wait()
