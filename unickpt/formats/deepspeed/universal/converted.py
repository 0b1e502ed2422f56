"""Builds the index of a universal folder that DeepSpeed's `ds_to_universal` wrote."""

import os
from collections import ChainMap
from dataclasses import replace
from math import prod
from typing import Any

from unickpt.containers import torch_load
from unickpt.core.builder import IndexBuilder
from unickpt.core.geometry import Box, Shape, is_contiguous, row_major, with_dim
from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor, fields
from unickpt.core.optimizer_state import STEP, without_params
from unickpt.core.placement import MASTER, Placement
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.core.view import Shard, View
from unickpt.errors import DamagedCheckpointError, UnsupportedCheckpointError, interpreting, listed, parsing
from unickpt.formats.deepspeed.read import checks
from unickpt.formats.deepspeed.read.assemble import Assembler, Placer
from unickpt.formats.deepspeed.read.description import describe, find_model_dtype, read_version
from unickpt.formats.deepspeed.read.folder import Folder
from unickpt.formats.deepspeed.read.module_values import ModuleValues
from unickpt.formats.deepspeed.read.rank_files import RankFiles, scan_ranks
from unickpt.formats.deepspeed.read.untrained import sort_untrained
from unickpt.formats.options import ReadOptions
from unickpt.frameworks.deepspeed.engine_state import OPTIMIZER_KEYS
from unickpt.frameworks.deepspeed.experts import count_experts, parse_expert_name
from unickpt.frameworks.deepspeed.info import DeepSpeedInfo, Wrapper
from unickpt.frameworks.deepspeed.recorded import INFO_KEY, place_sub_params
from unickpt.storage import source
from unickpt.training.scheduler import select_groups
from unickpt.transfer import compare
from unickpt.transfer.reader import ViewReader

_AGAIN = "Convert the original checkpoint again, with unickpt."


def read(path: str, options: ReadOptions) -> Index:
    with interpreting(path, "a universal checkpoint"), ViewReader(checksums=False) as reader:
        save = scan_ranks(Folder.scan(path), options, is_converted=True)
        stored = ModuleValues.read(save, with_weight_files=False)
        index = describe(save, stored, "universal", options)
        index.producer += ", converted by ds_to_universal"
        index.optimizer = Wrapper.STOCK_UNIVERSAL.value
        placer = Placer(options.rules, fields(save.engine_value(INFO_KEY)), index.ranks[0].client, path)
        trained = _read_trained(index, save, placer, options.weights_only)
        untrained = sort_untrained(index, save, stored, {name: [] for name in trained}, has_optimizer=True)
        assembler = Assembler(index, placer, reader if options.peek else None)
        for name in dict.fromkeys([*stored.values, *trained, *untrained]):
            if name in trained:
                index.tensors[name] = replace(trained[name], dtype=find_model_dtype(index, stored, name))
            elif name in untrained:
                assembler.add(name, [untrained[name]], find_model_dtype(index, stored, name))
        assembler.finish()
        if options.peek and not save.rank_models and save.layout.tp == 1:
            index.suspects += _compare_with_weights(reader, trained, stored)
        if any(map(parse_expert_name, trained)) and _lacks_experts(save, list(trained)):
            index.errors.append(
                UnsupportedCheckpointError(f"{path}: ds_to_universal keeps only one rank's experts. {_AGAIN}")
            )
        return index.freeze(DeepSpeedInfo(read_version(save), Wrapper.STOCK_UNIVERSAL))


def _lacks_experts(save: RankFiles, names: list[str]) -> bool:
    return max(count_experts(names).values()) < int(max(save.engine_value("num_experts") or [0]))


def _read_trained(index: IndexBuilder, save: RankFiles, placer: Placer, weights_only: bool) -> dict[str, Tensor]:
    zero = os.path.join(index.path, "zero")
    index.files.append(os.path.join(zero, "optimizer_state.pt"))
    saved = torch_load.load(index.files[-1]).root
    index.optimizer_state = {key: saved[key] for key in OPTIMIZER_KEYS if key in saved}
    stage3_states = saved.get("optimizer_state_dict", {}).get("state", {})
    folders = source.list_folder(zero).folders
    tensors: dict[str, Tensor] = {}
    for stage in range(save.layout.pp):
        models = [save.models[mp] for mp in save.mp_ranks(stage)]
        flats = models[0].flats or [dict.fromkeys(folders, Shape())]
        shapes = [ChainMap(*model.flats or ()) for model in models]
        if missing := sorted({name for flat in flats for name in flat} - set(folders)):
            raise DamagedCheckpointError(f"{zero}: has no folder for the parameters {listed(missing)}. {_AGAIN}")
        index.stage_groups.append(_groups(index, _of_stage(index, save, saved, stage), flats, bool(save.rank_models)))
        for at, name in ((at, name) for at, flat in enumerate(flats) for name in flat):
            if name in tensors:
                tensors[name] = replace(tensors[name], stages=(*tensors[name].stages, stage))
            else:
                shard_shapes = [known[name] for known in shapes if name in known]
                tensor = _read_tensor(index, os.path.join(zero, name), name, shard_shapes, placer)
                step = stage3_states.get(at, {}).get(STEP)
                scalars = ({} if step is None else {STEP: step}) | tensor.scalars
                tensors[name] = replace(tensor, scalars=scalars, stages=(stage,))
    return _without_states(tensors) if weights_only else _with_all_states(tensors, zero)


def _without_states(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: replace(tensor, states={MASTER: tensor.weight}, scalars={}) for name, tensor in tensors.items()}


def _with_all_states(tensors: dict[str, Tensor], zero: str) -> dict[str, Tensor]:
    states = {state for tensor in tensors.values() for state in tensor.states}
    for name, tensor in tensors.items():
        if lacking := sorted(states - tensor.states.keys()):
            raise DamagedCheckpointError(f"{zero}/{name}/{lacking[0]}.pt: is missing. {_AGAIN}")
    return tensors


def _of_stage(index: IndexBuilder, save: RankFiles, saved: dict[str, Any], stage: int) -> list[dict[str, Any]]:
    """A stage's groups. Since 0.20.4 the converter lists all stages' in a row, in the scheduler's state too."""
    groups: list[dict[str, Any]] = saved["param_groups"]
    counts = [len(save.models[save.mp_ranks(each)[0]].flats or ()) for each in range(save.layout.pp)]
    if save.layout.pp == 1 or "param_group_param_names" not in saved or sum(counts) != len(groups):
        return groups
    own = range(sum(counts[:stage]), sum(counts[: stage + 1]))
    for mp in save.mp_ranks(stage):
        if schedule := (rank := index.ranks[mp]).engine.get("lr_scheduler"):
            engine = rank.engine | {"lr_scheduler": select_groups(schedule, own, len(groups))}
            index.ranks[mp] = replace(rank, engine=engine)
    return groups[own.start : own.stop]


def _groups(
    index: IndexBuilder, saved: list[dict[str, Any]], flats: list[dict[str, Shape]], is_stage3: bool
) -> list[Group]:
    """Before 0.20.4 the converter keeps the first stage's groups only."""
    members = [list(group["params"]) for group in saved] if is_stage3 else [[at] for at in range(len(saved))]
    if sum(map(len, members)) != len(flats):
        index.warnings.append("ds_to_universal did not keep every stage's groups, so some hyperparameters are unknown.")
        return [Group({}, list(flat)) for flat in flats]
    return [
        Group(without_params(group), [name for at in numbers for name in flats[at]])
        for group, numbers in zip(saved, members, strict=True)
    ]


def _read_tensor(index: IndexBuilder, folder: str, name: str, shard_shapes: list[Shape], placer: Placer) -> Tensor:
    placement, states, scalars = Placement(), {}, {}
    names = {file[:-3] for file in source.list_folder(folder).files if file.endswith(".pt")}
    for state in [MASTER, *sorted(state for state in names - {MASTER} if state.isidentifier())]:
        index.files.append(os.path.join(folder, f"{state}.pt"))
        root = torch_load.load(index.files[-1]).root
        if state == STEP:
            scalars[STEP] = root
            continue
        with parsing(index.files[-1], "a universal checkpoint's tensor"):
            entry = root if isinstance(root, dict) else {"param": root}
            shard = _in_shape(entry["param"], shard_shapes, entry)
            placement, states[state] = _place(
                index=index, name=name, state=state, shard=shard, entry=entry, shard_shapes=shard_shapes, placer=placer
            )
            if states[state].shape != states[MASTER].shape:
                raise ValueError(f"its shape is {shard.shape}, unlike the master's")
    return Tensor(name, "trained", states, placement, index.precision, scalars)


def _in_shape(stored: StoredTensor, shard_shapes: list[Shape], entry: dict[str, Any]) -> Shard:
    """Stage 3 comes out flat, and with its padding in some releases."""
    if len(shard_shapes) != 1 or entry.get("vocab_tensor") or entry.get("is_expert_param"):
        return stored.shard
    shape = shard_shapes[0]
    if stored.shape == shape:
        return stored.shard
    if prod(stored.shape) < prod(shape) or not is_contiguous(stored.shape, stored.strides):
        raise ValueError(f"it has shape {stored.shape}, and the model file says {shape}")
    return replace(stored.shard, shape=shape, strides=row_major(shape))


def _place(
    index: IndexBuilder,
    name: str,
    state: str,
    shard: Shard,
    entry: dict[str, Any],
    shard_shapes: list[Shape],
    placer: Placer,
) -> tuple[Placement, View]:
    view = View.of(name, shard)
    if entry.get("is_expert_param"):
        return Placement("experts"), view
    decision = placer.decide(name, shard_shapes or [shard.shape])
    if decision is None:
        return (_written_placement(entry, shard.shape) if len(shard_shapes) > 1 else Placement()), view
    placement = decision.placement
    if decision.origin not in index.rules_used:
        index.rules_used.append(decision.origin)
    if placement.vocab_size:
        return replace(placement, vocab_size=min(placement.vocab_size, shard.shape[0])), view
    written = _written_placement(entry, shard.shape)
    if len(shard_shapes) > 1 and written != placement and written == Placement("split", written.dim):
        # It joined the shards end to end where it knew no better, so they can be taken apart and joined rightly.
        if "cat_dim" in entry and written.tiling(shard_shapes).shape == shard.shape:
            boxes = [tiles[0].box for tiles in written.tiling(shard_shapes).tiles]
            view = placement.join(name, state, [shard.narrow(box) for box in boxes], decision.tiling)
    return placement, view


def _written_placement(entry: dict[str, Any], shape: Shape) -> Placement:
    if blocks := fields(entry.get("sub_param_shape")):
        return place_sub_params(blocks["shape"], blocks["partition_dim"], [shape])
    if "cat_dim" not in entry:
        return Placement("replicated")
    return Placement("split", int(entry["cat_dim"]), (1,) * min(int(entry.get("param_n_sub_params", 1)), 4096))


def _compare_with_weights(reader: ViewReader, trained: dict[str, Tensor], stored: ModuleValues) -> list[str]:
    """The converter scrambles a round-robin checkpoint without a word."""
    for name, tensor in trained.items():
        weight = stored.values.get(name, {}).get(0)
        if isinstance(weight, StoredTensor) and tensor.weight.pieces and weight.shape[1:] == tensor.shape[1:]:
            master = tensor.weight.pieces[0].copies[0].resolve()
            box = Box.whole(with_dim(master.shape, 0, min(master.shape[0], weight.shape[0])) if master.shape else ())
            if checks.is_mismatch([compare.count_mismatches(reader, master.narrow(box), weight.shard.narrow(box))]):
                path = next(master.runs()).record.path
                return [f"{path}: does not round to the 16-bit weights in {weight.record.path}. {_AGAIN}"]
    return []
