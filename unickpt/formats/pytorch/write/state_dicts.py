"""The index as PyTorch's state dicts, in whole tensors without vocabulary padding."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from unickpt.core.details import NeverRounded
from unickpt.core.dtypes import FLOATS, itemsize
from unickpt.core.index import Framework, Index
from unickpt.core.objects import StoredTensor, as_count, copy_value, fields
from unickpt.core.optimizer_state import STEP
from unickpt.core.report import Item, Report
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.core.view import View
from unickpt.errors import UnsupportedCheckpointError, UsageError, listed
from unickpt.formats.options import WriteOptions
from unickpt.frameworks.deepspeed.group_order import list_groups_in_job_order
from unickpt.frameworks.transformer_engine.merging import reshard_state
from unickpt.training.scheduler import make_position_state

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_OF_4_BITS = ".quant_state.bitsandbytes__"
_SCALE = re.compile(r"(?i)scal(e|ing)|(^|_)(absmax|amax|zeros?|offsets?|scb|quant_map)(_|$)")


@dataclass(frozen=True)
class ExportOptions(WriteOptions):
    """The flags of every format here."""

    dtype: str | None = None
    exclude_frozen: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in (None, *DTYPES, *DTYPES.values()):
            raise UsageError(f"{self.dtype!r} is not a type for the weights. Choose one of: {', '.join(DTYPES)}.")

    @property
    def weight_dtype(self) -> str | None:
        return self.dtype and DTYPES.get(self.dtype, self.dtype)


def choose_weight_dtypes(index: Index, dtype: str | None) -> dict[str, str]:
    """Each weight's type in the export: by default as it was stored, which for scales it always is."""
    marked = (name.partition(_OF_4_BITS)[0] for name, tensor in index.tensors.items() if is_quantised(tensor))
    quantised = {name.rpartition(".")[0] for name in marked}

    def is_cast(tensor: Tensor) -> bool:
        module, _, key = tensor.name.rpartition(".")
        may_be_scale = (module in quantised and not key.endswith("bias")) or (quantised and _SCALE.search(key))
        return tensor.weight.dtype in FLOATS and not may_be_scale

    precise = index.detail(NeverRounded) or NeverRounded()
    return {
        name: ("float32" if name in precise else dtype) if dtype and is_cast(tensor) else tensor.weight.dtype
        for name, tensor in index.tensors.items()
    }


def is_quantised(tensor: Tensor) -> bool:
    """Each scheme has its own names. Masks and tables of indices are the other matrices of integers."""
    if _OF_4_BITS in tensor.name:  # it stands for codes that may be packed into floats
        return True
    dtype = tensor.weight.dtype
    is_codes = "int" in dtype and dtype != "int64" and len(tensor.shape) > 1
    return dtype.startswith("float8") or (is_codes and not tensor.name.endswith(("bias", "mask", "ids", "index")))


def collect_training_state(index: Index, dtype: str | None) -> dict[str, Any]:
    """What a state dict has no place for. `read.exports` reads it."""
    return {
        "engine": dict(index.training.rank().engine),
        "client": index.training.client_state,
        "optimizer_state": index.training.optimizer_state,
        "roles": {name: tensor.role for name, tensor in index.tensors.items() if tensor.role != "trained"},
        "aliases": index.model.aliases,
        "job_names": index.model.job_names,
        "dtypes": {} if dtype else {name: t.dtype for name, t in index.tensors.items() if t.dtype != t.weight.dtype},
        "precision": dtype or index.origin.precision,
        "module_versions": index.model.module_versions,
        "absent": index.model.absent,
        "frozen_excluded": index.model.frozen_excluded,
        "group_steps": [_own_step(index, group) for group in index.training.groups],
    }


def _own_step(index: Index, group: Group) -> Any:
    is_in_states = any(STEP in index.tensors[name].scalars for name in group.names if name in index.tensors)
    return None if is_in_states else group.options.get(STEP)


def list_weights(index: Index) -> dict[str, Tensor]:
    """The tensors under all their names."""
    tensors = index.tensors
    return {**tensors} | {alias: tensors[name] for alias, name in index.model.aliases.items() if name in tensors}


def select_weights(index: Index, exclude_frozen: bool, report: Report) -> dict[str, Tensor]:
    """The tensors to export, under all their names."""
    if padded := [name for name, tensor in index.tensors.items() if tensor.shape != tensor.weight.shape]:
        report.note(f"The rows that pad the vocabulary are left out ({listed(padded, 3)}).")
    is_rounded = any(itemsize(tensor.weight.dtype) == 2 for tensor in index.model.with_role("trained"))
    if is_rounded and index.origin.framework is Framework.DEEPSPEED:
        report.note("These are the model's 16-bit weights: no fp32 masters could be read.")
    if index.model.absent or index.model.frozen_excluded:
        report.note("The source was saved without its frozen parameters, so load these from the base model.")
    if not exclude_frozen:
        return list_weights(index)
    report.omit_tensors(index.model.with_role("frozen"), "asked", "--exclude-frozen")
    return {name: tensor for name, tensor in list_weights(index).items() if tensor.role != "frozen"}


def list_shown_items(index: Index) -> set[Item]:
    """The small items that the exported weights hold by themselves."""
    size = index.vocab_size
    return {"vocabulary size"} if size and any(t.shape[:1] == (size,) for t in index.tensors.values()) else set()


def join_extra_state(index: Index) -> dict[str, Any]:
    joined = {name: reshard_state(values, 0, 1, index.path) for name, values in index.model.extra_state.items()}
    if partial := [name for name, (_, is_whole) in joined.items() if not is_whole]:
        raise UnsupportedCheckpointError(
            f"{index.path}: its TP ranks saved different extra state ({listed(partial, 3)}), and this format has a "
            "place for only one. --extra-state drop leaves it out, and --to universal keeps each rank's."
        )
    values = {name: value for name, (value, _) in joined.items()}
    return values | {alias: values[name] for alias, name in index.model.aliases.items() if name in values}


def note_other_ranks(index: Index, report: Report) -> None:
    if index.training.client_state and (len(index.training.ranks) > 1 or index.training.dp_clients):
        report.note("Of the ranks' own client state, such as random state, only rank 0's is kept.")


def collect_optimizer_states(index: Index) -> dict[str, dict[str, View | Any]]:
    """Each parameter's state, with its step in a tensor, as torch's optimizers have it."""
    states, steps = {}, index.steps
    for tensor in index.model.with_role("trained"):
        own: dict[str, Any] = {state: tensor.unpadded(state) for state in tensor.states if state != tensor.weight_state}
        own |= {key: copy_value(value) for key, value in tensor.scalars.items()}
        if own and (step := steps.get(tensor.name)) is not None:
            own[STEP] = own[STEP] if isinstance(own.get(STEP), StoredTensor) else StoredTensor.of(np.float32(step))
        if own:
            states[tensor.name] = own
    return states


def collect_param_groups(index: Index) -> list[dict[str, Any]]:
    """The groups, with the parameters' names under "params". apex and Transformer Engine count their step here."""
    return [
        {key: value for key, value in group.options.items() if key != "moe"} | {"params": group.names}
        for group in list_groups_in_job_order(index)
    ]


def require_settings(index: Index) -> None:
    """torch's load replaces the job's groups by the saved ones, so these have to be whole."""
    if index.origin.framework is Framework.DEEPSPEED and any(
        "lr" not in each.options for each in index.training.groups
    ):
        raise UnsupportedCheckpointError(
            f"{index.path}: lacks the groups' hyperparameters, as an elastic checkpoint does, and torch's optimizers "
            "need them. unickpt.load resumes it with the job's own, and --weights-only leaves the optimizer out."
        )


def add_position(index: Index, scheduler: Any) -> Any:
    """DeepSpeed's or Megatron's scheduler state, with the keys without which one of torch's would stay at step 0."""
    own = fields(scheduler)
    if own.keys().isdisjoint(("last_batch_iteration", "lr_decay_style")) or "last_epoch" in own:
        return scheduler
    last = as_count(own.get("last_batch_iteration"))
    return make_position_state(index.progress.step if last is None else last + 1, len(index.training.groups)) | own
