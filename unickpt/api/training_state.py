"""Compares everything in two checkpoints that is not a tensor of the model."""

import hashlib
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from unickpt.core.dtypes import raw_bytes
from unickpt.core.index import Framework, Index
from unickpt.core.objects import Inert, StoredTensor, fields, fingerprint, number
from unickpt.core.optimizer_state import NOT_SETTINGS
from unickpt.core.training import KEPT
from unickpt.core.view import View
from unickpt.errors import listed
from unickpt.frameworks.deepspeed import loss_scaler
from unickpt.frameworks.megatron.args import belongs_to_launch, list_entries_to_compare
from unickpt.frameworks.transformer_engine.encodings import decode
from unickpt.frameworks.transformer_engine.merging import join_states
from unickpt.models.canonical import Translated
from unickpt.training.scheduler import adapt_to_groups
from unickpt.transfer.reader import ViewReader

_ABSENT = Inert("absent")
_ENGINE_STATE = ("global_steps", "global_samples", "skipped_steps", "data_sampler", "random_ltd")


def compare_training_state(first: Index, second: Index, reader: ViewReader) -> Iterator[tuple[str, str, bool]]:
    """Each difference as a name, a description, and whether it counts."""

    def contents(tensor: StoredTensor) -> bytes:
        digest = hashlib.blake2b()
        for chunk in reader.chunks(View.of("", tensor.shard)):
            digest.update(raw_bytes(chunk))
        return digest.digest()

    def differ(one: Any, other: Any) -> bool:
        return fingerprint(number(one), contents) != fingerprint(number(other), contents)

    # What only one of two frameworks records is not a difference between the runs.
    is_across = first.origin.framework is not second.origin.framework
    is_handed_over = any((each := index.detail(Translated)) and each.changes_trainer for index in (first, second))
    is_across |= is_handed_over
    left, right = _state(first), _state(second)
    for name in dict.fromkeys([*left, *right]):
        if differ(one := left.get(name, _ABSENT), other := right.get(name, _ABSENT)):
            is_unrecorded = is_across and (_is_unset(one) or _is_unset(other))
            is_unrecorded |= is_handed_over and name.startswith("lr_scheduler")
            is_of_launch = belongs_to_launch(first, name.removeprefix("client_state."))
            yield name, _both(one, other), not (is_unrecorded or is_of_launch)
    for name in dict.fromkeys([*first.model.extra_state, *second.model.extra_state]):  # one at a time: it can be large
        one, other = (join_states(each.model.extra_state.get(name, [_ABSENT]), each.path) for each in (first, second))
        is_empty = "/shard_" in name and all(_is_unset(each) or each == [None] for each in (one, other))
        if not is_empty and differ(one, other):  # only some of Megatron's layers save that they have none
            if differ(one := decode(one, first.path).state, other := decode(other, second.path).state):
                yield name, _both(one, other), True
    for (key, detail), names in _differing_settings(first, second, differ, is_across).items():
        yield f"optimizer {key}", f"{detail}, for {listed(names, 3)}", True


def _differing_settings(
    first: Index, second: Index, differ: Callable[[Any, Any], bool], only_common: bool
) -> dict[tuple[str, str], list[str]]:
    """The parameters' names, by a setting and its two values."""
    by_setting: dict[tuple[str, str], list[str]] = {}
    options, other_options = _options_by_name(first), _options_by_name(second)
    cache: dict[tuple[int, int], list[tuple[str, str]]] = {}
    for name in (name for name in options if name in other_options):
        for one, other in zip(options[name], other_options[name], strict=True):
            if (id(one), id(other)) not in cache:
                cache[id(one), id(other)] = [
                    (key, _both(one.get(key, _ABSENT), other.get(key, _ABSENT)))
                    for key in dict.fromkeys([*one, *other])
                    if key not in NOT_SETTINGS and differ(one.get(key), other.get(key))
                    if not only_common or (key in one and key in other)
                ]
            for setting in cache[id(one), id(other)]:
                by_setting.setdefault(setting, []).append(name)
    return by_setting


def _both(one: Any, other: Any) -> str:
    return f"{_show(one)} in A, {_show(other)} in B"


def _is_unset(value: Any) -> bool:
    return value is None or value is _ABSENT


def _state(index: Index) -> dict[str, Any]:
    scaler, unscaled = index.training.loss_scaler, 1.0 if index.origin.framework is Framework.DEEPSPEED else None
    state = {key: index.training.value(key) for key in _ENGINE_STATE}
    state |= {"optimizer step": index.optimizer_step, "loss scale": scaler.get("cur_scale", unscaled)}
    state |= {f"loss scaler {key}": scaler[key] for key in loss_scaler.PROGRESS if key in scaler}
    scheduler = adapt_to_groups(index, index.training.groups)
    state |= {f"lr_scheduler.{key}": value for key, value in fields(scheduler).items()} or {"lr_scheduler": scheduler}
    return state | {
        f"client_state.{key}": value for key, value in list_entries_to_compare(index).items() if key != KEPT
    }


def _options_by_name(index: Index) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    return {
        name: (group.options, index.tensors[name].scalars)
        for group in index.training.groups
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
