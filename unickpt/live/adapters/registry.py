"""Chooses the adapter for a job. A trainer is imported only by a job that has imported it already."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from unickpt.errors import UsageError
from unickpt.live.adapters.base import Adapter
from unickpt.live.adapters.torch import TorchAdapter


def _recognise_deepspeed(job: Any) -> type[Adapter] | None:
    if not isinstance(job, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ())):
        return None
    from unickpt.live.adapters.deepspeed.engine import DeepSpeedAdapter

    return DeepSpeedAdapter


def _recognise_torch(job: Any) -> type[Adapter] | None:
    stages = job if isinstance(job, (list, tuple)) and job else [job]
    return TorchAdapter if all(isinstance(stage, torch.nn.Module) for stage in stages) else None


ADAPTERS: list[Callable[[Any], type[Adapter] | None]] = [_recognise_deepspeed, _recognise_torch]


def choose_adapter(job: Any) -> type[Adapter]:
    if found := next(filter(None, (recognise(job) for recognise in ADAPTERS)), None):
        return found
    raise UsageError(
        f"Expected a torch module or the engine that deepspeed.initialize returns, not a {type(job).__name__}."
    )
