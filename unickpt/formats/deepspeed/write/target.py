"""The layout and the options of the job that is going to load the output."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from unickpt.core import limits
from unickpt.core.index import Index
from unickpt.core.layout import Layout
from unickpt.core.objects import fields
from unickpt.errors import UnsupportedCheckpointError, UsageError, cannot_reshape
from unickpt.frameworks.deepspeed.config import (
    PRECISIONS,
    compute_global_batch_size,
    describe_batch_change,
    get_precision,
    get_saved_config,
    get_zero_options,
    is_offloaded,
)
from unickpt.frameworks.deepspeed.experts import parse_expert_name
from unickpt.frameworks.deepspeed.info import Wrapper, get_deepspeed_info, is_pipeline
from unickpt.frameworks.deepspeed.names import parse_layer

_DEFAULT_SUB_GROUP = 10**9
_SHAPING_OPTIONS = ("round_robin_gradients", "parameter_alignment", "sub_group_size")
_FIRST_WITHOUT_STAGE0_SHARDS = (0, 17)


@dataclass(frozen=True)
class ReshapeOptions:
    """What the user gave. The rest stays as in the source."""

    dp: int | None = None
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    zero_stage: int | None = None
    config: dict[str, Any] | None = None
    padded_vocab_size: int | None = None
    pp_cuts: Sequence[int] | None = None
    has_optimizer: bool = True  # else only the model's files are written

    def __post_init__(self) -> None:
        for name in ("dp", "tp", "pp", "ep", "padded_vocab_size"):
            value = getattr(self, name)
            if value is not None and not (
                type(value) is int and 1 <= value <= (limits.RANKS if len(name) == 2 else 2**31)
            ):
                raise UsageError(f"--{name.replace('_', '-')} must be a whole number from 1 up, not {value!r}.")
        if self.zero_stage not in (None, 1, 2, 3):
            raise UsageError(f"--zero-stage must be 1, 2 or 3, not {self.zero_stage!r}.")
        cuts = () if self.pp_cuts is None else self.pp_cuts
        if not isinstance(cuts, Sequence) or not all(type(cut) is int and 0 <= cut <= limits.TENSORS for cut in cuts):
            raise UsageError(f"--pp-cuts must be a list of layer numbers, not {cuts!r}.")


@dataclass
class ZeroTarget:
    """Everything about the new job that shapes its files."""

    wanted: ReshapeOptions
    layout: Layout
    config: Any  # to be recorded
    precision: str
    is_bf16_optimizer: bool
    round_robin: bool
    aligned: bool
    elastic: bool
    sub_group_size: int
    experts_data_first: bool
    notes: list[str] = field(default_factory=list)

    @property
    def is_stage3(self) -> bool:
        return self.layout.zero_stage == 3


def resolve(index: Index, wanted: ReshapeOptions) -> ZeroTarget:
    if not wanted.has_optimizer:
        return _without_optimizer(index, wanted)
    config = get_saved_config(index) if wanted.config is None else _complete_config(wanted.config, index)
    zero = get_zero_options(index) if wanted.config is None else fields(config.get("zero_optimization"))
    layout = _layout(index, wanted, config, zero)
    _check_supported(index, layout, zero, wanted.config is not None)
    _check_experts(index, layout, config)
    precision = index.origin.precision if wanted.config is None else get_precision(config)
    is_bf16 = _uses_bf16_optimizer(index, layout, config, precision)
    is_stage2 = layout.zero_stage != 3 and not is_bf16
    if is_stage2 and wanted.config is None and zero.get("round_robin_gradients", False) is None:
        _require_one_order(index, layout)
    target = ZeroTarget(
        wanted=wanted,
        layout=layout,
        config=_record_layout(config, layout) if config else index.training.value("ds_config"),
        precision=precision,
        is_bf16_optimizer=is_bf16,
        round_robin=is_stage2 and bool(zero.get("round_robin_gradients")),
        aligned=is_stage2 and bool(zero.get("parameter_alignment")),
        elastic=is_stage2 and bool(zero.get("elastic_checkpoint")),
        sub_group_size=int(float(zero.get("sub_group_size") or _DEFAULT_SUB_GROUP)),
        experts_data_first=bool(config.get("use_data_before_expert_parallelism")),
    )
    if wanted.config is not None and wanted.zero_stage is None and "stage" not in zero:
        target.notes.append(f"Assumed ZeRO-{layout.zero_stage}, as in the source: --ds-config names no stage.")
    if precision != index.origin.precision:
        target.notes.append(
            f"The precision changes from {index.origin.precision} to {precision}, as --ds-config has it."
        )
    target.notes += [_assumptions(index, target), *_batch_notes(index, layout, config, wanted.config is not None)]
    return target


def _without_optimizer(index: Index, wanted: ReshapeOptions) -> ZeroTarget:
    """The files of an engine that has none, which any DP and any stage below 3 load."""
    config = {} if wanted.config is None else _complete_config(wanted.config, index)
    layout = _layout(index, wanted, config, fields(config.get("zero_optimization")))
    if 3 in (wanted.zero_stage, fields(config.get("zero_optimization")).get("stage")):
        raise UsageError("ZeRO-3 keeps the weights in its optimizer's shards. Load them with `python -m unickpt.run`.")
    if index.state_names:  # --weights-only reads none
        raise UnsupportedCheckpointError(
            f"{index.path}: has optimizer state, but does not say which group each parameter is in, so no ZeRO shards "
            "can be written. --weights-only leaves the optimizer out."
        )
    layout = replace(layout, dp=wanted.dp or layout.ep, zero_stage=0)
    _check_pipeline(index, layout)
    _check_experts(index, layout, config)
    precision = index.origin.precision if wanted.config is None else get_precision(config)
    return ZeroTarget(
        wanted=wanted,
        layout=layout,
        config=None,
        precision=precision,
        is_bf16_optimizer=False,
        round_robin=False,
        aligned=False,
        elastic=False,
        sub_group_size=_DEFAULT_SUB_GROUP,
        experts_data_first=False,
    )


def _complete_config(given: dict[str, Any], index: Index) -> dict[str, Any]:
    """The source's precision holds where it is "auto", or left out of what is only a part of a configuration."""
    config: dict[str, Any] = _without_auto(given, get_saved_config(index))
    switches = {key: fields(given.get(key)).get("enabled") for key in PRECISIONS if key in given}
    automatic = [key for key, value in switches.items() if value == "auto"]
    is_part = not switches and given.keys().isdisjoint(("train_batch_size", "train_micro_batch_size_per_gpu"))
    for key in ["fp16", "bf16"] if is_part else automatic:
        is_on = PRECISIONS[key] == index.origin.precision and True not in switches.values()
        config[key] = fields(config.get(key)) | {"enabled": is_on}
    _check_options(config)
    return config


def _check_options(config: dict[str, Any]) -> None:
    """DeepSpeed reads "false" as off, where Python would take it for on."""
    zero = config.get("zero_optimization", {})
    if not isinstance(zero, dict):
        raise UsageError(f"--ds-config: zero_optimization must be an object, not {zero!r}.")
    switches = {key: zero.get(key) for key in ("round_robin_gradients", "parameter_alignment", "elastic_checkpoint")}
    for key, value in (
        switches | {f"{key}.enabled": fields(config.get(key)).get("enabled") for key in PRECISIONS}
    ).items():
        if value not in (None, False, True):
            raise UsageError(f"--ds-config: {key} must be true or false, not {value!r}.")
    for key, least in (("stage", 0), ("sub_group_size", 1), ("mics_shard_size", -1)):
        if type(value := zero.get(key, least)) not in (int, float) or not least <= value < 2**63:
            raise UsageError(f"--ds-config: {key} must be a number from {least} up, not {value!r}.")


def _without_auto(config: Any, recorded: Any) -> Any:
    """The Trainer fills in "auto", and what it chose was recorded."""
    if not isinstance(config, dict):
        return recorded if config == "auto" else config
    filled = {key: _without_auto(value, fields(recorded).get(key)) for key, value in config.items()}
    return {key: value for key, value in filled.items() if value is not None}


def _layout(index: Index, wanted: ReshapeOptions, config: dict[str, Any], zero: dict[str, Any]) -> Layout:
    source, given = index.layout, {"tp": wanted.tp, "zero_stage": wanted.zero_stage}
    if wanted.config is not None:
        autotp = fields(config.get("tensor_parallel")).get("autotp_size") or None
        for key, value in {"zero_stage": zero.get("stage"), "tp": autotp}.items():
            if value is not None and (type(value) is not int or value < 0):
                raise UsageError(
                    f"--ds-config: the value for --{key.replace('_', '-')}, {value!r}, is not a whole number."
                )
            if value is not None and given[key] not in (None, value):
                raise UsageError(f"--{key.replace('_', '-')} is {given[key]}, but --ds-config says {value!r}.")
            given[key] = value if given[key] is None else given[key]
    changes = given | {"dp": wanted.dp, "pp": wanted.pp or _stages_in(wanted.pp_cuts), "ep": wanted.ep}
    layout = replace(source, **{key: value for key, value in changes.items() if value is not None})
    if layout.tp * layout.pp * layout.dp > limits.RANKS:
        raise UsageError(f"{layout} has more than {limits.RANKS:,} ranks.")
    return layout


def _stages_in(cuts: Sequence[int] | None) -> int | None:
    """Without --pp, only cuts that do not begin with 0 leave no doubt about their number."""
    return len(cuts) + 1 if cuts and cuts[0] else None


def _check_supported(index: Index, layout: Layout, zero: dict[str, Any], has_config: bool) -> None:
    if not any(group.names for group in index.training.groups):
        if not index.state_names:
            raise UnsupportedCheckpointError(
                f"{index.path}: has no optimizer to split into ZeRO shards. --weights-only reshapes the model alone; "
                "the plugin (`python -m unickpt.run SCRIPT`) loads it as it is."
            )
        raise cannot_reshape(index.path, "it does not say which group each parameter is in")
    if layout.zero_stage not in (1, 2, 3) and not _loads_stage0_shards(index):
        raise UsageError(f"{index.path}: give --zero-stage 1, 2 or 3. Without ZeRO there are no shards to write.")
    _check_pipeline(index, layout)
    if "nvme" in (fields(zero.get(key)).get("device") for key in ("offload_optimizer", "offload_param")):
        raise UsageError('With NVMe offload DeepSpeed loads swap files, which cannot be written. Use "device": "cpu".')
    if layout.zero_stage == 3 and zero.get("mics_shard_size", -1) > 0:
        raise cannot_reshape(index.path, "MiCS lays out its shards in groups of its own")
    if layout.zero_stage == 3 and not has_config and zero.get("sub_group_size", 0) is None:
        raise UsageError(f"{index.path}: has sub-groups, and does not record sub_group_size. Give --ds-config.")


def _require_one_order(index: Index, layout: Layout) -> None:
    """For a source that leaves round robin open. The wrong order would load cleanly, into the wrong parameters."""
    saved = index.layout
    is_moved = (layout.dp, layout.pp) != (saved.dp, saved.pp)
    if is_moved and any(1 < layout.dp < len(group.names) for group in index.training.groups):
        raise UsageError(
            f"{index.path}: records only the path of its configuration, and its shards do not show whether the job has "
            f"round_robin_gradients, which orders the parameters at DP{layout.dp}. Give --ds-config."
        )


def _check_pipeline(index: Index, layout: Layout) -> None:
    if layout.pp > 1 and not is_pipeline(index):
        raise UsageError(
            f"{index.path}: is not from a PipelineModule, so it has no layers to put on {layout.pp} stages."
        )
    if is_pipeline(index) and layout.zero_stage in (2, 3):
        raise UsageError(f"DeepSpeed runs a pipeline only up to ZeRO-1, not under ZeRO-{layout.zero_stage}.")
    if (
        is_pipeline(index)
        and not get_deepspeed_info(index).layer_files
        and any(parse_layer(name) is not None for name in index.tensors)
    ):
        raise cannot_reshape(index.path, "it does not keep the list of the pipeline's layer files")


def _check_experts(index: Index, layout: Layout, config: dict[str, Any]) -> None:
    has_experts = any(map(parse_expert_name, index.tensors))
    has_autoep = fields(config.get("expert_parallel")).get("enabled") or index.training.value("ds_autoep_layers")
    if has_autoep or any(tensor.placement.kind == "experts" for tensor in index.tensors.values()):
        raise cannot_reshape(index.path, "AutoEP decides in the live job where its experts go")
    if layout.ep > 1 and not has_experts:
        raise UsageError(f"{index.path}: has no experts, so --ep does not apply.")
    if has_experts and layout.zero_stage == 3:
        raise UsageError("DeepSpeed runs its native MoE only up to ZeRO-2.")
    if has_experts and (layout.tp > 1 or is_pipeline(index)):
        raise cannot_reshape(index.path, "with TP or a pipeline, only the live job knows which ranks share an expert")


def _loads_stage0_shards(index: Index) -> bool:
    return (
        get_deepspeed_info(index).wrapper is Wrapper.BF16
        and () < get_deepspeed_info(index).release < _FIRST_WITHOUT_STAGE0_SHARDS
    )


def _uses_bf16_optimizer(index: Index, layout: Layout, config: dict[str, Any], precision: str) -> bool:
    if layout.zero_stage != 1 or precision != "bfloat16":
        return layout.zero_stage == 0
    if not config:
        return get_deepspeed_info(index).wrapper is Wrapper.BF16
    return fields(config.get("data_types")).get("grad_accum_dtype") == "fp32" and not is_offloaded(config)


def _record_layout(config: dict[str, Any], layout: Layout) -> dict[str, Any]:
    changed = {"zero_optimization": fields(config.get("zero_optimization")) | {"stage": layout.zero_stage}}
    if "autotp_size" in fields(config.get("tensor_parallel")):
        changed["tensor_parallel"] = config["tensor_parallel"] | {"autotp_size": layout.tp}
    return config | changed


def _assumptions(index: Index, target: ZeroTarget) -> str:
    options: list[str] = [target.precision]
    if target.is_stage3:
        options.append(f"sub_group_size {target.sub_group_size}")
    elif target.is_bf16_optimizer:
        options.append("BF16_Optimizer")
    else:
        states = zip(_SHAPING_OPTIONS, (target.round_robin, target.aligned), strict=False)
        options += [f"{name} {'on' if is_on else 'off'}" for name, is_on in states]
    if target.layout.ep > 1:
        options.append(f"use_data_before_expert_parallelism {'on' if target.experts_data_first else 'off'}")
    groups = "The job has to build the same parameter groups, in the same order."
    if target.wanted.config is not None:
        return f"From --ds-config: {', '.join(options)}. {groups}"
    origin = "recorded options" if get_saved_config(index) else "shards and DeepSpeed's defaults"
    return f"Assumed from the source's {origin}: {', '.join(options)}. If the job's differ, give --ds-config. {groups}"


def _batch_notes(index: Index, layout: Layout, config: dict[str, Any], has_config: bool) -> list[str]:
    before, micro = compute_global_batch_size(index), config.get("train_micro_batch_size_per_gpu", 1)
    if not before or type(micro) is not int or micro < 1 or (layout.dp == index.layout.dp and not has_config):
        return []
    return [describe_batch_change(before, micro, layout.dp)]
