"""All the files of the new tag folder."""

import os
from collections.abc import Iterator
from typing import Any

from unickpt.containers.output_file import OutputFile, Source
from unickpt.containers.torch_save import NewTensor, TorchSave
from unickpt.core.index import Framework, Index
from unickpt.core.report import SMALL_ITEMS, Item, Omission
from unickpt.core.training import KEPT, Group, describe_per_rank_client_state
from unickpt.formats.deepspeed.write import model_files, stages
from unickpt.formats.deepspeed.write.cuts import Cuts
from unickpt.formats.deepspeed.write.flats import Buffer, FlatPlanner
from unickpt.formats.deepspeed.write.groups import check_ep, plan_stage_groups
from unickpt.formats.deepspeed.write.megatron import Relayout
from unickpt.formats.deepspeed.write.model_files import ModelFiles
from unickpt.formats.deepspeed.write.shards import ShardWriter
from unickpt.formats.deepspeed.write.target import ZeroTarget
from unickpt.frameworks.deepspeed.experts import count_experts
from unickpt.frameworks.deepspeed.names import LATEST, FileNames, is_checkpoint_file
from unickpt.frameworks.huggingface.trainer_folder import find_scheduler_file
from unickpt.frameworks.megatron.args import format_launch_advice, get_megatron
from unickpt.frameworks.neox.settings import FOLDER, SUFFIXES
from unickpt.models import neox
from unickpt.models.megatron_training import is_own_entry
from unickpt.storage import source
from unickpt.transfer.plan import FileGroup, Plan

_MARK = "unickpt_"  # begins the name of each zip's inner folder, and tells an earlier output from a job's own save
_IN_SHARDS: tuple[Item, ...] = ("optimizer step", "loss scale")

_File = tuple[str, TorchSave, FileGroup]


def _inner_name(name: str) -> str:
    return _MARK + name.removesuffix(".pt")


def plan(index: Index, target: ZeroTarget, tag: str, is_alone: bool = True) -> Plan:
    """Unless it `is_alone`, the files beside the source's tag folder are copied too."""
    model_files.require_extra_state(index, target)
    target.notes += neox.check_tp(index, target.layout.tp)
    planner = _Planner(neox.with_vocabulary(index, target.wanted.padded_vocab_size), target)
    planned = list(planner.files())
    files: dict[str, OutputFile] = {name: file for name, file, _ in planned}
    files |= planner.relayout.files
    pointers = planner.relayout.pointers | {LATEST: tag}
    target.notes += planner.relayout.notes
    if target.wanted.has_optimizer and not index.state_names and index.training.value("global_steps") != 0:
        target.notes.append("The source has no optimizer state, so the job's optimizer is reset.")
    if is_alone and target.wanted.has_optimizer and (path := _find_lone_scheduler(index)):
        target.notes.append(f"The schedule is in {path}, outside the tag folder. --keep-layout takes it along.")
    if index.training.dp_clients and not (target.is_stage3 and target.layout.dp == index.layout.dp):
        target.notes.append("Every DP rank gets DP rank 0's client state.")
    if (index.layout.tp, index.layout.pp) != (target.layout.tp, target.layout.pp):
        own = {k: v for k, v in index.training.client_state.items() if not (get_megatron(index) and is_own_entry(k))}
        target.notes += describe_per_rank_client_state(own, [rank.client for rank in index.training.ranks[1:]])
    families = {name: family for name, _, family in planned}
    lacking = () if target.wanted.has_optimizer else _IN_SHARDS
    return Plan(
        files,
        pointers=pointers,
        notes=list(dict.fromkeys(target.notes)),
        holds=SMALL_ITEMS.difference(lacking),
        omissions=[Omission(item, "no place", "the output has no optimizer") for item in lacking],
        families=families,
    )


def _find_lone_scheduler(index: Index) -> str | None:
    is_outside = index.origin.framework is Framework.DEEPSPEED and index.training.scheduler is None
    return find_scheduler_file(index.path) if is_outside else None


class _Planner:
    def __init__(self, index: Index, target: ZeroTarget) -> None:
        self._index, self._target = index, target
        assignment = stages.assign(index, target)
        no_groups: list[list[Group]] = [[] for _ in range(target.layout.pp)]
        self._groups = plan_stage_groups(index, target, assignment) if target.wanted.has_optimizer else no_groups
        if target.wanted.ep and not target.wanted.has_optimizer:  # else the groups have been checked
            check_ep(target.layout.ep, target, count_experts(list(index.tensors)))
        self._cuts = Cuts(index, target)
        self._models = ModelFiles(index, target, assignment, self._cuts)
        wanted, rows = target.wanted, self._cuts.padded_vocab_size
        self.relayout = Relayout(index, target.layout, wanted.ep, wanted.padded_vocab_size, rows)
        self._names = FileNames(
            shard_prefix="bf16_" if target.precision == "bfloat16" else "",
            has_rank_models=target.is_stage3,
            has_tp_layers=max(target.layout.tp, index.layout.tp) > 1
            or bool(get_megatron(index) or neox.get_neox(index)),
        )

    def files(self) -> Iterator[_File]:
        layout, names = self._target.layout, self._names
        planner, shards = FlatPlanner(self._index, self._target, self._cuts), ShardWriter(self._index, self._target)
        for stage, groups in enumerate(self._groups):
            for tp_rank in range(layout.tp):
                buffers = planner.buffers(groups, tp_rank)
                yield from self._model_files((stage, tp_rank), groups, buffers)
                for dp_rank in range(layout.dp if self._target.wanted.has_optimizer else 0):
                    name = names.shard_name(stage * layout.tp + tp_rank, dp_rank)
                    yield _file(name, shards.shard(groups, buffers, dp_rank), ("shard", stage, dp_rank))
        for tp_rank in range(layout.tp):
            for at, layer in self._models.layers(tp_rank).items():
                yield _file(names.layer_name(at, tp_rank), layer, ("layer", at))
        for key, expert in self._models.experts().items():
            yield _file(names.expert_name(0, *key), expert, ("expert", *key))

    def _model_files(self, place: tuple[int, int], groups: list[Group], buffers: list[Buffer]) -> Iterator[_File]:
        """Under ZeRO-3 every DP rank has one. They share their pickle, which lists all the tensors."""
        index, target = self._index, self._target
        frozen = self._models.frozen_buffers(*place)
        payloads = {dtype: buffer.payload(None, 0, dtype) for dtype, buffer in frozen.items()}
        slices = {
            name: NewTensor(
                payloads[dtype], (buffer.flat.offsets[at + 1] - buffer.flat.offsets[at],), buffer.flat.offsets[at]
            )
            for dtype, buffer in frozen.items()
            for at, name in enumerate(buffer.names)
        }
        contents, mp = self._models.model_file(place, groups, buffers, slices), self._models.source_rank(*place)

        def with_client(client: dict[Any, Any], dp_rank: int) -> TorchSave:
            own = model_files.with_own_values(contents, index, target, mp, dp_rank)
            return TorchSave(own | self.relayout.client_state(client, place))

        shared = with_client(index.training.ranks[mp].client, 0)
        for dp_rank in range(target.layout.dp if target.is_stage3 else 1):
            read_own = index.training.dp_clients.get((mp, dp_rank)) if target.layout.dp == index.layout.dp else None
            own: dict[Source, Source] = {
                payloads[dtype]: b.payload(None, dp_rank, dtype) for dtype, b in frozen.items()
            }
            name = self._names.model_name(place[0] * target.layout.tp + place[1], dp_rank)
            file = (with_client(read_own(), dp_rank) if read_own else shared).variant(_inner_name(name), own)
            yield name, file, ("model", place[0], dp_rank)


def resume_advice(index: Index, folder: str, has_optimizer: bool = True) -> list[str]:
    if not has_optimizer:
        way = format_launch_advice(index, folder, "--finetune") or f"load {folder} with load_module_only=True"
        return [f"It has no optimizer. To start from it, {way}."]
    way = format_launch_advice(index, folder) or f"load {folder}"
    no_flag = "" if KEPT in index.training.client_state else " and no flag"
    return [f"To resume, {way} on the new layout. It needs no plugin{no_flag}."]


def _file(name: str, root: Any, family: FileGroup) -> _File:
    return name, TorchSave(root, _inner_name(name)), family


def is_output(path: str) -> bool:
    if not source.is_folder(path):
        return False
    files, folders = source.list_contents(path)
    names = [name for name in files if not name.startswith(".")]
    is_ours = bool(names) and {*folders} <= {FOLDER}
    if is_ours and folders:  # GPT-NeoX's files, which the model files hold too
        inner, deeper = source.list_contents(os.path.join(path, FOLDER))
        is_ours = not deeper and all(name.endswith(SUFFIXES) for name in inner)
    return is_ours and all(is_checkpoint_file(name) and _is_marked(path, name) for name in names)


def _is_marked(folder: str, name: str) -> bool:
    with source.open_binary(os.path.join(folder, name)) as file:
        return file.read(64)[30:].startswith(_MARK.encode())
