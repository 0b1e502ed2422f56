"""What `unickpt inspect` reports, as plain JSON data."""

import math
import re
from collections import defaultdict
from dataclasses import asdict
from itertools import groupby
from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import Global, Inert, number
from unickpt.core.tensor import Tensor
from unickpt.formats.notices import check_carried_data
from unickpt.frameworks.megatron.dist_checkpoint import CoreInfo
from unickpt.frameworks.transformer_engine import survey
from unickpt.storage import source

_NUMBERED = re.compile(r"((?:.*?\.)??)([0-9]{1,9})\.")
_LONGEST_LIST = 16


def describe(index: Index, with_tensors: bool) -> dict[str, Any]:
    summaries = survey.summarise(index, thoroughly=False)
    description = {
        "path": index.path,
        "format": index.origin.format,
        "producer": index.origin.producer,
        "layout": asdict(index.saved_layout),
        "precision": index.origin.precision,
        "steps": {
            key: _plain(index.training.value(key)) for key in ("global_steps", "skipped_steps", "global_samples")
        },
        "optimizer": {
            "wrapper": index.training.optimizer,
            "states": index.state_names,
            "step": index.optimizer_step,
            "loss_scale": _plain(index.training.loss_scaler.get("cur_scale")),
            "groups": [
                {
                    "options": {str(_plain(key)): _plain(value) for key, value in group.options.items()},
                    "tensors": len(group.names),
                }
                for group in index.training.groups
            ],
        },
        "sizes": {
            "files": len(index.origin.files),
            "bytes": sum(source.stamp(path)[0] for path in index.origin.files),
            "tensors": len(index.tensors),
            "trained_parameters": _count(index.model.with_role("trained")),
            "frozen_parameters": _count(index.model.with_role("frozen")),
        },
        "frozen": [tensor.name for tensor in index.model.with_role("frozen")],
        "buffers": [tensor.name for tensor in index.model.with_role("buffer")],
        "tied": dict(index.model.aliases),
        "absent": index.model.absent,
        "frozen_excluded": index.model.frozen_excluded,
        "extra_state": list(index.model.extra_state),
        "client_state": [str(_plain(key)) for key in index.training.client_state],
        "rules_used": index.origin.rules_used,
        "stages": _stages(index),
        "problems": [*index.messages("suspect"), *(problem for error in index.refusals for problem in error.problems)],
        "warnings": index.messages("warning") + check_carried_data(index, summaries),
    }
    if core := index.detail(CoreInfo):
        description["megatron_core"] = {
            "sharding_type": core.sharding,
            "virtual_stages": core.virtual_stages,
            "loads_by_itself": core.own_changes,
            "limit": core.limit,
        }
    if with_tensors:
        description["tensors"] = {name: _tensor(tensor) for name, tensor in index.tensors.items()}
        description["extra_state_details"] = {
            name: {key: getattr(summary, key) for key in ("encoding", "recipe", "bytes", "has_grown")}
            for name, summary in summaries.items()
        }
    return description


def _count(tensors: list[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def _tensor(tensor: Tensor) -> dict[str, Any]:
    return {
        "role": tensor.role,
        "shape": list(tensor.shape),
        "dtype": tensor.dtype,
        "states": list(tensor.states),
        "placement": str(tensor.placement),
        "stages": list(tensor.stages),
    }


def _plain(value: Any, depth: int = 0) -> Any:
    value = number(value)
    if isinstance(value, (list, tuple)) and depth < 2:
        return [_plain(item, depth + 1) for item in value[:_LONGEST_LIST]]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, (str, type(None))) or (isinstance(value, int) and value.bit_length() <= 128):
        return value
    return str(value) if isinstance(value, (Global, Inert)) else f"<{type(value).__name__}>"


def _stages(index: Index) -> list[dict[str, Any]]:
    by_stage: dict[int, list[Tensor]] = defaultdict(list)
    for tensor in index.tensors.values():
        for stage in tensor.stages:
            by_stage[stage].append(tensor)
    tp = index.saved_layout.tp * index.saved_layout.pp // index.layout.pp  # stacked layers span the stages
    return [
        {
            "stage": stage,
            "mp_ranks": [stage * tp, (stage + 1) * tp - 1],
            "layers": _layers([tensor.name for tensor in tensors]),
            "parameters": _count([tensor for tensor in tensors if tensor.role != "buffer"]),
        }
        for stage, tensors in sorted(by_stage.items())
    ]


def _layers(names: list[str]) -> list[str]:
    """Such as ["embed", "layers.0-11", "head"]."""
    numbers: dict[tuple[str, bool], set[int]] = defaultdict(set)
    for name in names:
        if match := _NUMBERED.match(name):
            numbers[match[1], True].add(int(match[2]))
        else:
            numbers[name.rpartition(".")[0] or name, False] = set()
    layers = []
    for (prefix, is_numbered), found in numbers.items():
        runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(found)), lambda pair: pair[1] - pair[0])]
        ranges = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        layers.append(f"{prefix or 'layers '}{ranges}" if is_numbered else prefix)
    return layers
