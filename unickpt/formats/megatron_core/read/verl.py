"""A folder of verl's Megatron back end, which saves the model, the optimizer and the random states apart."""

import os
import re
from dataclasses import replace
from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import as_count
from unickpt.core.report import Issue, Report
from unickpt.core.view import View
from unickpt.errors import (
    RESTORE,
    SALVAGE,
    DamagedCheckpointError,
    ModelMismatchError,
    UnsupportedCheckpointError,
    UsageError,
    as_problem,
    interpreting,
)
from unickpt.formats.megatron_core.read import dist
from unickpt.formats.megatron_core.read.assemble import assemble
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.read import dcp, folders
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.frameworks.huggingface.config import CONFIG, read_json
from unickpt.frameworks.megatron.dist_checkpoint import VERL_MANIFEST, VERL_PART, CoreInfo
from unickpt.frameworks.megatron.run_config import TRANSFORMER_CONFIG
from unickpt.models import core_names, huggingface, megatron
from unickpt.models.canonical import read_config
from unickpt.models.core_keys import list_spellings
from unickpt.models.core_layers import choose_layers, detect_layers
from unickpt.models.family_loading import load_families
from unickpt.models.schemes import EMBEDDING
from unickpt.storage import source

_WRAPPER = re.compile(r"^(optimizer\.state\.\w+\.)?(?:module\.)+")
_STATE = "optimizer.state.exp_avg."


def read(path: str, options: ReadOptions) -> Index:
    manifest, hub = read_json(os.path.join(path, VERL_MANIFEST)), os.path.join(path, "model", "huggingface")
    saved = StateDict("dcp", "verl (Megatron-Core)", files=[os.path.join(path, VERL_MANIFEST)])
    with interpreting(path, "a checkpoint of verl"):
        common: dict[Any, Any] = {}
        parts = [name for name in ("model", "optimizer", "extra") if source.is_folder(f"{path}/{name}/{VERL_PART}")]
        if "optimizer" in manifest.get("save_contents", ()) and "optimizer" not in parts and not options.weights_only:
            raise DamagedCheckpointError(f"{path}/optimizer: is missing. {RESTORE} {SALVAGE} takes the weights.")
        for folder in (os.path.join(path, name, VERL_PART) for name in parts):
            part = dcp.read(folder)
            common |= dist.read_common_state(folder, part)
            saved.tree |= {_WRAPPER.sub(r"\1", key): value for key, value in saved.take_files_of(part).items()}
        common = {"opt_param_scheduler" if key == "lr_scheduler" else key: value for key, value in common.items()}
        common |= dist.read_settings_file(os.path.join(path, TRANSFORMER_CONFIG), saved, options)
        common |= {"iteration": step} if (step := as_count(manifest.get("global_step"))) is not None else {}
        if is_translated := "model" not in parts:
            weights = _read_hub_files(path, hub, options)
            if "optimizer" not in parts:
                return weights
            try:
                saved.tree |= _under_megatrons_keys(weights, list(saved.tree))
            except (ModelMismatchError, UnsupportedCheckpointError, UsageError) as error:
                return _without_optimizer(weights, path, as_problem(error.problems[0]).cause, options)
            saved.files, saved.checks = (
                [*saved.files, *weights.origin.files],
                saved.checks | dict(weights.origin.checks),
            )
        elif EMBEDDING not in saved.tree and source.is_folder(hub):
            raise UnsupportedCheckpointError(f"{path}: has only adapters as Megatron's shards. Give {hub}.")
        optimizer = dist.take_optimizer(saved, common)
        index = assemble(path, saved, optimizer, options, has_shards=not is_translated, counts_samples=False)
    info, config = index.detail(CoreInfo), os.path.join(hub, CONFIG)
    return index.with_detail(replace(info, hub_config=config)) if info and source.exists(config) else index


def _read_hub_files(path: str, hub: str, options: ReadOptions) -> Index:
    if not source.exists(os.path.join(hub, CONFIG)):
        raise DamagedCheckpointError(f"{path}: has neither model/{VERL_PART} nor model/huggingface/{CONFIG}. {RESTORE}")
    return folders.read_model_file(hub, options)


def _under_megatrons_keys(weights: Index, keys: list[str]) -> dict[str, View]:
    """By default verl saves the model for transformers alone. Its optimizer has Megatron's tensors all the same."""
    config = read_config(os.path.join(weights.path, CONFIG))
    common = huggingface.from_hf(weights, load_families(), config, None, Report())
    named = {key.removeprefix(_STATE) for key in keys if key.startswith(_STATE)}
    layers = detect_layers(named) if named else choose_layers(common.settings, {})
    index = megatron.with_order(common, "interleaved")
    index = core_names.to_core(index, common.catalog, layers, common.settings["num_layers"])
    return {
        next(filter(named.__contains__, list_spellings(key, common.catalog)), key): replace(
            each.weight, dtype=each.dtype
        )
        for key, each in index.tensors.items()
    }


def _without_optimizer(weights: Index, path: str, cause: str, options: ReadOptions) -> Index:
    problem = f"{path}: its optimizer cannot be matched with the model's files. {cause}"
    if options.weights_only:
        return weights.with_issues(Issue.each("warning", [f"{problem} The weights are the saved ones, not masters."]))
    return weights.with_issues([Issue.unusable(UnsupportedCheckpointError(f"{problem} {SALVAGE} takes the weights."))])
