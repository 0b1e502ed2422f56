"""Megatron-Core's `torch_dist`: a DCP, and a state that all ranks have in common."""

import os
from dataclasses import replace
from typing import Any

from unickpt.containers import torch_load
from unickpt.core.index import Index
from unickpt.core.objects import as_count
from unickpt.errors import RESTORE, SALVAGE, DamagedCheckpointError, UnsupportedCheckpointError, interpreting, parsing
from unickpt.formats.megatron_core.read.assemble import assemble, with_train_state
from unickpt.formats.megatron_core.read.saved_optimizer import DistributedOptimizerState
from unickpt.formats.megatron_core.version import OWN_ITEM, VERSION
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.names import TRAINING_STATE
from unickpt.formats.pytorch.read import dcp
from unickpt.formats.pytorch.read.indexing import build_index
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.frameworks.huggingface.config import CONFIG
from unickpt.frameworks.megatron import dist_checkpoint as core
from unickpt.frameworks.megatron.run_config import TRANSFORMER_CONFIG, parse_args
from unickpt.storage import source


def read(path: str, options: ReadOptions) -> Index:
    saved, backend = dcp.read(path), os.path.join(path, core.BACKEND)
    if not source.exists(backend) and any("/shard_" in key for key in saved.dcp_items):
        lost = f"{backend}: is missing, and Megatron-Core does not load the folder without it. {RESTORE}"
        (saved.warnings if options.weights_only else saved.suspects).append(lost)
    elif not source.exists(backend) or not core.is_megatron_core(source.read_text(backend)):
        return build_index(path, saved, options)
    saved.producer = "Megatron-Core (torch_dist)"
    with interpreting(path, "a checkpoint of Megatron-Core"):
        common = read_common_state(path, saved)
        # Before verl saved its parts apart, its settings were beside this folder.
        home = os.path.dirname(path) if os.path.basename(path) == core.VERL_PART else path
        for file in () if "args" in common else (f"{path}/{core.RUN_CONFIG}", f"{home}/{TRANSFORMER_CONFIG}"):
            common |= read_settings_file(file, saved, options)
        index = assemble(path, saved, take_optimizer(saved, common), options, counts_samples=home == path)
    info, config = index.detail(core.CoreInfo), os.path.join(home, core.HUB_FOLDER, CONFIG)
    if info and "args" not in common and source.exists(config):
        return index.with_detail(replace(info, hub_config=config))
    return index


def take_optimizer(saved: StateDict, common: dict[Any, Any]) -> DistributedOptimizerState:
    """Leaves the model and the common state in `saved`."""
    optimizer = DistributedOptimizerState()
    optimizer.add_settings(common.get("optimizer"))
    model = {key: value for key, value in saved.tree.items() if not optimizer.takes(key, value)}
    if optimizer.is_stock:
        saved.tree, common = model, common | {"optimizer": optimizer.rest}
    if optimizer.chain:  # under its own keys it would be written with the gaps, and for one layout
        saved.dcp_items = {}
    saved.tree = common | saved.tree
    return optimizer


def read_settings_file(path: str, saved: StateDict, options: ReadOptions) -> dict[str, str]:
    """Its entry in the client state, if it exists."""
    if not source.exists(path):
        return {}
    saved.files += [] if path in saved.files else [path]
    try:
        parse_args(name := os.path.basename(path), text := source.read_text(path))
    except (ValueError, TypeError, RecursionError) as error:
        problem = f"{path}: does not hold the job's settings: {error}."
        if not options.salvage:
            raise DamagedCheckpointError(f"{problem} {RESTORE} {SALVAGE} takes the weights.") from None
        saved.warnings.append(problem)
        return {}
    return {name: text}


def read_common_state(path: str, saved: StateDict) -> dict[Any, Any]:
    beside = [file for name in core.SIDE_FILES if source.exists(file := os.path.join(path, name))]
    saved.side_files, saved.files = beside, saved.files + beside
    file, item = os.path.join(path, core.COMMON), saved.tree.pop(core.COMMON_ITEM, None)
    with parsing(file, "a state dict"):
        common = dict(item[0] if item and file not in saved.files else torch_load.load(file).root)
    if (file := os.path.join(path, core.TRAIN_STATE)) in saved.files:
        with parsing(file, "a state dict"):
            common = with_train_state(common, dict(torch_load.load(file).root))
    if own := saved.tree.pop(OWN_ITEM, None):
        if (as_count(own[0].get("version")) or 0) > VERSION:
            raise UnsupportedCheckpointError(f"{path}: was written by a later unickpt. Upgrade unickpt to read it.")
        common[TRAINING_STATE] = own[0]
    return common
