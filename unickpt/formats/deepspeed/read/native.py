"""Builds the index of an ordinary DeepSpeed checkpoint."""

from collections import Counter, defaultdict
from dataclasses import replace

from unickpt.core import limits
from unickpt.core.geometry import Shape
from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.core.optimizer_state import is_torch_form
from unickpt.core.placement import MASTER
from unickpt.core.report import Issue
from unickpt.core.training import Group
from unickpt.errors import DamagedCheckpointError, interpreting
from unickpt.formats.deepspeed.read import checks, counters, experts, stage0, swap_files
from unickpt.formats.deepspeed.read.assemble import Assembler, Placer
from unickpt.formats.deepspeed.read.description import describe, find_model_dtype, infer_options, read_version
from unickpt.formats.deepspeed.read.flats import FlatBuffer, FlatReader, ShardOptimizers
from unickpt.formats.deepspeed.read.folder import Folder
from unickpt.formats.deepspeed.read.module_values import ModuleValues
from unickpt.formats.deepspeed.read.rank_files import RankFiles, scan_ranks
from unickpt.formats.deepspeed.read.stage0 import PositionalOptimizer, open_optimizers, require_every_ep_rank
from unickpt.formats.deepspeed.read.stage_shards import StageShards
from unickpt.formats.deepspeed.read.tied_layers import TiedLayers
from unickpt.formats.deepspeed.read.untrained import sort_untrained
from unickpt.formats.options import ReadOptions
from unickpt.frameworks.deepspeed import loss_scaler
from unickpt.frameworks.deepspeed.experts import count_experts
from unickpt.frameworks.deepspeed.info import DeepSpeedInfo, Wrapper
from unickpt.frameworks.deepspeed.recorded import INFO_KEY
from unickpt.frameworks.huggingface import trainer_folder
from unickpt.training.step_checks import SavedStep
from unickpt.transfer import compare
from unickpt.transfer.reader import ViewReader


def read(path: str, options: ReadOptions) -> Index:
    with interpreting(path, "a DeepSpeed checkpoint"), ViewReader(checksums=False) as reader:
        save = scan_ranks(Folder.scan(path), options)
        return _Builder(save, options, reader if options.peek else None).build()


class _Builder:
    def __init__(self, save: RankFiles, options: ReadOptions, reader: ViewReader | None) -> None:
        self._save = save
        self._options = options
        self._reader = reader
        self._stored = ModuleValues.read(save)
        self._index = describe(save, self._stored, "deepspeed", options)
        self._version = read_version(save)
        self._trained: dict[str, list[StageShards]] = defaultdict(list)  # one copy for each stage that has it
        self._buffers: list[FlatBuffer] = []
        self._progress: list[SavedStep] = []

    def build(self) -> Index:
        save, index = self._save, self._index
        is_on_nvme = swap_files.is_on_nvme(save)
        if is_on_nvme and not swap_files.names_its_files(save):
            index.errors.append(swap_files.nvme_error(save))
        elif save.shards:
            index.checks |= swap_files.swap_in(save) if is_on_nvme else {}
            self._read_shards()
        elif save.models[0].flats is None:
            self._read_without_zero()
        self._fill_empty_shards()
        stages = {name: copies[0].stage for name, copies in self._trained.items()}
        stages |= {name: mp // save.layout.tp for mp, model in enumerate(save.models) for name in model.buffer_names}
        layer_files = self._stored.place_layers(stages)
        self._add_tensors()
        if index.errors and (swapped := [doubt for model in save.models for doubt in model.suspects]):
            raise DamagedCheckpointError(*swapped)  # the likely cause, which no rule or flag would fix
        inferred = infer_options(index.freeze(), self._buffers) if self._buffers and not save.models[0].config else {}
        built = index.freeze(DeepSpeedInfo(self._version, Wrapper(index.optimizer), inferred, layer_files))
        issues = counters.check_steps(built, save, self._progress, self._options.salvage)
        return built.with_issues([*issues, *Issue.each("warning", trainer_folder.check_trainer_step(built))])

    def _add_tensors(self) -> None:
        save, index, stored = self._save, self._index, self._stored
        tied = TiedLayers(stored, self._trained, self._reader)
        index.suspects += tied.tie(index.path)
        untrained = sort_untrained(index, save, stored, self._trained, bool(self._trained), self._options.peek)
        comparable = {} if save.rank_models else tied.comparable_values()
        copies = {name: [held] for name, held in untrained.items()} | self._trained
        limits.check(index.path, "the number of its tensors", len(copies), limits.TENSORS)
        placer = Placer(self._options.rules, fields(save.engine_value(INFO_KEY)), index.ranks[0].client, index.path)
        assembler = Assembler(index, placer, self._reader)
        for name in dict.fromkeys(name for name in (*stored.values, *copies) if name in copies):
            self._trained.pop(name, None)  # the tensor takes its memory
            assembler.add(name, copies.pop(name), find_model_dtype(index, stored, name), comparable.get(name))
        assembler.finish()
        index.checks |= checks.plan_checks(save, self._buffers, comparable)

    def _add_stage(self, held: dict[str, StageShards], groups: list[Group]) -> None:
        for name, copy in held.items():
            self._trained[name].append(copy)
        self._index.stage_groups.append(groups)

    def _read_shards(self) -> None:
        save, index = self._save, self._index
        reader = FlatReader(save, count_experts(list(self._stored.values)), self._options)
        for stage in range(save.layout.pp):
            self._add_stage(*reader.read_stage(stage, [self._flats_of(mp) for mp in save.mp_ranks(stage)]))
        self._buffers = reader.buffers
        first = save.shards[0][0].header
        if self._version is None and isinstance(first.version, str):
            self._version = first.version  # an old MoE model file records none
        if not self._options.weights_only:
            index.not_reshardable += [*reader.not_reshardable, *checks.compare_tp_ranks(save)]
            index.rank_optimizer = ShardOptimizers(save.shards, self._buffers)
        self._progress = [counters.read_saved_step(shards[0]) for shards in save.shards]
        index.optimizer_state = first.optimizer_state
        index.optimizer = Wrapper.BF16.value if first.stage is None else f"ZeRO-{first.stage}"
        zero = first.stage or (0 if save.models[0].flats is None else index.layout.zero_stage)
        index.layout = replace(index.layout, ep=reader.ep, zero_stage=zero)

    def _flats_of(self, mp: int) -> list[dict[str, Shape]]:
        """A bf16 pipeline without ZeRO records no `param_shapes`. It never shuffles, so its mappings are right."""
        save, model = self._save, self._save.models[mp]
        if model.flats is not None:
            return model.flats
        sizes: list[Counter[str]] = [Counter() for _ in save.shards[mp][0].header.partitions]
        for shard in save.shards[mp]:
            if not (mapped := shard.mapped_sizes()):
                raise stage0.make_unnamed_optimizer_error(save)
            for total, part in zip(sizes, mapped, strict=True):
                total.update(part)
        candidates = self._stored.tied_candidates({name: size for flat in sizes for name, size in flat.items()})
        tp = mp % save.layout.tp
        return [{name: self._stored.shape_of(name, tp, candidates, model.path) for name in flat} for flat in sizes]

    def _read_without_zero(self) -> None:
        save, index = self._save, self._index
        optimizers = {} if self._options.salvage else open_optimizers(save)
        index.is_by_position = bool(optimizers) or save.models[0].optimizer is not None
        index.optimizer = Wrapper.NO_ZERO.value if index.is_by_position else ""
        if not optimizers:
            return
        index.suspects += [doubt for optimizer in optimizers.values() for doubt in optimizer.suspects]
        self._progress = [each.progress for each in optimizers.values() if save.folder.expert_optimizers]
        index.layout = replace(index.layout, ep=1 + max(ep for _, ep in optimizers))
        if not self._options.weights_only:
            index.layout = replace(index.layout, ep=require_every_ep_rank(save, optimizers, self._stored))
            self._name_positions(optimizers)

    def _name_positions(self, optimizers: dict[tuple[int, int], PositionalOptimizer]) -> None:
        save, index, live = self._save, self._index, self._options.live_groups
        places = {(mp // save.layout.tp, ep) for mp, ep in optimizers}
        is_plain = all(is_torch_form(each.base) for each in optimizers.values()) and not experts.read_autoep_layers(
            save
        )
        if live is None or live.keys() != places or not is_plain:
            index.errors.append(stage0.make_unnamed_optimizer_error(save))
            return
        values = self._stored.values
        weights = values | {name: values[at] for at, name in self._options.live_aliases.items() if at in values}
        namer = stage0.Namer(index, self._stored, weights)
        for stage in range(save.layout.pp):
            self._add_stage(*namer.read_stage(stage, optimizers, live))
        index.rank_optimizer = namer.optimizers
        index.optimizer_state = loss_scaler.read_scaler(next(iter(optimizers.values())).saved)
        for name, copies in self._trained.items():
            master, weight = copies[0].shards[0][MASTER], weights[name][0]
            if self._reader and checks.is_mismatch([compare.count_mismatches(self._reader, master, weight.shard)]):
                index.suspects.append(checks.describe_mismatch(save.models[0].path, name, weight.record.path))

    def _fill_empty_shards(self) -> None:
        """A rank whose shard has no elements leaves it out of its optimizer."""
        for name, copies in self._trained.items():
            for held in copies:
                if held.is_whole or held.expert_tiling or len(held.shards) == self._save.layout.tp:
                    continue
                like = next(iter(held.shards.values()))
                for tp, mp in enumerate(self._save.mp_ranks(held.stage)):
                    value = self._stored.values.get(name, {}).get(tp)
                    shape = (self._save.models[mp].frozen_shapes or {}).get(name, getattr(value, "shape", ()))
                    if 0 in shape:
                        held.shards.setdefault(
                            tp, {state: replace(shard, shape=shape) for state, shard in like.items()}
                        )
                held.shards = dict(sorted(held.shards.items()))
