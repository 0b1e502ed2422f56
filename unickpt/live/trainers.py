"""Chooses the adapter for a job. A trainer is imported only by a job that has imported it already."""

import sys
from collections.abc import Callable
from typing import Any

from unickpt.errors import UsageError
from unickpt.live.adapter import Adapter


def _deepspeed(job: Any) -> type[Adapter] | None:
    if not isinstance(job, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ())):
        return None
    from unickpt.live.deepspeed.engine import DeepSpeedAdapter

    return DeepSpeedAdapter


ADAPTERS: list[Callable[[Any], type[Adapter] | None]] = [_deepspeed]


def adapter_for(job: Any) -> type[Adapter]:
    if found := next(filter(None, (recognise(job) for recognise in ADAPTERS)), None):
        return found
    raise UsageError(f"Expected the engine that deepspeed.initialize returns, not a {type(job).__name__}.")
