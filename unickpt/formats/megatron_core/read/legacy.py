"""Megatron-Core's `torch` format: a folder for each model-parallel rank. It is read as `torch_dist` would have it."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from unickpt.containers import torch_load
from unickpt.core import limits
from unickpt.core.index import Index
from unickpt.core.names import EXTRA_STATE
from unickpt.core.objects import StoredTensor, as_count, fields
from unickpt.core.placement import VALUE, Placement
from unickpt.core.view import View
from unickpt.core.view_ops import stack
from unickpt.errors import (
    RESTORE,
    SALVAGE,
    DamagedCheckpointError,
    Malformed,
    PlacementError,
    StorageFailure,
    UnsupportedCheckpointError,
    interpreting,
)
from unickpt.formats.megatron_core.read.assemble import assemble, with_train_state
from unickpt.formats.megatron_core.read.saved_optimizer import DistributedOptimizerState, list_members
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.frameworks.megatron import dist_checkpoint as core
from unickpt.models.catalog import get_built_in
from unickpt.models.core_keys import EXPERTS, LAYERS, LOCAL_NORMS, find_sharding
from unickpt.models.schemes import HEAD
from unickpt.storage import source

_MODEL, _OPTIMIZER = "model_optim_rng.pt", "distrib_optim.pt"
_CHUNK = re.compile(r"model([0-9]*)")
_IN_LAYER = re.compile(rf"{re.escape(LAYERS)}([0-9]+)\.(.+)")
_LISTED_EXPERT = re.compile(r"mlp\.experts\.local_experts\.(?P<number>[0-9]+)\.(?P<name>.+)")
_GROUPED_EXPERT = re.compile(r"mlp\.experts\.(?P<name>linear_fc[12]\.(weight|bias))(?P<number>[0-9]+)")
_Part = TypeVar("_Part")


class _Place(NamedTuple):
    layer: int | None
    name: str  # within the layer, if it is in one
    expert: int | None


def read(path: str, options: ReadOptions) -> Index:
    with interpreting(path, "a checkpoint of Megatron-Core"):
        return _Folders(path, options).index()


class _Folders:
    def __init__(self, path: str, options: ReadOptions) -> None:
        self._path, self._options = path, options
        self._saved = StateDict(core.LEGACY, "Megatron-Core (torch)")
        self._roots: dict[str, dict[Any, Any]] = {}
        first = min(filter(core.RANK_FOLDER.fullmatch, source.list_folder(path).folders))
        self._first = self._root(os.path.join(path, first))
        self._args = fields(self._first.get("args"))
        if not self._args or any("language_model" in chunk for chunk in _chunks(self._first)):
            raise UnsupportedCheckpointError(
                f"{path}: is of Megatron-LM's old models, or has no `args`. unickpt reads Megatron-Core's, and those "
                "that Megatron-DeepSpeed saves with --deepspeed."
            )
        self._layout = layout = core.read_layout(self._args, 1)
        self._expert_tp = self._args.get("expert_tensor_parallel_size") or layout.tp
        limits.check(path, "its number of ranks", layout.tp * layout.pp * layout.ep, limits.RANKS)
        if self._args.get("num_experts") and self._expert_tp > layout.tp:
            raise UnsupportedCheckpointError(f"{path}: its experts have more TP ranks than it has folders for.")

    def _root(self, folder: str) -> dict[Any, Any]:
        if folder not in self._roots:
            root = self._roots[folder] = dict(self._saved.open(_require_file(folder, _MODEL, "")).root)
            (first_folder, first), step = next(iter(self._roots.items())), as_count(root.get("iteration"))
            if step != as_count(first.get("iteration")):
                self._saved.suspects.append(
                    f"{folder}: is at iteration {step}, but {first_folder} at {first.get('iteration')}. {RESTORE}"
                )
        return self._roots[folder]

    def _folder(self, stage: int, rank: int) -> str:
        """`rank` counts within the stage."""
        layout = self._layout
        name = f"mp_rank_{rank % layout.tp:02d}" + (f"_{stage:03d}" if layout.pp > 1 else "")
        return os.path.join(self._path, name + (f"_{rank // self._expert_tp % layout.ep:03d}" if layout.ep > 1 else ""))

    def index(self) -> Index:
        model, optimizer = self._model(), self._unless_salvaged(self._optimizer) or DistributedOptimizerState()
        common = {key: value for key, value in self._first.items() if not _CHUNK.fullmatch(str(key))}
        common = {key: value for key, value in common.items() if key != "rng_state"} | {"optimizer": optimizer.rest}
        if source.exists(file := os.path.join(self._path, core.TRAIN_STATE)):
            if state := self._unless_salvaged(lambda: dict(self._saved.open(file).root)):
                common = with_train_state(common, state)
        grid = self._layout.pp, self._layout.tp
        for at in ((stage, rank) for stage in range(grid[0]) for rank in range(grid[1])):
            if state := self._root(self._folder(*at)).get("rng_state"):
                common[core.make_object_key("rng_state", at, grid)] = [state]
        self._saved.tree, self._saved.ranks = common | model, len(self._roots)
        return assemble(self._path, self._saved, optimizer, self._options)

    def _unless_salvaged(self, read: Callable[[], _Part]) -> _Part | None:
        """A damaged file beside the weights does not stand in the way of the weights alone."""
        try:
            return read()
        except DamagedCheckpointError as error:
            if not self._options.salvage or isinstance(error, StorageFailure):
                raise
            self._saved.warnings.append(f"{error.problems[0]} The weights are the saved ones, not masters.")
            return None

    def _model(self) -> dict[str, Any]:
        layout, first_layer = self._layout, 0
        held: dict[_Place, dict[int, Any]] = defaultdict(dict)  # by TP rank
        for chunk in range(len(_chunks(self._first))):
            for stage in range(layout.pp):
                for rank in range(max(layout.tp, layout.ep * self._expert_tp)):
                    entries = _chunks(self._root(self._folder(stage, rank)))[chunk]
                    for name, value in entries.items():
                        place = self._place(name, first_layer, rank, entries)
                        held[place].setdefault(rank % (layout.tp if place.expert is None else self._expert_tp), value)
                first_layer = max((place.layer + 1 for place in held if place.layer is not None), default=0)
        if not self._args.get("untie_embeddings_and_output_weights"):
            held.pop(_Place(None, HEAD, None), None)
        held.pop(_Place(None, f"output_layer.{EXTRA_STATE}", None), None)
        frequencies = (self._args.get(key) for key in ("moe_layer_freq", "linear_attention_freq"))
        may_stack = all(each in (None, 1) for each in frequencies)  # a list never is, even of equal layers
        return _stack_layers({place: self._joined(place, by_rank) for place, by_rank in held.items()}, may_stack)

    def _place(self, name: str, first_layer: int, rank: int, entries: dict[str, Any]) -> _Place:
        if not (match := _IN_LAYER.fullmatch(name)):
            return _Place(None, name, None)
        layer, name = first_layer + int(match[1]), match[2]
        if expert := _LISTED_EXPERT.fullmatch(name) or _GROUPED_EXPERT.fullmatch(name):
            first = rank // self._expert_tp % self._layout.ep * (self._args["num_experts"] // self._layout.ep)
            return _Place(layer, EXPERTS + expert["name"], first + int(expert["number"]))
        local = ("input_layernorm", "self_attention.linear_qkv")
        has_local_norms = all(f"{LAYERS}{match[1]}.{module}.weight" in entries for module in local)
        for own, host in LOCAL_NORMS.items() if has_local_norms and EXTRA_STATE not in name else ():
            name = f"{host}.layer_norm_{name.removeprefix(f'{own}.')}" if name.startswith(f"{own}.") else name
        return _Place(layer, name, None)

    def _joined(self, place: _Place, by_rank: dict[int, Any]) -> Any:
        values = [by_rank[rank] for rank in sorted(by_rank)]
        if place.name.endswith(EXTRA_STATE) or not isinstance(values[0], StoredTensor):
            return values[0]
        if len(values) != (self._layout.tp if place.expert is None else self._expert_tp):
            raise Malformed(f"only some of its ranks have {place.name}")
        placement = self._placement(place.name) if values[1:] else Placement("first")
        return placement.join(place.name, VALUE, [value.shard for value in values])

    def _placement(self, name: str) -> Placement:
        if (sharding := find_sharding(name, self._options.catalog or get_built_in())) == "replicated":
            return Placement("first")
        if sharding:
            is_gated = sharding == "gated" and (self._args.get("swiglu") or self._args.get("quick_geglu"))
            return Placement("split", dim=int(sharding == "columns"), blocks=(1, 1) if is_gated else (1,))
        if rule := self._options.rules.find(name):
            return rule
        raise PlacementError(
            f"{self._path}: nothing says how TP shards {name}. Give it a rule (--rules), by that name."
        )

    def _optimizer(self) -> DistributedOptimizerState:
        optimizer, layout = DistributedOptimizerState(), self._layout
        members = list_members(self._first.get("optimizer"))
        optimizer.add_settings(members)
        if not self._args.get("use_distributed_optimizer") or not members:
            return optimizer
        optimizer.sharding = core.LEGACY
        gathered: dict[str, Any] = {}
        for number, member in enumerate(members):
            is_for_experts = DistributedOptimizerState().add_groups(fields(member.get("optimizer")))
            is_for_experts |= layout.ep > 1 and number == len(members) - 1  # the first stage may have none
            optimizer.chain[str(number)].is_for_experts = is_for_experts
            count = layout.ep * self._expert_tp if is_for_experts else layout.tp
            for at in range(layout.pp * count):
                folder = self._folder(*divmod(at, count))
                if folder not in gathered:
                    if self._options.weights_only and not source.exists(os.path.join(folder, _OPTIMIZER)):
                        return DistributedOptimizerState()
                    file = _require_file(folder, _OPTIMIZER, f" {SALVAGE} takes the weights.")
                    gathered[folder] = torch_load.load(file).root
                    self._saved.files.append(file)
                    optimizer.add_settings(self._root(folder).get("optimizer"))
                saved = gathered[folder][number] if isinstance(gathered[folder], list) else gathered[folder]
                optimizer.add_gathered(str(number), at, saved or {})
        return optimizer


def _require_file(folder: str, name: str, remedy: str) -> str:
    if not source.exists(path := os.path.join(folder, name)):
        raise DamagedCheckpointError(f"{path}: is missing. {RESTORE}{remedy}")
    return path


def _chunks(root: dict[Any, Any]) -> list[dict[str, Any]]:
    """A rank's state dicts, one for each virtual stage."""
    numbered = [(int(match[1] or 0), key) for key in root if (match := _CHUNK.fullmatch(str(key)))]
    return [root[key] for _, key in sorted(numbered)]


def _stack_layers(held: dict[_Place, Any], may_stack_layers: bool) -> dict[str, Any]:
    """Experts are stacked, and so are layers if they are all alike."""
    names: dict[int, set[str]] = defaultdict(set)
    for layer, name, _ in held:
        if layer is not None:
            names[layer].add(name)
    are_alike = may_stack_layers and len({frozenset(each) for each in names.values()}) == 1
    grids: dict[str, dict[tuple[int, ...], Any]] = defaultdict(dict)
    for (layer, name, expert), value in held.items():
        key = name if layer is None else f"{LAYERS}{name}" if are_alike else f"{LAYERS}{layer}.{name}"
        grids[key][tuple(n for n in (layer if are_alike else None, expert) if n is not None)] = value
    entries: dict[str, Any] = {}
    for key, grid in grids.items():
        if key.endswith(EXTRA_STATE):
            counts = [n + 1 for n in max(grid)]
            entries |= {core.make_object_key(key, at, counts): [value] for at, value in grid.items()}
        elif all(isinstance(value, View) for value in grid.values()):
            entries[key] = _as_one(grid)
        elif any(value is not None for value in grid.values()):
            entries[key] = next(iter(grid.values()))
    return entries


def _as_one(grid: dict[tuple[int, ...], View]) -> View:
    if () in grid:
        return grid[()]
    rows: dict[int, dict[tuple[int, ...], View]] = defaultdict(dict)
    for (first, *rest), view in grid.items():
        rows[first][tuple(rest)] = view
    return stack([_as_one(rows[at]) for at in range(len(rows))])
