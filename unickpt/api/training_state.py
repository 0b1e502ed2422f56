"""Compares everything in two checkpoints that is no tensor of the model."""

import hashlib
import reprlib
from collections.abc import Iterator
from typing import Any

from unickpt.core.dtypes import raw_bytes
from unickpt.core.index import Index
from unickpt.core.objects import Inert, StoredTensor, fields, fingerprint, number
from unickpt.core.optimizer_state import STEP
from unickpt.core.scheduler import for_groups
from unickpt.core.view import View
from unickpt.errors import listed
from unickpt.frameworks.megatron import preset as megatron
from unickpt.frameworks.transformer_engine.encodings import decode
from unickpt.frameworks.transformer_engine.merging import joined
from unickpt.transfer.reader import ViewReader

_ABSENT = Inert("absent")
_ENGINE_STATE = ("global_steps", "global_samples", "skipped_steps", "data_sampler", "random_ltd")
_SCALER_STATE = ("cur_iter", "last_overflow_iter", "cur_hysteresis")
# These choose a kernel or a process group, and leave the arithmetic alone.
_NOT_HYPERPARAMETERS = ("name", "moe", STEP, "foreach", "fused", "capturable", "differentiable", "param_names")
_MEGATRON_PROGRESS = ("consumed_train_samples", "consumed_valid_samples", "consumed_train_tokens")


def differences(first: Index, second: Index, reader: ViewReader) -> Iterator[tuple[str, str, bool]]:
    """Each as a name, a description, and whether it counts."""

    def contents(tensor: StoredTensor) -> bytes:
        digest = hashlib.blake2b()
        for chunk in reader.chunks(View.of("", tensor.shard)):
            digest.update(raw_bytes(chunk))
        return digest.digest()

    def differ(one: Any, other: Any) -> bool:
        return fingerprint(number(one), contents) != fingerprint(number(other), contents)

    # What only one of two frameworks records is no difference between the runs.
    is_across_frameworks = (first.layout.zero_stage is None) != (second.layout.zero_stage is None)
    left, right = _state(first), _state(second)
    for name in dict.fromkeys([*left, *right]):
        one, other = left.get(name, _ABSENT), right.get(name, _ABSENT)
        if differ(one, other):
            is_unrecorded = is_across_frameworks and (_is_unset(one) or _is_unset(other))
            yield (
                name,
                f"{_show(one)} in A, {_show(other)} in B",
                not (is_unrecorded or _belongs_to_launch(name, first)),
            )

    for name in dict.fromkeys([*first.extra_state, *second.extra_state]):  # one at a time, since it can be large
        one, other = (joined(each.extra_state.get(name, [_ABSENT]), each.path) for each in (first, second))
        if differ(one, other) and differ(
            one := decode(one, first.path).state, other := decode(other, second.path).state
        ):
            yield name, f"{_show(one)} in A, {_show(other)} in B", True

    by_setting: dict[tuple[str, str], list[str]] = {}
    options, other_options = _options_by_name(first), _options_by_name(second)
    cache: dict[tuple[int, int], list[tuple[str, str]]] = {}
    for name in (name for name in options if name in other_options):
        for one, other in zip(options[name], other_options[name], strict=True):
            if (id(one), id(other)) not in cache:
                cache[id(one), id(other)] = [
                    (key, f"{_show(one.get(key, _ABSENT))} in A, {_show(other.get(key, _ABSENT))} in B")
                    for key in dict.fromkeys([*one, *other])
                    if key not in _NOT_HYPERPARAMETERS and differ(one.get(key), other.get(key))
                    if not is_across_frameworks or (key in one and key in other)
                ]
            for setting in cache[id(one), id(other)]:
                by_setting.setdefault(setting, []).append(name)
    for (key, detail), names in by_setting.items():
        yield f"optimizer {key}", f"{detail}, for {listed(names, 3)}", True


def _is_unset(value: Any) -> bool:
    return value is None or value is _ABSENT


def _state(index: Index) -> dict[str, Any]:
    scaler, unscaled = index.loss_scaler, None if index.layout.zero_stage is None else 1.0
    state = {key: index.engine_value(key) for key in _ENGINE_STATE}
    state |= {"optimizer step": index.optimizer_step, "loss scale": scaler.get("cur_scale", unscaled)}
    state |= {f"loss scaler {key}": scaler[key] for key in _SCALER_STATE if key in scaler}
    scheduler = for_groups(index, index.groups)
    state |= {f"lr_scheduler.{key}": value for key, value in fields(scheduler).items()} or {"lr_scheduler": scheduler}
    client = dict(index.client_state)
    if args := megatron.saved_args(client):
        client |= {f"args.{key}": value for key, value in args.items()}
        del client["args"]
    return state | {f"client_state.{key}": value for key, value in client.items()}


def _belongs_to_launch(name: str, index: Index) -> bool:
    """Megatron saves its whole command line, and each rank's random state."""
    if not megatron.saved_args(index.client_state) or name.endswith(_MEGATRON_PROGRESS):
        return False
    return name.startswith(("client_state.args.", "client_state.rng_state"))


def _options_by_name(index: Index) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    return {
        name: (group.options, index.tensors[name].scalars)
        for group in index.groups
        for name in group.names
        if name in index.tensors
    }


def _show(value: Any) -> str:
    if value is _ABSENT:
        return "absent"
    value = number(value)
    if isinstance(value, int) and value.bit_length() > 128:
        return "a large integer"
    return f"a {value.dtype} tensor {list(value.shape)}" if isinstance(value, StoredTensor) else _Brief().repr(value)


class _Brief(reprlib.Repr):
    def repr_instance(self, x: Any, level: int) -> str:
        return repr(x) if isinstance(x, (float, bool, type(None), Inert)) else f"<{type(x).__name__}>"

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 128 else "<int>"
