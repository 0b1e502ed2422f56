"""The training state, when a run goes from Megatron to another trainer, or from another to Megatron."""

from dataclasses import replace
from typing import Any, get_args

from unickpt.core.index import Index
from unickpt.core.objects import Global, Inert, fields, fingerprint, number
from unickpt.core.optimizer_state import STEP
from unickpt.core.report import Report
from unickpt.core.training import KEPT, SHARDING_INFO, Group, RankState
from unickpt.errors import SALVAGE, UnsupportedCheckpointError, UsageError, listed
from unickpt.frameworks.huggingface.config import Config
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.models import megatron_training as megatron
from unickpt.models.canonical import Target, make_translation_error
from unickpt.models.core_groups import join_expert_groups
from unickpt.models.qkv import QkvOrder
from unickpt.models.schemes import CORE
from unickpt.training.scheduler import make_position_state
from unickpt.training.steps import count_in_states


def get_kept(index: Index) -> dict[str, Any]:
    return fields(index.training.client_state.get(KEPT))


def get_kept_args(index: Index) -> dict[str, Any]:
    """The arguments of the Megatron run that the checkpoint is, or was translated from."""
    return info.args if (info := get_megatron(index)) else fields(index.kept.get("args"))


def get_kept_order(index: Index) -> QkvOrder | None:
    """The QKV order of the Megatron-DeepSpeed job that the run came from."""
    order: QkvOrder | None = index.kept.get("qkv")
    return order if order in get_args(QkvOrder) else None


def with_client_state(index: Index, client: dict[Any, Any]) -> Index:
    return index.with_training(ranks=[replace(index.training.rank(), client=client), *index.training.ranks[1:]])


def keep_config(index: Index, config: Config) -> Index:
    """So that the way back, or on to an export, needs no --base."""
    kept = index.kept | {"config": config, "step": index.progress.step}
    return with_client_state(index, index.training.client_state | {KEPT: kept})


def _is_plain(value: Any, depth: int = 3) -> bool:
    if isinstance(value, (list, tuple)):
        return depth > 0 and all(_is_plain(item, depth - 1) for item in value)
    return value is None or isinstance(value, (bool, int, float, str))


def _plain(entries: dict[Any, Any]) -> dict[Any, Any]:
    """The others name Megatron's classes, which no other job can import."""
    return {key: value for key, value in entries.items() if _is_plain(value)}


def _with_state(index: Index, engine: dict[str, Any], client: dict[Any, Any], groups: list[Group]) -> Index:
    """As if one model-parallel rank had saved it."""
    return index.with_origin(layout=replace(index.layout, tp=1, pp=1)).with_training(
        ranks=[RankState(engine, client)], stage_groups=[groups], dp_clients={}
    )


def convert_from_megatron(index: Index, config: Config | None, target: Target, order: QkvOrder | None) -> Index:
    """The job's own scheduler gets only the step. Offline, Megatron's is kept for the way back, with its `order`."""
    saved, progress, args, back = index.training.rank(), index.progress, get_kept_args(index), index.kept
    _require_groups(index, target)
    groups = [
        Group(megatron.without_own_options(group.options, back.get("for_apex", ())), group.names)
        for group in join_expert_groups(index.training.groups)
    ]
    counts_in_groups = any(STEP in group.options for group in groups)
    if not (counts_in_groups and target.is_live):
        index = count_in_states(index)
    engine = {key: value for key, value in saved.engine.items() if key != SHARDING_INFO}
    engine |= {"global_steps": progress.step}
    engine |= {"lr_scheduler": back.get("scheduler", make_position_state(progress.step, len(groups)))}
    if progress.samples is not None:
        engine["global_samples"] = progress.samples
    own = {key: value for key, value in saved.client.items() if megatron.is_own_entry(key)}
    client = {key: value for key, value in saved.client.items() if key not in own and key != KEPT}
    if not target.is_live:
        client[KEPT] = {"config": config, "step": progress.step, "args": _plain(args), "client": _plain(own)}
        client[KEPT] |= {"counts_in_groups": counts_in_groups, "vocab_size": index.vocab_size, "qkv": order}
        client[KEPT] |= {"scheduler": megatron.read_core_scheduler(saved.client) or progress.scheduler}
    return _with_state(index, engine, client, groups)


def _require_groups(index: Index, target: Target) -> None:
    if index.state_names and not target.is_live and not any(group.names for group in index.training.groups):
        raise make_translation_error(
            index,
            "it does not say which group each parameter is in, so their learning rates and weight decay would be lost. "
            f"{SALVAGE} takes the weights",
        )


def convert_to_megatron(
    index: Index, args: dict[str, Any], config: Config | None, target: Target, report: Report
) -> Index:
    """`args` describe the model. The counters follow from the source's, and a running job keeps its own schedule."""
    saved, steps, back = index.training.rank(), index.progress.step, index.kept
    args = megatron.UNKNOWN_ARGS | fields(back.get("args")) | (_plain(target.job.args) if target.job else {}) | args
    args |= {"consumed_train_samples": _count_samples(index, target, report)}
    groups = index.training.groups
    groups = groups if target.is_live else _as_megatron_groups(index, groups, report)
    for_apex = [key for key in (STEP, "bias_correction") if not any(key in group.options for group in groups)]
    if not target.is_live and back.get("counts_in_groups", True):
        groups = _for_apex(groups, index.steps)
    peak = _peak_rate(index) if target.naming.scheme == CORE else None
    scheduler = back.get("scheduler") or megatron.make_scheduler_state(target.scheduler, groups, args, peak)
    engine = saved.engine | {"global_steps": steps, "lr_scheduler": scheduler}
    client = {key: value for key, value in saved.client.items() if key != KEPT}
    own = megatron.make_counters(steps, args) | fields(back.get("client"))
    own |= {"args": Inert(Global("argparse", "Namespace"), new=True, state=args)}
    report.omit("client state", "no place", "Megatron uses these keys itself", [key for key in own if key in client])
    client |= own
    if not target.is_live:
        client[KEPT] = {"config": config, "step": steps, "scheduler": index.training.scheduler, "for_apex": for_apex}
        client[KEPT] |= {"qkv": back.get("qkv")}
    return _with_state(index, engine, client, groups)


def _count_samples(index: Index, target: Target, report: Report) -> int:
    """Megatron's schedule and its place in the data go by samples, which most trainers do not count."""
    progress = index.progress
    if progress.samples is not None or not progress.step:
        if target.batch_size and (progress.samples or 0) != progress.step * target.batch_size:
            raise UsageError(
                f"{index.path}: has counted {progress.samples or 0} samples in {progress.step} steps, which "
                "contradicts --global-batch-size. Leave that out."
            )
        return progress.samples or 0
    size = target.job.args.get("global_batch_size") if target.job else target.batch_size
    if not size and index.state_names and not target.job:
        raise UsageError(
            f"{index.path}: is at step {progress.step}, but does not count samples, so Megatron would begin its "
            "schedule and its data again. Give --global-batch-size, the samples in one of the run's steps."
        )
    if samples := progress.step * int(size or 0):
        report.note(f"Megatron continues from sample {samples}, after {progress.step} steps of {size}.")
    return samples


def report_handover(source: Index, result: Index, report: Report) -> None:
    """What only one of the two trainers has a place for."""
    own = [str(key) for key in source.training.client_state if key not in result.training.client_state]
    report.omit("client state", "no place", "it is Megatron's own", list(filter(megatron.is_own_entry, own)))
    before, after = (fields(each.training.scheduler) for each in (source, result))
    if source.training.scheduler is not None and not (before and fingerprint(after | before) == fingerprint(after)):
        report.omit("schedule", "no place", f"the job's own scheduler continues from step {result.progress.step}")
    if source.vocab_size and not result.vocab_size:
        report.omit("vocabulary size", "no place", "the job's configuration has its own")


def _for_apex(groups: list[Group], steps: dict[str, int]) -> list[Group]:
    """On a GPU Megatron uses apex's Adam, which would count from 0 whatever the states say. torch's ignores these."""
    counts = [max((steps.get(name, 0) for name in group.names), default=0) for group in groups]
    return [
        Group({"bias_correction": True} | group.options | {STEP: count}, group.names) if count else group
        for group, count in zip(groups, counts, strict=True)
    ]


def _peak_rate(index: Index) -> float | None:
    """Of the source's schedule, if it has one."""
    if index.training.scheduler is None:
        return None
    configured = fields(fields(fields(index.training.value("ds_config")).get("scheduler")).get("params"))
    rates = [group.options.get(key) for group in index.training.groups for key in ("initial_lr", "max_lr", "lr")]
    rates += [configured.get(key) for key in ("warmup_max_lr", "cycle_max_lr")]
    return max((rate for rate in rates if isinstance(rate, float)), default=None)


def _as_megatron_groups(index: Index, groups: list[Group], report: Report) -> list[Group]:
    """Megatron builds two, and DeepSpeed's own loaders go by their position."""
    saved = {name: group.options for group in groups for name in group.names}
    result = []
    for own in (megatron.DECAYED, megatron.NOT_DECAYED):
        names = [name for name in saved if megatron.choose_group(index.tensors[name].shape) is own]
        kinds = {fingerprint(megatron.without_own_options(saved[name])): name for name in names}
        if len(kinds) > 1 and index.state_names:
            raise make_translation_error(
                index,
                f"Megatron has {listed(list(kinds.values()), 3)} in one group, but they were trained with different "
                f"settings. The plugin resumes it with the job's own; {SALVAGE} takes the weights",
            )
        if names and index.state_names and saved[names[0]].get("weight_decay") and not own["wd_mult"]:
            problem = f"{index.path}: its run decays the weights of biases and norms, which Megatron does not."
            report.refuse_if_strict(UnsupportedCheckpointError, problem, "you accept that")
        result += [Group(saved[names[0]] | own, names)] if names else []
    if index.state_names and len(rates := {number(group.options.get("lr")) for group in result}) > 1:
        problem = (
            f"{index.path}: its groups have the learning rates {listed(list(rates))}, and Megatron has one for all."
        )
        report.refuse_if_strict(UnsupportedCheckpointError, problem, "you accept that")
    return result
