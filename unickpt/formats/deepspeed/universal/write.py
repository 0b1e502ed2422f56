"""DeepSpeed's universal format, with a manifest and what that format has no place for."""

import os
from collections import OrderedDict
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, cast

from unickpt.containers.output_file import OutputFile
from unickpt.containers.tensor_files import TensorFile, TensorFiles
from unickpt.containers.torch_save import NewTensor, TorchSave
from unickpt.core.edits import with_job_names
from unickpt.core.geometry import Box, Shape, row_major, with_dim
from unickpt.core.index import Index
from unickpt.core.objects import as_count, fingerprint
from unickpt.core.optimizer_state import STEP
from unickpt.core.payload import Payload
from unickpt.core.placement import Placement
from unickpt.core.report import SMALL_ITEMS
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.errors import UnsafeCheckpointError, UsageError
from unickpt.formats.deepspeed.universal import manifest, stock_loader
from unickpt.formats.options import WriteOptions
from unickpt.frameworks.deepspeed.info import FALLBACK_VERSION, get_deepspeed_info, parse_release
from unickpt.frameworks.deepspeed.names import LATEST_UNIVERSAL, check_tag_name, is_checkpoint_file, is_shard_file
from unickpt.storage import source
from unickpt.transfer.plan import Crcs, Plan

PADDING_KEY = "vocab_padding"
_LONGEST_NAME = 255


@dataclass(frozen=True)
class Options(WriteOptions):
    """The flags of --to universal."""

    for_deepspeed: str | None = None

    def __post_init__(self) -> None:
        if self.for_deepspeed is not None and not parse_release(self.for_deepspeed):
            raise UsageError(f"{self.for_deepspeed!r} is not a DeepSpeed version. Give one such as 0.16 or 0.19.2.")

    def prepare(self, index: Index) -> Index:
        return index.with_detail(stock_loader.find_loader(self.for_deepspeed))


def plan(index: Index, options: Options, path: str) -> Plan:
    check_tag_name(path)
    index, loader = with_job_names(index), stock_loader.get_loader(index)
    bare, is_one_form = loader.wants_bare_tensors(index), loader.takes_one_form
    files: dict[str, TorchSave | TensorFile] = {}
    tensor_files, step_files = TensorFiles(), dict[int, TorchSave]()
    for tensor in index.tensors.values():
        _check_name(index, tensor)
        shape = _stored_shape(index, tensor)
        for state in tensor.states:
            payload = Payload.of(tensor.states[state].crop(Box.whole(shape)), _stored_dtype(tensor, state))
            kind, entry = (
                (payload.dtype, shape, tensor.weight.shape, tensor.placement),
                partial(_tensor_entry, index, tensor, payload, bare),
            )
            files[manifest.tensor_file(tensor.name, state)] = tensor_files.of(payload, kind, entry)
        if STEP in tensor.scalars:
            if id(step := tensor.scalars[STEP]) not in step_files:
                step_files[id(step)] = TorchSave(step)
            files[manifest.tensor_file(tensor.name, STEP)] = step_files[id(step)]
    files[manifest.OPTIMIZER_FILE] = TorchSave(_optimizer_file(index, is_one_form))
    for mp in range(len(index.training.ranks)):
        files[manifest.model_file(mp)] = TorchSave(_model_file(index, mp))
        if not is_one_form:
            files[manifest.model_file(mp, True)] = files[manifest.model_file(mp)]
    own_clients = []
    for (mp, dp), read_client in index.training.dp_clients.items():
        if fingerprint(client := read_client()) != fingerprint(index.training.ranks[mp].client):
            files[manifest.client_file(mp, dp)] = TorchSave(client)
            own_clients.append([mp, dp])
    files[manifest.STATE_FILE] = TorchSave(_state_file(index))

    def last_files(crcs: Crcs) -> dict[str, bytes]:
        listed = ((path, {"bytes": file.size, "crc32": file.record_crcs(crcs(path))}) for path, file in files.items())
        return {manifest.NAME: manifest.dumps(_description(index) | {"dp_clients": own_clients, "files": listed})}

    notes = [limit.text for limit in stock_loader.list_limits(index)]
    advice = stock_loader.format_advice(index, os.path.dirname(path), bool(notes))
    pointers = {LATEST_UNIVERSAL: os.path.basename(path)}
    return Plan(
        cast(dict[str, OutputFile], files), last_files, pointers=pointers, advice=advice, notes=notes, holds=SMALL_ITEMS
    )


def _check_name(index: Index, tensor: Tensor) -> None:
    for name in (tensor.name, *tensor.states):
        parts = [part.encode("utf-8", "replace") for part in name.split("/")]
        is_text = name.encode("utf-8", "replace").decode() == name
        if max(map(len, parts)) > _LONGEST_NAME:
            raise UnsafeCheckpointError(
                f"{index.path}: the name {name[:300]!r} has more than {_LONGEST_NAME} bytes, and the universal format "
                "makes a folder of each name. Nothing was written. The plugin and other formats have no such limit."
            )
        if not (source.stays_inside(name) and is_text) or ("/" in name and name != tensor.name):
            raise UnsafeCheckpointError(
                f"{index.path}: the name {name[:300]!r} cannot be a path inside the output. Rename it in the model."
            )


def _stored_shape(index: Index, tensor: Tensor) -> Shape:
    shape = tensor.weight.shape
    if not tensor.placement.vocab_size:
        return shape
    return with_dim(shape, 0, max(shape[0], stock_loader.count_rows_at_tp1(index, tensor)))


def _stored_dtype(tensor: Tensor, state: str) -> str:
    dtype = tensor.states[state].dtype
    return "float32" if tensor.role == "trained" and dtype != "float64" else dtype


def _tensor_entry(index: Index, tensor: Tensor, payload: Payload, bare: bool) -> Any:
    shape = _stored_shape(index, tensor)
    entry: dict[str, Any] = {"param": NewTensor(payload, shape)}
    if tensor.placement.vocab_size:
        rows = stock_loader.count_rows_at_tp1(index, tensor)
        entry = {"param": NewTensor(payload, with_dim(shape, 0, rows)), "vocab_tensor": True}
        if rows < shape[0]:
            entry[PADDING_KEY] = NewTensor(payload, with_dim(shape, 0, shape[0] - rows), rows * row_major(shape)[0])
    return entry["param"] if bare else entry | _cutting_keys(tensor.placement, shape)


def _cutting_keys(placement: Placement, shape: Shape) -> dict[str, Any]:
    if not shape:  # the stock loader cannot cut a 0-dim tensor, but can be told to view it as 1-dim
        return _blocks((1,), 0)
    if placement.kind == "experts":
        return {"is_expert_param": True, "ep_num_experts": shape[0]}
    if placement.kind != "split":
        return {}
    dim, blocks = placement.dim, placement.blocks
    if len(set(blocks)) == 1:
        return {"cat_dim": dim} | ({"param_n_sub_params": len(blocks)} if len(blocks) > 1 else {})
    sizes = tuple(shape[dim] // sum(blocks) * block for block in blocks)
    return _blocks((*shape[:dim], sizes, *shape[dim + 1 :]), dim)


def _blocks(view: tuple[Any, ...], dim: int) -> dict[str, Any]:
    """The loader reads attributes. An OrderedDict can have them, and unlike DeepSpeed's class needs no trust."""
    spec: OrderedDict[str, Any] = OrderedDict(shape=view, partition_dim=dim)
    vars(spec).update(spec)
    return {"cat_dim": dim, "sub_param_shape": spec}


def _portable_options(group: Group) -> dict[str, Any]:
    """An expert group's name says which process group it uses, which is for the new job to decide."""
    return {
        key: value for key, value in group.options.items() if not (group.options.get("moe") and key in ("name", "moe"))
    }


def _optimizer_file(index: Index, is_one_form: bool) -> dict[str, Any]:
    groups = [_portable_options(group) for group in index.training.groups] or [{}]
    common = dict(index.training.optimizer_state) | {
        "ds_version": get_deepspeed_info(index).version or FALLBACK_VERSION,
        "param_groups": [group | {"params": [number]} for number, group in enumerate(groups)],
    }
    if not is_one_form:
        return common | {"optimizer_state_dict": _for_stage3(index, groups)}
    names = [group.names for group in index.training.groups]
    return common | ({"param_group_param_names": names} if any(names) else {})


def _for_stage3(index: Index, groups: list[dict[str, Any]]) -> dict[str, Any]:
    # The stage-3 loader applies one group's settings to all, so it gets only those on which all agree.
    agreed = {
        key: value
        for key, value in groups[0].items()
        if all(key in group and fingerprint(group[key]) == fingerprint(value) for group in groups)
    }
    steps = [tensor.scalars[STEP] for tensor in index.tensors.values() if STEP in tensor.scalars]
    step = max(steps, key=lambda step: as_count(step) or 0) if steps else index.optimizer_step
    return {"state": {0: {} if step is None else {STEP: step}}, "param_groups": [agreed | {"params": [0]}]}


def _model_file(index: Index, mp: int) -> dict[str, Any]:
    """One for each of the source's, so that a resume on the same TP and PP gets each rank's own random state."""
    buffers = {tensor.name: NewTensor.of(tensor.weight) for tensor in index.model.with_role("buffer")}
    required = {"lr_scheduler": None, "global_steps": index.optimizer_step or 0, "skipped_steps": 0, "dp_world_size": 1}
    own = {"module": buffers, "buffer_names": list(buffers), "mp_world_size": len(index.training.ranks)}
    rank = index.training.ranks[mp]
    return required | rank.engine | rank.client | own | {"param_shapes": []}


def _state_file(index: Index) -> dict[str, Any]:
    return {
        "group_options": [[group.options for group in groups] for groups in index.training.stage_groups],
        "scalars": {name: tensor.scalars for name, tensor in index.tensors.items() if tensor.scalars},
        "optimizer_state": index.training.optimizer_state,
        "extra_state": index.model.extra_state,
        "observed_options": get_deepspeed_info(index).inferred_options,
        "layer_files": get_deepspeed_info(index).layer_files,
        "module_versions": index.model.module_versions,
        "engine_keys": [list(rank.engine) for rank in index.training.ranks],
    }


def _description(index: Index) -> dict[str, Any]:
    plain = asdict(Placement())
    return {
        "source": {
            "producer": index.origin.producer,
            "deepspeed_version": get_deepspeed_info(index).version,
            "layout": asdict(index.layout),
            "precision": index.origin.precision,
            "optimizer": index.training.optimizer,
        },
        "rules_used": index.origin.rules_used,
        "tensors": (
            (
                name,
                {
                    "role": tensor.role,
                    "shape": _stored_shape(index, tensor),
                    "dtype": tensor.dtype,
                    "states": {state: _stored_dtype(tensor, state) for state in tensor.states},
                    "placement": {
                        key: value
                        for key, value in asdict(tensor.placement).items()
                        if key == "kind" or value != plain[key]
                    },
                    "stages": tensor.stages,
                },
            )
            for name, tensor in index.tensors.items()
        ),
        "aliases": index.model.aliases,
        "absent": index.model.absent,
        "frozen_excluded": index.model.frozen_excluded,
        "groups": [[group.names for group in groups] for groups in index.training.stage_groups],
        "model_files": len(index.training.ranks),
    }


def is_output(path: str) -> bool:
    """Whether it is a universal folder, ours or DeepSpeed's, unless a job has since saved into it."""
    if not source.is_folder(path):
        return False
    files, folders = listing = source.list_folder(path)
    if any(map(is_shard_file, files)):
        return False
    if manifest.is_in(listing):
        return "zero" in folders
    is_plain = set(folders) <= {"zero", "tmp"} and all(
        is_checkpoint_file(name) or name.startswith(".") for name in files
    )
    return is_plain and source.exists(os.path.join(path, manifest.OPTIMIZER_FILE))
