"""The module's own values, from model, layer and expert files, under the model's names."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

from unickpt.containers import torch_load
from unickpt.core.geometry import Shape
from unickpt.core.names import CHECKPOINT_WRAPPER, to_state_dict_key
from unickpt.core.objects import StoredTensor
from unickpt.errors import UnsupportedCheckpointError, parsing
from unickpt.formats.deepspeed.read.model_file import flatten
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.frameworks.deepspeed.experts import parse_expert_name
from unickpt.frameworks.deepspeed.names import TIED, check_inner_name, parse_layer
from unickpt.storage.ahead import map_ahead


@dataclass
class ModuleValues:
    """The entries of all the ranks' state dicts."""

    values: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))  # by name, then TP rank
    stages: dict[str, int] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    layers: dict[int, list[str]] = field(default_factory=dict)  # the keys in each layer's file
    whole_experts: set[str] = field(default_factory=set)
    files: list[str] = field(default_factory=list)
    suspects: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, save: RankFiles, with_weight_files: bool = True) -> "ModuleValues":
        stored, tp = cls(), save.layout.tp
        for mp, model in enumerate(save.models):
            for name, value in model.values.items():
                # Megatron leaves rank 0's experts in the model file, under mangled names.
                if not parse_expert_name(name):
                    stored.values[name].setdefault(mp % tp, value)
                    stored.stages.setdefault(name, mp // tp)
        if with_weight_files:
            stored._read_layers(save)
            stored._read_experts(save)
        stored._use_parameter_names(save)
        # Without an optimizer nothing else names a pipeline's tied modules. `reshape` records them.
        stored.aliases = {
            alias: name
            for model in save.models
            for alias, name in model.shared.items()
            if name.startswith(TIED) and parse_layer(alias) in stored.layers and alias in stored.values
        }
        return stored

    def _use_parameter_names(self, save: RankFiles) -> None:
        """They can have a wrapper in them that the state dict's keys lack."""
        modules = {
            to_state_dict_key(name[: match.end()]): name[: match.end()]
            for model in save.models
            for names in (*(model.flats or ()), model.frozen_shapes or (), model.buffer_names, model.shared)
            for name in names
            if CHECKPOINT_WRAPPER in name
            for match in re.finditer(re.escape(CHECKPOINT_WRAPPER), name)
        }

        if not modules:
            self.values = dict(self.values)
            return

        def parameter_name(key: str) -> str:
            ends = [0, *(match.end() for match in re.finditer(r"\.", key))]
            end = next((end for end in reversed(ends) if key[:end] in modules), None)
            return key if end is None or CHECKPOINT_WRAPPER in key else modules[key[:end]] + key[end:]

        self.values = {parameter_name(key): values for key, values in self.values.items()}
        self.stages = {parameter_name(key): stage for key, stage in self.stages.items()}

    def _open(self, paths: list[str]) -> Iterator[dict[str, Any]]:
        for file in map_ahead(torch_load.load, paths):
            self.files.append(file.path)
            self.suspects += check_inner_name(file)
            with parsing(file.path, "a state dict"):
                values = flatten({key: value for key, value in file.root.items() if key != "folding"}, file.path)
            yield values

    def _read_layers(self, save: RankFiles) -> None:
        paths = {(layer, tp): path for (layer, tp), path in sorted(save.folder.layers.items()) if tp < save.layout.tp}
        for (layer, tp), values in zip(paths, self._open(list(paths.values())), strict=True):
            self.layers.setdefault(layer, list(values))
            for key, value in values.items():
                self.values[f"{layer}.{key}"][tp] = value

    def _read_experts(self, save: RankFiles) -> None:
        tp, writers = save.layout.tp, defaultdict(list)
        for (mp, layer, expert), path in sorted(save.folder.experts.items()):
            if mp < len(save.models):
                writers[mp // tp, layer, expert].append(path)
        opened = self._open([path for paths in writers.values() for path in paths])
        for (stage, _, _), paths in writers.items():
            for rank in range(len(paths)):
                for name, value in next(opened).items():
                    self.values[name][rank] = value
                    self.stages[name] = stage
                    if len(paths) < tp:
                        self.whole_experts.add(name)

    def place_layers(self, stage_of_name: dict[str, int]) -> dict[int, int]:
        """Each layer file's stage, which it does not record. One with nothing to train is put with its predecessor."""
        known = {layer: stage for name, stage in stage_of_name.items() if (layer := parse_layer(name)) is not None}
        starts = sorted(known)
        placed = {}
        for layer, keys in self.layers.items():
            position = bisect_right(starts, layer)
            placed[layer] = known[starts[position - 1]] if position else 0
            self.stages |= {f"{layer}.{key}": placed[layer] for key in keys}
        return placed

    def tied_candidates(self, numels: dict[str, int]) -> dict[int, list[str]]:
        """For each layer file that no parameter is named after, the tied modules whose parameters it could hold."""
        modules: dict[str, dict[str, int]] = defaultdict(dict)
        for name, numel in numels.items():
            if name.startswith(TIED):
                module, _, key = name.removeprefix(TIED).partition(".")
                modules[f"{TIED}{module}."][key] = numel
        named = set(map(parse_layer, numels))
        return {
            layer: [
                module
                for module, keys in modules.items()
                if all(self._numel(f"{layer}.{key}") == numel for key, numel in keys.items())
            ]
            for layer in self.layers
            if layer not in named
        }

    def _numel(self, name: str) -> int | None:
        value = self.values.get(name, {}).get(0)
        return prod(value.shape) if isinstance(value, StoredTensor) else None

    def tie_layers(self, modules: dict[int, str]) -> None:
        """Give a tied layer's values the names that the optimizer uses, and keep the layer's as aliases."""
        for layer, module in modules.items():
            self.aliases |= {f"{layer}.{key}": module + key for key in self.layers[layer]}
        values: dict[str, dict[int, Any]] = {}
        for name, by_rank in self.values.items():
            values.setdefault(self.aliases.get(name, name), by_rank)
            self.stages.setdefault(self.aliases.get(name, name), self.stages[name])
        self.values = values

    def shape_of(self, name: str, tp: int, candidates: dict[int, list[str]], path: str) -> Shape:
        """A parameter's shape, for a save that names its parameters but does not record their shapes."""
        names = [name] + [
            f"{layer}.{name.removeprefix(module)}"
            for layer, modules in candidates.items()
            for module in modules
            if name.startswith(module)
        ]
        shapes = {self.values[found][tp].shape for found in names if found in self.values}
        if len(shapes) != 1:
            raise UnsupportedCheckpointError(
                f"{path}: no file gives the one shape of {name}. If a layer file is missing, restore it; otherwise "
                "resume on the same layout with ZeRO stage 1, which records shapes, and save again."
            )
        shape: Shape = shapes.pop()
        return shape
