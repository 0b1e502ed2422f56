"""One iteration's folder, in `torch_dist`. Its optimizer is `fully_reshardable`, or else like a template's."""

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from unickpt.containers.output_file import OutputFile, PlainFile, copy_of
from unickpt.containers.torch_save import TorchSave
from unickpt.core.index import Index
from unickpt.core.names import EXTRA_STATE
from unickpt.core.placement import MASTER
from unickpt.core.report import ITEMS, Omission
from unickpt.core.view import View
from unickpt.errors import OutputError, UsageError, interpreting
from unickpt.formats.megatron_core.write.common_state import CommonState
from unickpt.formats.options import WriteOptions
from unickpt.formats.pytorch.write import dcp, state_dicts
from unickpt.frameworks.megatron import dist_checkpoint as core
from unickpt.frameworks.megatron.dist_checkpoint import CoreInfo
from unickpt.models import hub_files
from unickpt.models.catalog import get_built_in
from unickpt.models.core_keys import count_stacked_dims, is_expert, is_linear_weight, list_spellings
from unickpt.models.core_layers import detect_layers
from unickpt.storage import source
from unickpt.transfer.plan import Plan

_BACKEND = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
_BACKEND |= {"common_backend": "torch", "common_backend_version": 1}
_LATEST_TRAIN_STATE = f"latest_{core.TRAIN_STATE}"
_NEEDS_OPTIMIZER = "Megatron loads it only with an optimizer"


@dataclass(frozen=True)
class Options(WriteOptions):
    """The flags of --to megatron-core."""

    dtype: str | None = None
    ep: int | None = None
    like: str | None = None  # the folder whose `Template` the index has

    def __post_init__(self) -> None:
        state_dicts.ExportOptions(self.dtype)
        if self.ep is not None and not (type(self.ep) is int and self.ep >= 1):
            raise UsageError(f"--ep must be a whole number from 1 up, not {self.ep!r}.")

        if self.like and (self.ep or self.dtype):
            raise UsageError("--like tells the job's EP and types, so it takes no --ep and no --dtype.")

    def destination(self, path: str, index: Index) -> str:
        """Megatron finds a checkpoint by its folder's name. Any other name is that of the folder to put it in."""
        name = os.path.basename(path)
        if not name.startswith("iter_") or "megatron-core" in name:
            return path if name == core.RELEASE else os.path.join(path, f"iter_{index.progress.step:07d}")
        if name != core.get_folder_name(name.removeprefix("iter_")):
            raise UsageError(f"{path}: Megatron would not find it. Name it iter_{index.progress.step:07d}.")
        return path


def plan(index: Index, options: Options, path: str) -> Plan:
    with interpreting(index.path, "a checkpoint for Megatron-Core"):
        files = dcp.DcpFiles()
        state = _add_like_template(index, files) if options.like else _add_reshardable(index, options, files)
        _check_place(path, state.has_optimizer)
        folder, name = os.path.split(path)
        beside: dict[str, OutputFile] = {
            core.COMMON: TorchSave(state.common),
            core.TRAIN_STATE: TorchSave(state.train_state(is_release=name == core.RELEASE)),
        }
        beside |= {file: PlainFile(text.encode()) for file, text in state.list_settings_files().items()}
        return Plan(
            files.files(None)
            | beside
            | _list_companions(index)
            | {core.BACKEND: PlainFile(json.dumps(_BACKEND).encode())},
            pointers={core.TRACKER: name if name == core.RELEASE else str(int(name.removeprefix("iter_")))},
            advice=[f"To load it: launch with --load {shlex.quote(folder)} {' '.join(state.flags)}"],
            notes=state.notes,
            holds=state.holds,
            omissions=[Omission(item, "no place", _NEEDS_OPTIMIZER) for item in ITEMS[2:] if item not in state.holds]
            + state.omissions,
        )


def _add_reshardable(index: Index, options: Options, files: dcp.DcpFiles) -> CommonState:
    state = CommonState(index, options.ep, _list_aliases(index))
    for key, view, dtype in _tensors(index, state_dicts.ExportOptions(options.dtype).weight_dtype):
        files.add(key, view, dtype, same_keys=False)
    for key, value in (_extra_state(index) | state.items).items():
        files.add(key, value, None, same_keys=False)
    return state


def _add_like_template(source: Index, files: dcp.DcpFiles) -> CommonState:
    from unickpt.formats.megatron_core.template import Template, is_of_the_old_job

    template = source.detail(Template)
    assert template
    state = CommonState(index := template.adopt(source), None, {})
    objects = template.make_objects(state.common["optimizer"])
    state.take_format_of(template.path, template.common)
    if lost := [str(key) for key in source.training.client_state if is_of_the_old_job(key) and "/" in str(key)]:
        state.omissions.append(Omission("client state", "no place", "it is of the old job's ranks", lost))
    for key, shape, chunks in template.list_tensors(index):
        files.add_chunks(key, shape, chunks)
    saved = {key: values[0] for key, values in index.model.extra_state.items() if key in objects}
    for key, value in (objects | saved | state.items).items():
        files.add(key, value, None, same_keys=False)
    return state


def _check_place(path: str, has_optimizer: bool) -> None:
    folder, name = os.path.split(path)
    if name == core.RELEASE and has_optimizer:
        raise UsageError(f"{path}: Megatron loads no optimizer from a release. Give another name, or --weights-only.")
    if source.exists(latest := os.path.join(folder, _LATEST_TRAIN_STATE)):
        raise OutputError(
            f"{latest}: tells Megatron which iteration to load, so it would skip {name}. Write to a new folder."
        )


def _list_companions(index: Index) -> dict[str, OutputFile]:
    folder = os.path.join(index.path, core.TOKENIZER)
    names = source.list_folder(folder).files if source.is_folder(folder) else []
    paths = {f"{core.TOKENIZER}/{name}": os.path.join(folder, name) for name in names}
    if (info := index.detail(CoreInfo)) and info.hub_config:
        own = hub_files.find_in_folder(os.path.dirname(info.hub_config))
        paths |= {f"{core.HUB_FOLDER}/{name}": path for name, path in own.items()}
    return {name: copy_of(path) for name, path in paths.items()}


def _tensors(index: Index, dtype: str | None) -> Iterator[tuple[str, View, str]]:
    quantised = state_dicts.choose_weight_dtypes(index, "cast")
    names = {name: name for name in index.tensors} | _list_aliases(index)
    for key, name in names.items():
        tensor = index.tensors[name]
        own = dtype if dtype and quantised[name] == "cast" and tensor.role != "buffer" else tensor.dtype
        is_saved = tensor.working and (tensor.working.dtype, tensor.working.shape) == (own, tensor.weight.shape)
        yield key, (is_saved and tensor.working) or tensor.weight, own
        for state, view in tensor.states.items() if len(tensor.states) > 1 else ():
            yield f"optimizer.state.{'param' if state == MASTER else state}.{key}", view, "float32"


def _list_aliases(index: Index) -> dict[str, str]:
    return dict(index.model.aliases) | _other_spec_names(index)


def _other_spec_names(index: Index) -> dict[str, str]:
    """Outside a dense GPT, the specs differ in which norms they fuse. All keys of such a norm share their bytes."""
    if not any(is_expert(key) or "_up_proj." in key for key in index.tensors):
        return {}
    modules, names = {key.rpartition(".weight")[0] for key in index.tensors}, dict[str, str]()
    for key in index.tensors:
        plain, *fused = list_spellings(key, get_built_in())
        held = [each for each in fused if each.rpartition(".")[0] in modules or ".mlp.linear_fc1." in each]
        names |= dict.fromkeys([plain, *held] if "input_layernorm" not in plain else [], key)
    return {name: key for name, key in names.items() if name not in index.model.names}


def _extra_state(index: Index) -> dict[str, Any]:
    """The loader asks for each module's, also where there is none. Transformer Engine's norms have it too."""
    is_foreign = not index.detail(CoreInfo) or not index.model.extra_state or bool(_other_spec_names(index))
    modules = {}
    for name, owner in ({name: name for name in index.tensors} | _other_spec_names(index)).items():
        grid = index.tensors[owner].shape[: count_stacked_dims(name)]
        if is_linear_weight(name) or (is_foreign and name.endswith("norm.weight")):
            modules[name.rpartition(".weight")[0]] = grid
        if is_foreign and name.endswith("linear_proj.weight"):
            modules[name.replace("linear_proj.weight", "core_attention")] = grid
    modules |= {"output_layer": ()} if detect_layers(index.tensors) == "hybrid" else {}
    empty: dict[str, Any] = {
        core.make_object_key(f"{module}.{EXTRA_STATE}", at, grid): [None]
        for module, grid in modules.items()
        for at in product(*map(range, grid))
    }
    return empty | {key: values[0] for key, values in index.model.extra_state.items() if "/shard_" in key}


def is_output(path: str) -> bool:
    return dcp.is_output(path) and source.exists(os.path.join(path, core.COMMON))
