"""The training state, when a run goes from Megatron to another trainer, or from another to Megatron."""

from dataclasses import replace
from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import Global, Inert, as_count, fields, fingerprint
from unickpt.core.optimizer_state import STEP
from unickpt.core.scheduler import position_state
from unickpt.core.training import KEPT, Group, RankState
from unickpt.errors import SALVAGE, listed
from unickpt.frameworks.deepspeed.recorded import INFO_KEY
from unickpt.frameworks.huggingface.config import Config
from unickpt.frameworks.megatron import training as megatron
from unickpt.frameworks.megatron.args import iteration_of, megatron_of
from unickpt.frameworks.megatron.schemes import CORE
from unickpt.transforms.steps import counted_in_states
from unickpt.translation.common import Target, untranslatable


def kept_in(index: Index) -> dict[str, Any]:
    return fields(index.training.client_state.get(KEPT))


def kept_args(index: Index) -> dict[str, Any]:
    """The arguments of the Megatron run that the checkpoint is, or was translated from."""
    return info.args if (info := megatron_of(index)) else fields(_unchanged(index).get("args"))


def kept_vocab_size(index: Index) -> int | None:
    """The size without padding, if Megatron's padding came along."""
    return as_count(_unchanged(index).get("vocab_size"))


def _steps(index: Index) -> int:
    counts = (index.training.steps, iteration_of(index) if megatron_of(index) else None, index.optimizer_step)
    return next((count for count in counts if count is not None), 0)


def _unchanged(index: Index) -> dict[str, Any]:
    """What an earlier translation kept, unless the run has gone on since."""
    return kept if (kept := kept_in(index)).get("step") == _steps(index) else {}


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


def out_of_megatron(index: Index, config: Config | None, target: Target, notes: list[str]) -> Index:
    """The job's own scheduler gets only the step. Offline, Megatron's is kept for the way back."""
    saved, steps, args = index.training.rank(), _steps(index), kept_args(index)
    back = _unchanged(index)
    groups = [
        Group(megatron.without_own_options(group.options, back.get("for_apex", ())), group.names)
        for group in index.training.groups
    ]
    counts_in_groups = any(STEP in group.options for group in groups)
    if counts_in_groups and not target.is_live:
        index = counted_in_states(index)
    engine = {key: value for key, value in saved.engine.items() if key != INFO_KEY} | {"global_steps": steps}
    engine |= {"lr_scheduler": back["scheduler"] if "scheduler" in back else position_state(steps, len(groups))}
    if (samples := args.get("consumed_train_samples")) is not None:
        engine.setdefault("global_samples", samples)
    own = {key: value for key, value in saved.client.items() if megatron.is_own_entry(key)}
    client = {key: value for key, value in saved.client.items() if key not in own and key != KEPT}
    if not target.is_live:
        client[KEPT] = {"config": config, "step": steps, "args": _plain(args), "client": _plain(own)}
        client[KEPT] |= {"counts_in_groups": counts_in_groups}
        client[KEPT] |= {"vocab_size": fields(saved.engine.get(INFO_KEY)).get("original_vocab_size")}
        client[KEPT] |= {"scheduler": megatron.scheduler_of_core(saved.client) or index.training.scheduler}
    if index.state_names and "scheduler" not in back:
        notes.append(
            f"Megatron's schedule and random state do not carry over. The job's scheduler goes on from step {steps}."
        )
    return _with_state(index, engine, client, groups)


def into_megatron(index: Index, args: dict[str, Any], config: Config | None, target: Target, notes: list[str]) -> Index:
    """`args` describe the model. The counters follow from the source's, and a running job keeps its own schedule."""
    saved, steps, back = index.training.rank(), _steps(index), _unchanged(index)
    args = megatron.UNKNOWN_ARGS | fields(back.get("args")) | (_plain(target.job.args) if target.job else {}) | args
    samples = as_count(fields(back.get("args")).get("consumed_train_samples", saved.engine.get("global_samples")))
    if samples is None and steps:
        samples = steps * args.get("global_batch_size", 0)
        notes.append(f"The source does not count samples, so Megatron's data and schedule go on from sample {samples}.")
    args |= {"consumed_train_samples": samples or 0}
    groups = index.training.groups
    groups = groups if target.is_live else _as_megatron_groups(index, groups, notes)
    for_apex = [key for key in (STEP, "bias_correction") if not any(key in group.options for group in groups)]
    if not target.is_live and back.get("counts_in_groups", True):
        groups = _for_apex(groups, index.steps)
    peak = _peak_rate(index) if target.naming.scheme == CORE else None
    scheduler = back.get("scheduler") or megatron.scheduler_state(target.scheduler, groups, args, peak)
    engine = saved.engine | {"global_steps": steps, "lr_scheduler": scheduler}
    client = {key: value for key, value in saved.client.items() if key != KEPT}
    client |= megatron.counters(steps, args) | fields(back.get("client"))
    client |= {"args": Inert(Global("argparse", "Namespace"), new=True, state=args)}
    if not target.is_live:
        client[KEPT] = {"config": config, "step": steps, "scheduler": index.training.scheduler, "for_apex": for_apex}
    if index.state_names and not back.get("scheduler"):
        notes.append(
            f"The source's schedule does not carry over. The job's goes on from sample {samples or 0}, with the "
            "job's random state."
        )
    return _with_state(index, engine, client, groups)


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


def _as_megatron_groups(index: Index, groups: list[Group], notes: list[str]) -> list[Group]:
    """Megatron builds two, and DeepSpeed's own loaders go by their position."""
    saved = {name: group.options for group in groups for name in group.names}
    result = []
    for own in (megatron.DECAYED, megatron.NOT_DECAYED):
        names = [name for name in saved if megatron.group_of(index.tensors[name].shape) is own]
        kinds = {fingerprint(megatron.without_own_options(saved[name])): name for name in names}
        if len(kinds) > 1 and index.state_names:
            raise untranslatable(
                index,
                f"Megatron has {listed(list(kinds.values()), 3)} in one group, but they were trained with different "
                f"settings. The plugin resumes it with the job's own; {SALVAGE} takes the weights",
            )
        if names and index.state_names and saved[names[0]].get("weight_decay") and not own["wd_mult"]:
            notes.append("The source decays biases and norms, which Megatron does not.")
        result += [Group(saved[names[0]] | own, names)] if names else []
    return result
