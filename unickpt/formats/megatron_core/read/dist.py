"""Megatron-Core's `torch_dist`: a DCP, and a state that all ranks have in common."""

import os
from typing import Any

from unickpt.containers import torch_load
from unickpt.core.index import Index
from unickpt.core.objects import as_count
from unickpt.errors import RESTORE, UnsupportedCheckpointError, interpreting, parsing
from unickpt.formats.megatron_core.read.assemble import assemble, with_train_state
from unickpt.formats.megatron_core.read.saved_optimizer import DistributedOptimizerState
from unickpt.formats.megatron_core.version import OWN_ITEM, VERSION
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.names import TRAINING_STATE
from unickpt.formats.pytorch.read import dcp
from unickpt.formats.pytorch.read.indexing import build_index
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.frameworks.megatron import dist_checkpoint as core
from unickpt.storage import source


def read(path: str, options: ReadOptions) -> Index:
    saved, backend = dcp.read(path), os.path.join(path, core.BACKEND)
    if not source.exists(backend) and any("/shard_" in key for key in saved.dcp_items):
        lost = f"{backend}: is missing, and Megatron-Core does not load the folder without it. {RESTORE}"
        (saved.warnings if options.weights_only else saved.suspects).append(lost)
    elif not source.exists(backend) or not core.is_megatron_core(source.read_text(backend)):
        return build_index(path, saved, options)
    saved.producer = "Megatron-Core (torch_dist)"
    saved.side_files = [file for name in core.SIDE_FILES if source.exists(file := os.path.join(path, name))]
    saved.files += saved.side_files
    with interpreting(path, "a checkpoint of Megatron-Core"):
        common, optimizer = _common_state(path, saved), DistributedOptimizerState()
        optimizer.add_settings(common.get("optimizer"))
        model = {key: value for key, value in saved.tree.items() if not optimizer.takes(key, value)}
        if optimizer.is_stock:
            saved.tree, common = model, common | {"optimizer": optimizer.rest}
        if optimizer.chain:  # under its own keys it would be written with the gaps, and for one layout
            saved.dcp_items = {}
        saved.tree = common | saved.tree
        return assemble(path, saved, optimizer, options)


def _common_state(path: str, saved: StateDict) -> dict[Any, Any]:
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
