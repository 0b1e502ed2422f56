"""Replaces `DeepSpeedEngine.load_checkpoint`, which the pipeline and hybrid engines inherit."""

import functools
from collections.abc import Callable
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

_originals: list[Callable[..., Any]] = []


def replace_load_checkpoint(replacement: Callable[..., Any]) -> None:
    if not _originals:
        _originals.append(DeepSpeedEngine.load_checkpoint)
    DeepSpeedEngine.load_checkpoint = functools.wraps(_originals[0])(replacement)


def own_load_checkpoint() -> Callable[..., Any]:
    """DeepSpeed's own method, whether it is replaced or not."""
    load: Callable[..., Any] = _originals[0] if _originals else DeepSpeedEngine.load_checkpoint
    return load


def restore_load_checkpoint() -> None:
    if _originals:
        DeepSpeedEngine.load_checkpoint = _originals.pop()
