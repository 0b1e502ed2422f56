"""Works out a save's layout, and checks that every file of that layout is there."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from typing import Any

from unickpt.core import limits
from unickpt.core.layout import Layout
from unickpt.core.objects import fields
from unickpt.errors import RESTORE, SALVAGE, DamagedCheckpointError, UnsupportedCheckpointError, listed
from unickpt.formats.deepspeed.read.folder import Folder
from unickpt.formats.deepspeed.read.model_file import ModelFile, RankModelFile
from unickpt.formats.deepspeed.read.zero_shard import ZeroShard
from unickpt.formats.options import ReadOptions
from unickpt.frameworks.deepspeed.names import parse_layer
from unickpt.frameworks.huggingface import trainer_folder
from unickpt.frameworks.megatron.args import parse_megatron
from unickpt.storage.ahead import map_ahead


@dataclass
class RankFiles:
    """The files of one save. Lists are by model-parallel rank (stage x TP + tp), then by data-parallel rank."""

    folder: Folder
    layout: Layout
    models: list[ModelFile]
    rank_models: list[list[RankModelFile]] = field(default_factory=list)
    shards: list[list[ZeroShard]] = field(default_factory=list)
    suspects: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def degrees(self) -> str:
        return f"TP{self.layout.tp} x PP{self.layout.pp} x DP{self.layout.dp}"

    def mp_ranks(self, stage: int) -> range:
        return range(stage * self.layout.tp, (stage + 1) * self.layout.tp)

    def engine_value(self, key: str) -> Any:
        return self.models[0].state.engine.get(key)


def scan_ranks(folder: Folder, options: ReadOptions, is_converted: bool = False) -> RankFiles:
    """Lists a save's files by rank, and raises if one is missing. A converted folder has model files only."""
    try:
        return _scan(folder, options, is_converted)
    except DamagedCheckpointError:
        if not options.salvage or is_converted or not (save := _salvage(folder, options)):
            raise
    save.warnings.append(
        f"{folder.path}: lacks a whole and sound set of optimizer shards, so these are the model's own weights, in the "
        "precision that it computed with, and not the fp32 masters."
    )
    return save


def _salvage(folder: Folder, options: ReadOptions) -> RankFiles | None:
    """The weights outside the shards. ZeRO-3 has none."""
    if folder.has_rank_models:
        return None
    try:
        return _scan(replace(folder, shards={}), options, False, with_shards=False)
    except DamagedCheckpointError:
        if not folder.layers or folder.experts:
            raise
    tp = 1 + max(rank for _, rank in folder.layers)
    limits.check(folder.path, "its number of ranks", tp, limits.RANKS)
    opened = (_open(path, {}) for _, path in sorted(folder.models.items()))
    model = next(filter(None, opened), None) or ModelFile.standing_for(folder.path)
    if missing := _missing_layers(folder, [model], tp):
        raise DamagedCheckpointError(*(f"{folder.path}/{name}: is missing. {RESTORE}" for name in missing))
    layers = listed(sorted({layer for layer, _ in folder.layers}), 200)
    warning = f"{folder.path}: lacks model files, so nothing shows whether these are all the layers: {layers}."
    return RankFiles(folder, Layout(tp), [replace(model, suspects=[])] * tp, warnings=[warning])


def _scan(folder: Folder, options: ReadOptions, is_converted: bool, with_shards: bool = True) -> RankFiles:
    if options.without_shards and with_shards:
        raise DamagedCheckpointError(f"{folder.path}: has damaged optimizer shards. {RESTORE}")
    damage: dict[str, tuple[str, ...]] = {}  # the scan continues, so that missing files are named too
    first = _first_model(folder, options, damage)
    mp, dp = _world_sizes(folder, first)
    present = {rank: path for (rank, dp_rank), path in folder.models.items() if dp_rank == 0 and rank < mp}
    ranks = sorted(present)
    opened = map_ahead(lambda path: first if path == first.path else _open(path, damage), [present[at] for at in ranks])
    models = {rank: model for rank, model in zip(ranks, opened, strict=True) if model}
    tp = _tp_degree(folder, first, models, mp)
    save = RankFiles(folder, Layout(tp, mp // tp, dp), list(models.values()))

    needs_shards = not is_converted and (bool(folder.shards) or (with_shards and _has_zero_optimizer(first)))
    missing = _missing_ranks(save, first, needs_shards)
    if not is_converted:
        missing += _missing_layers(folder, models.values(), tp) + _missing_experts(folder, models, tp)
        if not needs_shards and not options.weights_only:
            missing += _missing_expert_optimizers(folder, models, tp)
    if missing or damage:
        raise DamagedCheckpointError(*chain(*damage.values()), *_incomplete(save, missing, first, options))
    _add_rank_files(save, options, needs_shards)
    return save


def _first_model(folder: Folder, options: ReadOptions, damage: dict[str, tuple[str, ...]]) -> ModelFile:
    if not folder.models:
        raise DamagedCheckpointError(
            f"{folder.path}: has no model file: expected {folder.model_name(0, 0)}, or zero_pp_rank_0_mp_rank_00_"
            f"model_states.pt under ZeRO-3. It alone names the parameters. {_NODE_LOCAL}"
            + (f" {SALVAGE} takes the weights in the layer files." if folder.layers and not options.salvage else "")
            + trainer_folder.describe_weights_file(os.path.dirname(folder.path))
        )
    if first := next(filter(None, (_open(path, damage) for _, path in sorted(folder.models.items()))), None):
        return first
    raise DamagedCheckpointError(*chain(*damage.values()), *_gaps(folder))


def _world_sizes(folder: Folder, first: ModelFile) -> tuple[int, int]:
    """The model-parallel and the data-parallel one, as far as they have files of their own."""
    mp, dp = first.counters["mp_world_size"], first.counters["dp_world_size"]
    if _is_sequence_parallel(folder, first):
        folder.shards = {(0, rank): path for (_, rank), path in folder.shards.items()}
        folder.models = {(0, rank): path for (_, rank), path in folder.models.items()}
        mp = 1
    if (group_size := first.zero_config.get("mics_shard_size", -1)) > 0:
        dp = min(dp, group_size)
    limits.check(first.path, "its number of ranks", mp * dp, limits.RANKS)
    return mp, dp


def _missing_ranks(save: RankFiles, first: ModelFile, needs_shards: bool) -> list[str]:
    folder, mp = save.folder, save.layout.tp * save.layout.pp
    ranks = [(mp_rank, dp_rank) for dp_rank in range(save.layout.dp) for mp_rank in range(mp)]
    if not folder.shards and fields(first.config.get("bf16")).get("enabled"):
        folder.shard_prefix = "bf16_"
    model_ranks = ranks if folder.has_rank_models else ranks[:mp]
    missing = [folder.model_name(*rank) for rank in model_ranks if rank not in folder.models]
    return missing + [folder.shard_name(*rank) for rank in ranks if needs_shards and rank not in folder.shards]


def _add_rank_files(save: RankFiles, options: ReadOptions, needs_shards: bool) -> None:
    folder, mps, dps = save.folder, range(len(save.models)), range(save.layout.dp)
    if folder.has_rank_models:
        save.rank_models = [[RankModelFile(folder.models[m, d], options.needs_client_state) for d in dps] for m in mps]
    if needs_shards:
        save.shards = [[ZeroShard(folder.shards[m, d]) for d in dps] for m in mps]
    stale = [path for (m, d), path in (*folder.shards.items(), *folder.models.items()) if m not in mps or d not in dps]
    stale += [path for (_, rank), path in folder.layers.items() if rank >= save.layout.tp]
    if stale:
        save.warnings.append(
            f"{folder.path}: {listed(sorted(map(os.path.basename, stale)))} are of ranks that this {save.degrees} run "
            "does not have. An earlier, larger job left them, and they are ignored."
        )


def _open(path: str, damage: dict[str, tuple[str, ...]]) -> ModelFile | None:
    try:
        return ModelFile.open(path)
    except DamagedCheckpointError as error:
        damage[path] = error.problems
        return None


def _gaps(folder: Folder) -> list[str]:
    """With no model file to give the layout, a shard is known to be missing only if a higher rank's is there."""
    mp, dp = (1 + max((rank[axis] for rank in folder.shards), default=-1) for axis in (0, 1))
    ranks = [(m, d) for d in range(dp) for m in range(mp)] if mp * dp <= limits.RANKS else []
    return [f"{folder.path}/{folder.shard_name(*rank)}: is missing." for rank in ranks if rank not in folder.shards]


def _has_zero_optimizer(model: ModelFile) -> bool:
    return model.flats is not None or "single_partition_of_fp32_groups" in fields(model.optimizer)


def _recorded_degrees(model: ModelFile) -> tuple[int, int] | None:
    recorded = model.state.engine.get("checkpoint_parallel_dimensions")
    return (int(recorded["tp_degree"]), int(recorded["pp_degree"])) if recorded else None


def _is_sequence_parallel(folder: Folder, first: ModelFile) -> bool:
    """Ulysses puts its sequence rank where the model-parallel rank goes, though every rank has the whole model."""
    mp, dp = first.counters["mp_world_size"], first.counters["dp_world_size"]
    if mp == 1 or any(mp_rank != dp_rank % mp for mp_rank, dp_rank in (*folder.shards, *folder.models)):
        return False
    degrees = _recorded_degrees(first)
    return degrees == (1, 1) if degrees else len(folder.shards) == dp >= mp and not folder.layers


def _tp_degree(folder: Folder, first: ModelFile, models: dict[int, ModelFile], mp: int) -> int:
    if degrees := _recorded_degrees(first):
        tp = degrees[0]
    elif megatron := parse_megatron(first.state.client):
        tp = megatron.tp
    elif len(models) == mp and first.flats is not None:
        # The TP ranks of a stage have the same parameters, and stages differ.
        names = [{name for flat in model.flats or () for name in flat} for model in models.values()]
        is_pipeline = folder.layers or all(parse_layer(name) is not None or "tied_" in name for name in names[0])
        tp = min(len(list(same)) for _, same in groupby(names)) if is_pipeline else mp
        if folder.layers and not folder.has_tp_layers:
            tp = 1
    else:
        tp = 1 + max(rank for _, rank in folder.layers) if folder.layers else mp
    if tp < 1 or mp % tp:
        raise UnsupportedCheckpointError(
            f"{first.path}: its {mp} model-parallel ranks are not a whole number of stages of TP{tp}. Only "
            "DeepSpeed's own pipe x data x model topology can be read."
        )
    return tp


def _missing_layers(folder: Folder, models: Iterable[ModelFile], tp: int) -> list[str]:
    layers: set[int | None] = {layer for layer, _ in folder.layers}
    for model in models:
        if not model.values:
            layers.update(parse_layer(name) for names in (*(model.flats or ()), model.buffer_names) for name in names)
    limits.check(folder.path, "the number of its layer files", len(layers) * tp, limits.TENSORS)
    wanted = [(layer, rank) for layer in sorted(layer for layer in layers if layer is not None) for rank in range(tp)]
    folder.has_tp_layers |= tp > 1
    return [folder.layer_name(*key) for key in wanted if key not in folder.layers]


def _missing_experts(folder: Folder, models: dict[int, ModelFile], tp: int) -> list[str]:
    """Experts that are not cut by TP are spread over the TP ranks, so any rank of the stage may have written one."""
    missing = []
    for mp, model in models.items():
        counts = model.state.engine.get("num_experts")
        if folder.has_rank_models or mp % tp or not isinstance(counts, list):
            continue
        limits.check(model.path, "its number of experts", sum(map(abs, counts)) * tp, limits.TENSORS)
        for layer, count in enumerate(counts):
            writers = [
                [rank for rank in range(mp, mp + tp) if (rank, layer, e) in folder.experts] for e in range(count)
            ]
            is_cut = any(len(ranks) > 1 for ranks in writers)
            for expert, ranks in enumerate(writers):
                wanted = range(mp, mp + tp) if is_cut else ranks or [mp]
                missing += [folder.expert_name(rank, layer, expert) for rank in wanted if rank not in ranks]
    return missing


def _missing_expert_optimizers(folder: Folder, models: dict[int, ModelFile], tp: int) -> list[str]:
    """Without ZeRO each EP rank saves one. No file records their number, so this finds only gaps."""
    if not any(model.state.engine.get("num_experts") for model in models.values()):
        return []
    if not folder.expert_optimizers:
        return [folder.expert_optimizer_name(0, 0)]
    ep = 1 + max(rank for _, rank in folder.expert_optimizers)
    limits.check(folder.path, "its number of ranks", ep, limits.RANKS)
    found = {(mp // tp, rank) for mp, rank in folder.expert_optimizers}
    stages = sorted({mp // tp for mp, model in models.items() if model.state.engine.get("num_experts")})
    return [
        folder.expert_optimizer_name(at * tp, rank) for at in stages for rank in range(ep) if (at, rank) not in found
    ]


_NODE_LOCAL = (
    "If the job saved to node-local storage, gather the files of all nodes in this folder, or name theirs with --also."
)


def _incomplete(save: RankFiles, missing: list[str], first: ModelFile, options: ReadOptions) -> list[str]:
    if not missing:
        return []
    folder, layout = save.folder, save.degrees
    problems = [f"{folder.path}/{name}: is missing." for name in missing]
    advice = f"{_NODE_LOCAL} Otherwise restore them" if len(missing) > 1 else "Restore it"
    summary = (
        f"{folder.path}: is incomplete. {first.path.rpartition('/')[2]} describes a {layout} run, which also saved "
        f"{listed(missing)}. {advice}, or use an earlier checkpoint."
    )
    is_node_local = fields(first.config.get("checkpoint")).get("use_node_local_storage")
    if is_node_local and all(name.startswith("mp_rank") for name in missing):
        summary += " With use_node_local_storage only a node's first rank saves its model file, so TP or PP ranks that "
        summary += "shared a node with it never did."
    is_salvageable = all("optim_states" in name or (folder.layers and "mp_rank" in name) for name in missing)
    if is_salvageable and not folder.has_rank_models and not options.salvage:
        summary += f" {SALVAGE} takes the model's own weights, without the fp32 masters and the optimizer."
    return [summary, *(problems if len(problems) > 5 else ())]
