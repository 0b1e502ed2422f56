"""From the canonical form into one of Megatron's schemes, with the training state and the flags to launch with."""

from dataclasses import replace
from typing import Any

from unickpt.core.index import Index
from unickpt.core.training import RankState
from unickpt.errors import ModelMismatchError, UsageError, listed
from unickpt.frameworks.deepspeed.recorded import INFO_KEY, select_vocabulary_info
from unickpt.frameworks.megatron.args import MegatronInfo, get_megatron, parse_megatron, with_scheme
from unickpt.frameworks.megatron.run_config import UNRECORDED
from unickpt.models import convert_progress, megatron, tables
from unickpt.models.canonical import (
    HF,
    MEGATRON_DEEPSPEED,
    CanonicalModel,
    Target,
    make_translation_error,
)
from unickpt.models.catalog import Settings
from unickpt.models.core_layers import can_stack, choose_layers, make_layer_args
from unickpt.models.flags import list_core_flags, list_flagless, list_launch_flags, make_core_args
from unickpt.models.qkv import QkvOrder
from unickpt.models.schemes import (
    CORE,
    DEEPSPEED_NAMES,
    EMBEDDING,
    HEAD,
    PIPELINE,
    Naming,
)
from unickpt.models.settings import BROKEN_ROTARY, compare_settings, derive_settings, list_core_only, make_args
from unickpt.models.translation_checks import check_job, for_another_implementation, without_extra_state


def find_own_order(common: CanonicalModel) -> QkvOrder | None:
    """That of the run's Megatron-DeepSpeed, if it came from one."""
    saved = get_megatron(common.index)
    if saved and common.naming.scheme in MEGATRON_DEEPSPEED:
        return "blocks" if saved.has_qkv_blocks else "interleaved"
    return convert_progress.get_kept_order(common.index)


def within_core(common: CanonicalModel, target: Target) -> tuple[Index, list[str]]:
    """Only the arrangement of the layers changes, and all of the training state stays."""
    if not target.is_live:
        common = for_another_implementation(common)
    settings, catalog, naming = common.settings, common.catalog, _choose_naming(common, target)
    assert naming.layers
    index = megatron.apply_scheme(without_extra_state(common).index, naming, catalog, settings["num_layers"], False)
    index = megatron.with_args(index, make_layer_args(settings, naming.layers, catalog))
    common.report.omit(
        "client state", "redundant", "`args` has the settings now", _list_lost_entries(common.index, index)
    )
    rows = index.tensors[EMBEDDING].shape[0]
    return index, [] if target.is_live else _advise_core(common, settings, naming, rows)


def _list_lost_entries(before: Index, after: Index) -> list[str]:
    return [str(key) for key in before.training.client_state if key not in after.training.client_state]


def _choose_naming(common: CanonicalModel, target: Target) -> Naming:
    naming, settings = target.naming, common.settings
    if naming.scheme == CORE and not naming.layers:
        return naming._replace(layers=choose_layers(settings, convert_progress.get_kept_args(common.index)))
    if naming.layers == "stacked" and not can_stack(settings):
        raise UsageError(f"{common.index.path}: its layers are not all alike, so Megatron cannot stack them.")
    return naming


def _advise_core(common: CanonicalModel, settings: Settings, naming: Naming, rows: int) -> list[str]:
    assert naming.layers
    if flagless := list_flagless(settings, common.catalog):
        common.report.note(f"Megatron has no flag for {listed(flagless)}, so set that in the job's TransformerConfig.")
    flags = " ".join(list_core_flags(settings, naming.layers, common.catalog))
    return [f"The model's flags: {flags} --padded-vocab-size {rows}"]


def within_megatron_deepspeed(common: CanonicalModel, target: Target) -> Index:
    """Only names and the QKV order change, so any GPT will do, and all of its training state stays."""
    saved, settings, naming = get_megatron(common.index), common.settings, target.naming
    has_blocks = target.job.has_qkv_blocks if target.job else (target.qkv or common.qkv) == "blocks"
    if target.qkv and not common.qkv:
        _require_order(common, target)
    if saved and saved.has_qkv_blocks != has_blocks and settings["positions"] == "rotary":
        raise make_translation_error(common.index, f"only one of the two sides has {BROKEN_ROTARY}")
    if common.naming.uses_transformer_engine != naming.uses_transformer_engine:
        common = without_extra_state(common)
        if saved and target.job:
            check_job(common, derive_settings(target.job, naming, common.catalog), target)
    order = target.qkv or common.qkv
    if common.qkv not in (None, order):
        common.report.note(f"The QKV rows go from {common.qkv} to {order}.")
    vocab_size = common.index.tensors[EMBEDDING].shape[0]
    index = megatron.with_order(common, order)
    index = megatron.sort_in_megatrons_order(index, common.catalog) if common.naming.uses_transformer_engine else index
    index = megatron.apply_scheme(index, naming, common.catalog, settings["num_layers"], settings["tied"])
    ranks = [_rank_for(rank, naming, has_blocks) for rank in index.training.ranks]
    if naming.scheme != PIPELINE:
        ranks = ranks[: index.layout.tp]
        index = index.with_training(stage_groups=[index.training.groups], dp_clients={})
        index = index.with_origin(layout=replace(index.layout, pp=1))
    return megatron.with_placements(index.with_training(ranks=ranks), vocab_size)


def _require_order(common: CanonicalModel, target: Target) -> None:
    problem = f"{common.index.path}: has Megatron's names but not its `args`, which tell the order of the QKV rows."
    if not target.is_live:
        raise UsageError(f"{problem} So --qkv cannot reorder them. Give the checkpoint that Megatron saved.")
    common.report.refuse_if_strict(ModelMismatchError, problem, "you know that it has this job's")


def _rank_for(rank: RankState, naming: Naming, has_blocks: bool) -> RankState:
    """The patterns that the run recorded are for its own names."""
    engine = rank.engine | (
        {INFO_KEY: select_vocabulary_info(rank.engine[INFO_KEY])} if INFO_KEY in rank.engine else {}
    )
    if not (saved := parse_megatron(rank.client)):
        return RankState(engine, rank.client)
    args = with_scheme(saved.args, naming.scheme == PIPELINE, has_blocks)
    return RankState(engine, rank.client | {"args": replace(rank.client["args"], state=args)})


def into_megatron(common: CanonicalModel, target: Target, job: Settings | None) -> tuple[Index, list[str]]:
    if job and not job["mtp_num_layers"]:
        common = megatron.without_mtp(common, "the job has no MTP layers")
    if job and target.naming.scheme == CORE:
        check_job(common, job, target)
    naming = _choose_naming(common, target)
    settings = common.settings if job else _settings_for(common, naming)
    known = tuple(common.catalog.members) if naming.scheme == CORE else DEEPSPEED_NAMES
    if strays := [name for name in common.index.tensors if not tables.find_first_match(known, name)]:
        raise make_translation_error(common.index, f"{naming.scheme} has no place for {listed(strays, 3)}")
    order = _choose_order(common, target)
    has_blocks = target.job.has_qkv_blocks if target.job else order == "blocks"
    if has_blocks and common.settings["positions"] == "rotary":
        raise make_translation_error(
            common.index, f"the target would have {BROKEN_ROTARY}. Use a commit from before it"
        )
    if job and naming.scheme != CORE:
        check_job(common, job, target)
    rows = megatron.choose_padded_size(
        common, target, convert_progress.get_kept_args(common.index).get("padded_vocab_size")
    )
    index = megatron.with_vocabulary(megatron.with_order(common, order), rows, common.report)
    config, known_size = common.config and common.config.values, common.index.vocab_size
    if common.naming.scheme != HF:
        index = convert_progress.convert_from_megatron(index, config, Target(naming), find_own_order(common))
    args: dict[str, Any] = {} if job else _args_for(common, settings, rows, replace(target, naming=naming))
    index = convert_progress.convert_to_megatron(
        megatron.sort_in_megatrons_order(index, common.catalog), args, config, target, common.report
    )
    index = megatron.apply_scheme(index, naming, common.catalog, settings["num_layers"], HEAD not in index.tensors)
    vocab_size = min(known_size or rows, common.vocabulary[-1], rows)
    info = {INFO_KEY: select_vocabulary_info({"original_vocab_size": vocab_size, "padded_vocab_size": rows})}
    rank = _rank_for(RankState(index.training.rank().engine | info, index.training.client_state), naming, has_blocks)
    index = index.with_training(ranks=[rank])
    if naming.scheme == CORE:
        return index, [] if job else _advise_core(common, settings, naming, rows)
    return megatron.with_placements(index, vocab_size), _advice(settings, naming, order, rows // target.tp)


def _choose_order(common: CanonicalModel, target: Target) -> QkvOrder:
    if order := "interleaved" if target.naming.scheme == CORE else target.qkv or find_own_order(common):
        return order
    later = "and `blocks` if it has the flag --ds-sequence-parallel-fpdt"
    if common.settings["positions"] == "rotary":
        later = "and a later one cannot run this model's rotary embeddings"
    raise UsageError(
        f"{common.index.path}: nothing tells the order of the QKV rows in your Megatron-DeepSpeed, which would "
        "scramble the other one in silence. Give --qkv: `interleaved` for one from before commit 676a482c (December "
        f"2024), {later}."
    )


def _settings_for(common: CanonicalModel, naming: Naming) -> Settings:
    """Raises unless flags can build this model."""
    settings, index = common.settings, common.index
    if naming.scheme != CORE and (window := settings["window"]):
        length = min(window, settings["max_position_embeddings"])
        common.report.note(f"Megatron-DeepSpeed has no sliding window, so keep --seq-length at {length} or below.")
        settings = settings | {"window": None, "max_position_embeddings": length}
    again = derive_settings(MegatronInfo(make_args(settings, common.catalog)), naming, common.catalog)
    keys = list(compare_settings(settings, again))
    if keys := keys or ([] if naming.scheme == CORE else list_core_only(settings, common.catalog)):
        causes = listed([f"{key}={settings[key]!r}" for key in keys])
        raise make_translation_error(index, f"it has {causes}, which {naming.scheme} has no flag for")
    return settings


def _args_for(common: CanonicalModel, settings: Settings, rows: int, target: Target) -> dict[str, Any]:
    layers, catalog, kept = target.naming.layers, common.catalog, convert_progress.get_kept_args(common.index)
    args = make_core_args(settings, layers, catalog) if layers else make_args(settings, catalog)
    args |= {key: None for key in ("mtp_num_layers", UNRECORDED) if kept.get(key) and key not in args}
    has_same_rule = target.naming.scheme == CORE or kept.get("tensor_model_parallel_size") == target.tp
    if kept.get("padded_vocab_size") == rows and has_same_rule:
        return args
    is_usual = target.naming.scheme == CORE and not rows % megatron.USUAL_MULTIPLE
    multiple = megatron.USUAL_MULTIPLE if is_usual else max(rows // target.tp, 1)
    return args | {"padded_vocab_size": rows, "make_vocab_size_divisible_by": multiple}


def _advice(settings: Settings, naming: Naming, order: QkvOrder, multiple: int) -> list[str]:
    flags = [*list_launch_flags(settings), *(["--no-pipeline-parallel"] if naming.scheme != PIPELINE else [])]
    side, other = ("since", "interleaved") if order == "blocks" else ("before", "blocks")
    return [
        f"The model's flags: {' '.join(flags)} --make-vocab-size-divisible-by {multiple}",
        f"Its QKV rows are for a Megatron-DeepSpeed from {side} commit 676a482c (December 2024), which added the flag "
        f"--ds-sequence-parallel-fpdt. One from the other side of it would scramble them in silence. For that, "
        f"repeat this command with --qkv {other}.",
    ]
