"""Finds what a job's `dcp.load` asks for, whatever it was saved as. DCP shows a reader the keys only one by one."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from typing import Any

from unickpt.core.edits import without_wrappers
from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.core.optimizer_state import NOT_SETTINGS
from unickpt.formats.pytorch.read.state_dict import MODEL_KEYS
from unickpt.formats.pytorch.write import state_dicts
from unickpt.formats.pytorch.write.dcp import list_items
from unickpt.frameworks.torchtitan.state import SCHEDULER, TRAIN_STATE, make_train_state
from unickpt.models.schemes import is_from_megatron
from unickpt.models.torchtitan import forms, hub
from unickpt.models.torchtitan.forms import Form
from unickpt.models.torchtitan.fused_optimizer import FusedOptimizer

JOBS_OWN, ABSENT = object(), object()
_OUTER = r"(?:(?:app|state)\.)?"  # under any other key it may be another model, or an average of this one
_MODEL = re.compile(rf"{_OUTER}(?:{'|'.join(MODEL_KEYS)})\.(.+)")
_OPTIMIZER = re.compile(rf"{_OUTER}opt(?:im|imi[sz]ers?)?(?:_state(?:_dict)?)?\.(state|param_groups)(?:\.(.+)\.(\w+))?")
_OF_THE_HUB = re.compile(r"model\.(layers|embed_tokens|norm)\.|lm_head\.")


class _Source:
    """An index under one set of names."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.weights = state_dicts.list_weights(index)

    @cached_property
    def states(self) -> dict[str, dict[str, Any]]:
        waiting = self.index.detail(FusedOptimizer)
        parts = {part for fused in waiting.fused.values() for part in fused.parts} if waiting else set()
        return {
            name: own for name, own in state_dicts.collect_optimizer_states(self.index).items() if name not in parts
        }

    @cached_property
    def groups(self) -> list[dict[str, Any]]:
        state_dicts.require_settings(self.index)
        return state_dicts.collect_param_groups(self.index)

    @cached_property
    def options(self) -> dict[str, dict[str, Any]]:
        return {name: group for group in self.groups for name in group["params"]}


class Keys:
    """The values by key: views and inert data. The translations are made only for a key that needs one."""

    def __init__(self, index: Index, to_hub: Callable[[], Index], to_titan: Callable[[Form | None], Index]) -> None:
        self.notes: list[str] = []
        self.items = list_items(index, self.notes)
        self._saved = _Source(without_wrappers(index))
        self._make_titan, self._titans = to_titan, dict[Form | None, _Source]()
        self._to_hub = cache(lambda: _Source(to_hub()))
        self._is_foreign = forms.are_its_names(self._saved.weights) or is_from_megatron(index)
        self._named_groups = self._saved  # a list of groups has to have the names that the job has asked for

    def find(self, key: str) -> Any:
        match = _OPTIMIZER.fullmatch(key)
        is_list = bool(match and match[1] == "param_groups" and not match[2])
        if key in self.items and not (is_list and self._named_groups is not self._saved):
            return self.items[key].value
        if is_list:
            return self._named_groups.groups or ABSENT
        if match and match[2]:
            return (self._find_state if match[1] == "state" else self._find_option)(match[2], match[3])
        names = [*([inner[1]] if (inner := _MODEL.fullmatch(key)) else []), key]
        for name, source in self._list_sources(names):
            if tensor := source.weights.get(name):
                return tensor.unpadded(tensor.weight_state)
        return self._find_entry(key)

    def _to_titan(self, form: Form | None) -> _Source:
        if form not in self._titans:
            self._titans[form] = _Source(self._make_titan(form))
        return self._titans[form]

    def list_unasked(self, keys: Iterable[str]) -> list[str]:
        """Of a model that was translated for torchtitan's keys, the weights for which the whole job has none."""
        if not self._titans:
            return []
        names = {inner[1] if (inner := _MODEL.fullmatch(key)) else key for key in keys}
        asked = names | {part for found in map(forms.find_form, names) if found for part in found[1]}
        return [
            name
            for name, tensor in self._to_titan(None).index.tensors.items()
            if name not in asked and not (tensor.role == "buffer" and hub.is_zero(tensor))
        ]

    def _list_sources(self, names: list[str]) -> Iterator[tuple[str, _Source]]:
        yield from ((name, self._saved) for name in names)
        for name in filter(hub.is_titans_alone, names):
            found = forms.find_form(name)
            yield name, self._to_titan(found[0] if found else None)
        if "lm_head.weight" in names and self._titans:  # a tied one, which transformers' files leave out
            yield forms.HEAD, self._to_titan(None)
        if self._is_foreign:
            for name in filter(_OF_THE_HUB.match, names):
                is_titans = name == "lm_head.weight" and forms.are_its_names(self._saved.weights)
                yield (forms.HEAD, self._saved) if is_titans else (name, self._to_hub())

    def _find_state(self, name: str, state: str) -> Any:
        for own, source in self._list_sources([name]):
            if own in source.states:
                self._named_groups = source if source is not self._saved else self._named_groups
                return source.states[own].get(state, ABSENT)
        return ABSENT

    def _find_option(self, name: str, key: str) -> Any:
        """As in a load, the job keeps the options that the run has not, and those that choose an implementation."""
        for own, source in self._list_sources([name]):
            if own in source.options:
                return JOBS_OWN if key in NOT_SETTINGS else source.options[own].get(key, JOBS_OWN)
        return ABSENT

    def _find_entry(self, key: str) -> Any:
        index = self._saved.index
        client, step, scheduler = index.training.client_state, index.progress.step, index.training.scheduler
        entries = {SCHEDULER: state_dicts.add_position(index, scheduler)} if scheduler is not None else {}
        if step and fields(client.get(TRAIN_STATE)).get("step") != step:
            entries[TRAIN_STATE] = make_train_state(step)
        value: Any = client | entries
        for part in key.split("."):
            value = fields(value).get(part, ABSENT)
        return value
