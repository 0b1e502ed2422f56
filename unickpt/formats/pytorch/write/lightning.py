"""One file as Lightning's Trainer saves it."""

import os
from dataclasses import dataclass
from typing import Any

from unickpt.containers.torch_save import TorchSave
from unickpt.core.edits import rename_tensors, without_wrappers
from unickpt.core.index import Index
from unickpt.core.report import SMALL_ITEMS, Item, Report
from unickpt.errors import UnsupportedCheckpointError
from unickpt.formats.pytorch.details import OptimizerInfo
from unickpt.formats.pytorch.names import INNER_NAME, TRAINING_STATE
from unickpt.formats.pytorch.write import state_dicts
from unickpt.formats.pytorch.write.state_dicts import ExportOptions
from unickpt.formats.pytorch.write.torch_file import plan_model_state, plan_optimizer_state
from unickpt.frameworks.deepspeed.loss_scaler import to_grad_scaler
from unickpt.storage import source
from unickpt.training.moving_average import with_average_first
from unickpt.training.scheduler import adapt_to_groups
from unickpt.transfer.plan import Plan

SUFFIX = ".ckpt"
_VERSION, _OLDEST_OF_THIS_FORM = "pytorch-lightning_version", "2.0.0"
_BEFORE_LOOPS = "1.5.0"  # from such a file Lightning itself sets up its loops at `global_step`
_WRAPPER = "_forward_module."  # of Lightning before 2.1


@dataclass(frozen=True)
class Options(ExportOptions):
    """The flags of --to lightning."""

    def destination(self, path: str, index: Index) -> str:
        is_plain_folder = source.is_folder(path) and not path.endswith(SUFFIX)  # DeepSpeed's folder ends so too
        return os.path.join(path, f"model{SUFFIX}") if is_plain_folder else path


def plan(index: Index, options: Options, path: str) -> Plan:
    index = rename_tensors(without_wrappers(index), lambda name: name.removeprefix(_WRAPPER))
    report, client = Report(), index.training.client_state
    version = _OLDEST_OF_THIS_FORM if "loops" in client else _BEFORE_LOOPS
    root: dict[Any, Any] = {_VERSION: version, "epoch": 0, "global_step": index.progress.step} | client
    root["state_dict"] = plan_model_state(index, options.weight_dtype, options.exclude_frozen, report)
    own = state_dicts.collect_training_state(index, options.weight_dtype)
    root[TRAINING_STATE] = {key: own[key] for key in ("roles", "aliases", "dtypes", "precision")}  # all plain data
    holds: set[Item] = state_dicts.list_shown_items(index) | {"step", "client state", "extra state"}
    if index.state_names or index.optimizer_step is not None:
        root["optimizer_states"] = _optimizers(index)
        scheduler = state_dicts.add_position(index, adapt_to_groups(index, index.training.groups))
        root.setdefault("lr_schedulers", [] if scheduler is None else [scheduler])
        holds |= {"optimizer step", "schedule"}
        if scaler := to_grad_scaler(index):
            root.setdefault("MixedPrecision", scaler)
        holds.add("loss scale")
    for item in sorted(SMALL_ITEMS - holds):
        report.omit(item, "no place", "Lightning's file holds none")
    state_dicts.note_other_ranks(index, report)
    name = os.path.basename(path)
    return Plan(
        {name: TorchSave(with_average_first(root), INNER_NAME)},
        single_file=name,
        advice=[f"To load it: YourModule.load_from_checkpoint({path!r})"],
        notes=report.notes,
        holds=holds,
        omissions=report.omissions,
    )


def _optimizers(index: Index) -> list[dict[str, Any]]:
    """One for each of the source's, in its order."""
    saved = sorted(index.detail(OptimizerInfo) or (), key=lambda each: [str(key).zfill(4) for key in each.root])
    if len(saved) < 2:
        return [plan_optimizer_state(index)]
    if any(each.is_unnamed for each in saved):
        raise UnsupportedCheckpointError(
            f"{index.path}: only some of its optimizers can be named. --weights-only writes a file for "
            "load_from_checkpoint."
        )
    return [plan_optimizer_state(index, each.groups) for each in saved]
