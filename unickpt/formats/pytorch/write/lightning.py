"""One file as Lightning's Trainer saves it."""

import os
from dataclasses import dataclass
from typing import Any

from unickpt.containers.torch_save import TorchSave
from unickpt.core.index import Index
from unickpt.core.scheduler import for_groups
from unickpt.errors import UnsupportedCheckpointError
from unickpt.formats.pytorch.names import INNER_NAME
from unickpt.formats.pytorch.optimizer_info import OptimizerInfo
from unickpt.formats.pytorch.write import state_dicts
from unickpt.formats.pytorch.write.state_dicts import ExportOptions
from unickpt.formats.pytorch.write.torch_file import model_state, optimizer_state
from unickpt.storage import source
from unickpt.transfer.plan import Plan
from unickpt.transforms.renaming import renamed, without_wrappers

SUFFIX = ".ckpt"
_VERSION, _OLDEST_OF_THIS_FORM = "pytorch-lightning_version", "2.0.0"
_WRAPPER = "_forward_module."  # of Lightning before 2.1


@dataclass(frozen=True)
class Options(ExportOptions):
    """The flags of --to lightning."""

    def destination(self, path: str, index: Index) -> str:
        is_plain_folder = source.is_folder(path) and not path.endswith(SUFFIX)  # DeepSpeed's folder ends so too
        return os.path.join(path, f"model{SUFFIX}") if is_plain_folder else path


def plan(index: Index, options: Options, path: str) -> Plan:
    index = renamed(without_wrappers(index), lambda name: name.removeprefix(_WRAPPER))
    notes, client = state_dicts.omissions(index), index.training.client_state
    steps = index.training.steps or index.optimizer_step or 0
    root: dict[Any, Any] = {_VERSION: _OLDEST_OF_THIS_FORM, "epoch": 0, "global_step": steps} | client
    root["state_dict"] = model_state(index, options.weight_dtype, options.exclude_frozen, notes)
    if index.state_names or index.optimizer_step is not None:
        root["optimizer_states"] = _optimizers(index)
        scheduler = for_groups(index, index.training.groups)
        root.setdefault("lr_schedulers", [] if scheduler is None else [scheduler])
        notes += state_dicts.unusable_schedule(index)
        if "loops" not in client:
            notes.append("Lightning did not save the source, so a Trainer that resumes from this counts steps from 0.")
    if len(index.training.ranks) > 1 or index.training.dp_clients:
        notes.append("Of the ranks' own client state, such as random state, only rank 0's is kept.")
    name = os.path.basename(path)
    advice = [f"To load it: YourModule.load_from_checkpoint({path!r})"]
    return Plan({name: TorchSave(root, INNER_NAME)}, single_file=name, advice=advice, notes=notes)


def _optimizers(index: Index) -> list[dict[str, Any]]:
    """One for each of the source's, in its order."""
    saved = sorted(index.detail(OptimizerInfo) or (), key=lambda each: [str(key).zfill(4) for key in each.root])
    if len(saved) < 2:
        return [optimizer_state(index)]
    if any(each.is_unnamed for each in saved):
        raise UnsupportedCheckpointError(
            f"{index.path}: only some of its optimizers can be named. --weights-only writes a file for "
            "load_from_checkpoint."
        )
    return [optimizer_state(index, each.groups) for each in saved]
