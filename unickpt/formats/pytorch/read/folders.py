"""How PyTorch, OLMo and Hugging Face lay their files out in a folder."""

import os
import re
from typing import Any

from unickpt.containers import safetensors
from unickpt.containers.rebuild import LowBitStateError
from unickpt.core import limits
from unickpt.core.index import Index
from unickpt.errors import SALVAGE, AmbiguousCheckpointError, UnsupportedCheckpointError, listed, parsing
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.names import (
    DCP_MODELS,
    INDEX_SUFFIX,
    MODEL_FILES,
    OPTIMIZER_FILES,
    find_series,
    holds_weights,
    is_safetensors,
)
from unickpt.formats.pytorch.read import dcp, exports, flat_optimizer, olmo, rank_files, rank_safetensors, single_files
from unickpt.formats.pytorch.read.indexing import build_index
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.frameworks.huggingface.config import read_json
from unickpt.frameworks.huggingface.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, list_named_adapters, to_parameter_name
from unickpt.frameworks.huggingface.trainer_folder import SCHEDULERS, TRAINER_STATE, read_trainer_step
from unickpt.storage import source

_OLMO_CONFIG = "config.yaml"
_DCP_OPTIMIZER = "optimizer_0"
_FSDP_MODEL, _FSDP_OPTIMIZER = "pytorch_model_fsdp.bin", "optimizer.bin"
_OF_LIGHTNING = "meta.pt"  # all but the model and the optimizers, beside a sharded save
_TRAINERS = ("train.pt", "other.pt", _OF_LIGHTNING)
_SCALER = "scaler.pt"
_OF_THE_TRAINER = (TRAINER_STATE, *SCHEDULERS, _SCALER)
_WORLD_SIZE = re.compile(r"_world_size_([0-9]{1,6})_")


def read_file(path: str, options: ReadOptions) -> Index:
    saved = single_files.read(path)
    exports.add_optimizer_file(path, saved)
    return build_index(path, saved, options)


def read_dcp(path: str, options: ReadOptions) -> Index:
    if source.exists(os.path.join(path, _OF_LIGHTNING)):
        return _with_trainer_state(path, dcp.read(path), options)
    return build_index(path, dcp.read(path), options)


def read_dcp_inside(path: str, options: ReadOptions) -> Index:
    folders = source.list_folder(path).folders
    saved = dcp.read(os.path.join(path, next(filter(folders.__contains__, DCP_MODELS), DCP_MODELS[0])))
    if _DCP_OPTIMIZER in folders:
        optimizer = dcp.read(os.path.join(path, _DCP_OPTIMIZER))
        saved.tree |= saved.take_files_of(optimizer)
        saved.dcp_items |= optimizer.dcp_items
        for rank, state in optimizer.rank_states.items():
            saved.rank_states.setdefault(rank, {}).update(state)
    return _with_trainer_state(path, saved, options)


def read_rank_files(path: str, options: ReadOptions) -> Index:
    series = _without_torn_world_sizes(find_series(source.list_folder(path).files))
    models = list(filter(holds_weights, series))
    if len(models) > 1:
        raise AmbiguousCheckpointError(
            f"{path}: holds several sets of ranks' files: {listed([f'{prefix}rank*' for prefix in models])}. Move all "
            "but one away."
        )
    saved = rank_files.read(path, models[0])
    for prefix in sorted(series.keys() - {models[0]}):
        try:
            other = rank_files.read(path, prefix)
        except UnsupportedCheckpointError as error:
            if "optim" not in prefix:
                raise
            if options.weights_only:
                continue
            raise LowBitStateError(*error.problems, f"That is the optimizer's. {SALVAGE} takes the weights.") from None
        key = "optim" if "optim" in prefix else re.sub(r"(_world_size_[0-9]+)?[_-]$", "", prefix)
        with parsing(other.files[0], "an optimizer's state"):
            if key == "optim" and (flat := flat_optimizer.find(saved.tree, other)):
                other.tree, other.rank_states = flat.named(other.tree), {}
        saved.tree[key] = saved.take_files_of(other)
        saved.not_model.add(key)
        for rank, state in other.rank_states.items():
            saved.rank_states.setdefault(rank, {})[key] = state
    return _with_trainer_state(path, saved, options)


def _without_torn_world_sizes(series: dict[str, dict[int, str]]) -> dict[str, dict[int, str]]:
    """verl's names have the world size, so a job does not overwrite what a killed one of another size began."""
    sizes = {prefix: int(match[1]) for prefix in series if (match := _WORLD_SIZE.search(prefix))}
    kinds = {_WORLD_SIZE.sub("_world_size_{}_", prefix) for prefix in sizes}
    whole = {size for size in sizes.values() if all(len(series.get(kind.format(size), ())) == size for kind in kinds)}
    return {prefix: files for prefix, files in series.items() if len(whole) != 1 or sizes.get(prefix, *whole) in whole}


def read_flat_parameters(path: str, options: ReadOptions) -> Index:
    size = re.search(r"world_size:\s*([0-9]{1,6})", source.read_text(os.path.join(path, "metadata.yaml")))
    return _with_trainer_state(path, olmo.read(path, int(size[1]) if size else 0), options)


def read_model_file(path: str, options: ReadOptions) -> Index:
    files = source.list_folder(path).files
    # The Trainer's model.safetensors has the hub's names, which for experts are not those in the optimizer.
    is_fsdp = not options.weights_only and {_FSDP_MODEL, _FSDP_OPTIMIZER} <= set(files)
    saved = _read_model(path, [_FSDP_MODEL] if is_fsdp else files)
    exports.add_optimizer_file(saved.files[0], saved)
    if options.with_named_adapters and ADAPTER_WEIGHTS in files:
        _add_named_adapters(path, saved)
    if name := next((name for name in OPTIMIZER_FILES if name in files), None):
        optimizer = saved.take_files_of(single_files.read(os.path.join(path, name)))
        saved.tree = {"model": saved.tree, "optim": optimizer}
        saved.not_model.add("optim")
    elif any(name in files for name in (*_TRAINERS, *_OF_THE_TRAINER)):
        saved.tree = {"model": saved.tree}
    return _with_trainer_state(path, saved, options)


def _add_named_adapters(folder: str, saved: StateDict) -> None:
    """PEFT saves each adapter but the default one in a folder of its own, under keys that lack its name."""
    for name in list_named_adapters(folder):
        config = read_json(f"{folder}/{name}/{ADAPTER_CONFIG}")
        tensors = saved.take_files_of(single_files.read(f"{folder}/{name}/{ADAPTER_WEIGHTS}"))
        saved.tree = {to_parameter_name(key, name, config): value for key, value in tensors.items()} | saved.tree


def _read_model(folder: str, files: list[str]) -> StateDict:
    if name := next((name for name in MODEL_FILES if name in files), None):
        return single_files.read(os.path.join(folder, name))
    names = [name for name in files if name.endswith(f"{safetensors.SUFFIX}{INDEX_SUFFIX}")]
    names = names or [name for name in files if is_safetensors(name) and name not in OPTIMIZER_FILES]
    if names and all(map(rank_safetensors.RANK_PART.fullmatch, names)):
        return rank_safetensors.read(folder, names)
    numbered = [match for match in map(single_files.NUMBERED.fullmatch, names) if match]
    if len(numbered) == len(names) and len({(match[1], match[3]) for match in numbered}) == 1:
        stem, first, count = numbered[0].groups()
        limits.check(folder, "the number of its shards", int(count), limits.RANKS)
        shards = [f"{stem}-{at:0{len(first)}}-of-{count}{safetensors.SUFFIX}" for at in range(1, int(count) + 1)]
        return single_files.read_shards(folder, shards)
    if len(names) != 1:
        raise AmbiguousCheckpointError(f"{folder}: holds no one model ({listed(names or files)}). Name a file.")
    return single_files.read(os.path.join(folder, names[0]))


def _with_trainer_state(folder: str, saved: StateDict, options: ReadOptions) -> Index:
    listing = source.list_folder(folder)
    if _OLMO_CONFIG in listing.files and "d_model:" in source.read_text(os.path.join(folder, _OLMO_CONFIG)):
        saved.producer = f"OLMo ({saved.producer})"
    states: list[Any] = []
    if "train" in listing.folders:
        paths = rank_files.list_rank_paths(os.path.join(folder, "train"))
        states = list(rank_files.open_ranks(paths, saved))
    elif name := next((name for name in _TRAINERS if name in listing.files), None):
        states = [saved.open(os.path.join(folder, name)).root]
    elif any(name in listing.files for name in _OF_THE_TRAINER):
        states = [_read_hf_trainer(folder, listing.files, saved)]
    with parsing(saved.files[-1], "a trainer's state"):
        for rank, state in enumerate(states):
            if rank:
                own, first = ({(key,): value for key, value in each.items()} for each in (state, states[0]))
                saved.suspects += rank_files.list_disagreements(paths[rank], own, paths[0], first)
                saved.rank_states.setdefault(rank, {}).update(state)
            else:
                saved.not_model |= dict(state).keys() - saved.tree.keys()
                saved.tree, saved.counter_path = dict(state) | saved.tree, saved.files[-len(states)]
    return build_index(folder, saved, options)


def _read_hf_trainer(folder: str, files: list[str], saved: StateDict) -> dict[str, Any]:
    """The step, the scheduler and the loss scale. The Trainer and accelerate read the rest themselves."""
    name = next((name for name in SCHEDULERS if name in files), None)
    state = {"lr_scheduler": saved.open(os.path.join(folder, name)).root} if name else {}
    if _SCALER in files:
        state["scaler"] = saved.open(os.path.join(folder, _SCALER)).root
    if TRAINER_STATE not in files:
        return state
    saved.files.append(os.path.join(folder, TRAINER_STATE))
    return state | {"global_step": read_trainer_step(saved.files[-1])}
