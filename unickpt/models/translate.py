"""Translates an index from the scheme that it has to another."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from unickpt.core.edits import apply_transforms, without_wrappers
from unickpt.core.index import Index
from unickpt.core.report import Report
from unickpt.core.training import Group, RankState
from unickpt.errors import ModelMismatchError, UsageError, interpreting, listed
from unickpt.frameworks.deepspeed.group_order import as_saved
from unickpt.frameworks.deepspeed.info import get_deepspeed_info
from unickpt.frameworks.deepspeed.recorded import INFO_KEY, select_vocabulary_info
from unickpt.frameworks.huggingface.config import CONFIG, check_counts
from unickpt.frameworks.megatron.args import MegatronInfo, get_megatron, parse_megatron, with_scheme
from unickpt.frameworks.megatron.dist_checkpoint import CoreInfo
from unickpt.frameworks.megatron.run_config import UNRECORDED
from unickpt.models import convert_progress, hub_files, huggingface, megatron, tables
from unickpt.models.canonical import (
    HF,
    MEGATRON_DEEPSPEED,
    CanonicalModel,
    StatedConfig,
    Target,
    Translated,
    describe_override,
    list_shape_problems,
    list_tolerated,
    make_translation_error,
    read_config,
)
from unickpt.models.catalog import Settings
from unickpt.models.core_layers import can_stack, choose_layers, make_layer_args
from unickpt.models.core_names import find_member
from unickpt.models.family import Family
from unickpt.models.flags import list_core_flags, list_flagless, list_launch_flags, make_core_args
from unickpt.models.qkv import QkvOrder
from unickpt.models.schemes import (
    CORE,
    DEEPSPEED_NAMES,
    EMBEDDING,
    HEAD,
    PIPELINE,
    Naming,
    detect_naming,
    is_from_megatron,
)
from unickpt.models.settings import BROKEN_ROTARY, compare_settings, derive_settings, list_core_only, make_args


def detect_saved_naming(index: Index) -> Naming:
    """Megatron's scheme, or else transformers', which whoever relies on it has to prove with a class's weights."""
    return detect_naming(set(without_wrappers(index).model.names)) or Naming(HF)


def require_known_names(index: Index) -> None:
    """Raises for a model that Megatron saved under names that no table has."""
    if detect_saved_naming(index).scheme == HF and is_from_megatron(index):
        cause = f"Megatron saved it, and no table of its names has {listed(list(index.tensors), 3)}"
        raise make_translation_error(index, f"{cause}. {megatron.KEEP_NAMES}")


def find_saved_config(index: Index, base: StatedConfig | None = None) -> StatedConfig | None:
    """The run's own: one that a translation kept, or that was saved with it. Else the base's, or one found near it."""
    if isinstance(kept := convert_progress.get_kept(index).get("config"), dict):
        check_counts(kept, index.path)
        return StatedConfig(kept, "the configuration that it was translated with", is_file=False)
    if detect_saved_naming(index).scheme != HF:
        beside = (info := index.detail(CoreInfo)) and info.hub_config
        return base or (read_config(beside) if beside else None)
    found = hub_files.find(index)
    if CONFIG not in found.paths or (base and not found.are_own):
        return base
    return read_config(found.paths[CONFIG])


def needs_translation(index: Index, target: Target) -> bool:
    naming = detect_saved_naming(index)
    order = None if naming.scheme == HF else megatron.get_qkv_order(naming, get_megatron(index))
    is_open = target.naming.scheme == CORE and not target.naming.layers
    wanted = target.naming._replace(layers=naming.layers) if is_open else target.naming
    return naming != wanted or (naming.scheme != HF and target.qkv not in (None, order))


def translate_index(index: Index, target: Target, families: Sequence[Family]) -> Index:
    """The index under the target's names, with a `Translated` that says what became of it."""
    if not needs_translation(index, target):
        return index
    with interpreting(index.path, "a model that can be translated"):
        return apply_transforms(without_wrappers(index), [partial(_translate, target=target, families=families)])


def _translate(source: Index, target: Target, families: Sequence[Family]) -> Index:
    naming, report = detect_saved_naming(source), Report(target.strict)
    catalog = families[0].catalog
    job = target.job and derive_settings(target.job, target.naming, catalog)
    if naming.scheme == HF:
        require_known_names(source)
        common = huggingface.from_hf(source, families, find_saved_config(source, target.config), job, report)
    else:
        config = find_saved_config(source)
        assumed = _assume_settings(source, target.config or config, families, report) if naming.scheme == CORE else None
        common = replace(megatron.from_megatron(source, naming, catalog, report, assumed), config=config)
    advice: list[str] = []
    written = None
    schemes = {naming.scheme, target.naming.scheme}
    changes_trainer = not (schemes <= set(MEGATRON_DEEPSPEED) or schemes == {CORE})
    if schemes == {CORE}:
        index, advice = _within_core(common, target)
    elif not changes_trainer:
        index = _within_megatron_deepspeed(common, target)
    elif target.naming.scheme == HF:
        common = _for_another_implementation(common)
        index, written = huggingface.to_hf(common, families, target)
        index = convert_progress.convert_from_megatron(index, written, target, _own_order(common))
        index = index.with_detail(replace(get_deepspeed_info(index), layer_files={}))
    else:
        _check_base(common, target, families)
        index, advice = _into_megatron(_for_another_implementation(common), target, job)
    if changes_trainer:
        convert_progress.report_handover(source, index, report)
    index = _sort_groups(index.with_model(job_names={}, module_versions={})).with_omissions(report.omissions)
    names = _label(naming), _label(target.naming)
    return index.with_detail(
        Translated(
            *names,
            source.saved_layout,
            report.notes,
            advice,
            config=written,
            changes_trainer=changes_trainer,
            keeps_model=naming == target.naming,
            family=written["model_type"] if written else common.family,
        )
    )


def _assume_settings(
    index: Index, config: StatedConfig | None, families: Sequence[Family], report: Report
) -> Settings | None:
    """A configuration's, for a run that has recorded none or only some. Its tensors then have to fit them."""
    saved = get_megatron(index)
    config = config and huggingface.to_text_config(families, config)
    family = config and huggingface.find_family(families, config.values)
    if not config or not family or (saved and not saved.args.get(UNRECORDED)):
        return None
    report.note(f"It does not record {'all ' if saved else ''}its settings, so those of {config.origin} are taken.")
    return huggingface.read_settings(family, config)


def _own_order(common: CanonicalModel) -> QkvOrder | None:
    """That of the run's Megatron-DeepSpeed, if it came from one."""
    saved = get_megatron(common.index)
    if saved and common.naming.scheme in MEGATRON_DEEPSPEED:
        return "blocks" if saved.has_qkv_blocks else "interleaved"
    return convert_progress.get_kept_order(common.index)


def _check_base(common: CanonicalModel, target: Target, families: Sequence[Family]) -> None:
    """On the way into Megatron a base has only its settings to give, so they have to be the ones that are used."""
    if not target.config or target.config is common.config:
        return
    config = huggingface.to_text_config(families, target.config)
    family = huggingface.find_family(families, config.values)
    found = compare_settings(huggingface.read_settings(family, config), common.settings) if family else {}
    causes = [f"{key} is {given!r}, and the run's {own!r}" for key, (given, own) in found.items()]
    if causes or not family:
        raise ModelMismatchError(
            f"{target.config.origin}: is not of the model in {common.index.path}, which has settings of its own: "
            f"{listed(causes, 8) or 'no family has its model_type'}. Leave out --base."
        )


def _label(naming: Naming) -> str:
    if naming.layers in ("separate", "hybrid"):
        return f"{naming.scheme} with {naming.layers} layers"
    return naming.scheme + (" with Transformer Engine's layers" if naming.uses_transformer_engine else "")


def _for_another_implementation(common: CanonicalModel) -> CanonicalModel:
    """Checks that the settings tell all that the tensors compute, and leaves out what only their own modules read."""
    index = common.index
    if common.naming.scheme != HF:
        if not common.has_settings and common.naming.scheme == CORE:
            raise UsageError(
                f"{index.path}: has neither `args` nor a run_config.yaml, to tell its heads and its epsilon. "
                f"{huggingface.GIVE_BASE}."
            )
        if not common.has_settings:
            raise make_translation_error(
                index,
                "it has Megatron's names but not its `args`, which tell the order of the QKV rows. Give the "
                "checkpoint that Megatron saved",
            )
        megatron.require_true_rotary(common)
        _check_against_args(common)
        megatron.note_fused_clamp(common)
    return _without_extra_state(common)


def _check_against_args(common: CanonicalModel) -> None:
    """Other settings bring tensors of their own, which the target's table has or lacks."""
    index = common.index
    rows = index.tensors[EMBEDDING].weight.shape[0]
    shapes = {name: each.weight.shape for name, each in index.tensors.items() if find_member(name, common.catalog)[0]}
    try:
        expected = common.catalog.compute_shapes(common.settings | {"vocab_size": rows})
    except KeyError as setting:
        raise make_translation_error(index, f"its settings do not tell {setting}. {huggingface.GIVE_BASE}") from None
    if problems := list_shape_problems(shapes, expected):
        unusual = [f"{key}={common.settings[key]!r}" for key in list_core_only(common.settings, common.catalog)]
        cause = f"It has {listed(unusual)}" if unusual else "It is not a stock GPT, or was saved without some weights"
        raise make_translation_error(index, f"for the model that its `args` describe, {'; '.join(problems)}. {cause}")


def _without_extra_state(common: CanonicalModel) -> CanonicalModel:
    saved = common.index.model.extra_state
    if lost := [name for name, values in saved.items() if any(value not in (None, [None]) for value in values)]:
        common.report.omit("extra state", "no place", "only the layers that saved it read it", lost)
    return replace(common, index=common.index.with_model(extra_state={}))


def _within_core(common: CanonicalModel, target: Target) -> tuple[Index, list[str]]:
    """Only the arrangement of the layers changes, and all of the training state stays."""
    if not target.is_live:
        common = _for_another_implementation(common)
    settings, catalog, naming = common.settings, common.catalog, _choose_naming(common, target)
    assert naming.layers
    index = megatron.apply_scheme(_without_extra_state(common).index, naming, catalog, settings["num_layers"], False)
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


def _within_megatron_deepspeed(common: CanonicalModel, target: Target) -> Index:
    """Only names and the QKV order change, so any GPT will do, and all of its training state stays."""
    saved, settings, naming = get_megatron(common.index), common.settings, target.naming
    has_blocks = target.job.has_qkv_blocks if target.job else (target.qkv or common.qkv) == "blocks"
    if target.qkv and not common.qkv:
        _require_order(common, target)
    if saved and saved.has_qkv_blocks != has_blocks and settings["positions"] == "rotary":
        raise make_translation_error(common.index, f"only one of the two sides has {BROKEN_ROTARY}")
    if common.naming.uses_transformer_engine != naming.uses_transformer_engine:
        common = _without_extra_state(common)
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


def _into_megatron(common: CanonicalModel, target: Target, job: Settings | None) -> tuple[Index, list[str]]:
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
        index = convert_progress.convert_from_megatron(index, config, Target(naming), _own_order(common))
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
    if order := "interleaved" if target.naming.scheme == CORE else target.qkv or _own_order(common):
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


def check_job(common: CanonicalModel, job: Settings, target: Target) -> None:
    found = compare_settings(job, common.settings, target.job and target.job.args.get("seq_length"))
    causes = {key: f"{key} is {own!r}, and the model's {saved!r}" for key, (own, saved) in found.items()}
    common.report.notes += [f"The job's {causes.pop(key)}." for key in list_tolerated(found, target)]
    if causes:
        layers, settings = target.naming.layers, common.settings
        flags = " ".join(list_core_flags(settings, layers, common.catalog) if layers else list_launch_flags(settings))
        raise ModelMismatchError(
            f"{common.index.path}: is not the model that this job builds. Nothing was loaded. The job's "
            f"{listed(list(causes.values()), 8)}. The model's flags are: {flags}.{describe_override(found, target)}"
        )


def _advice(settings: Settings, naming: Naming, order: QkvOrder, multiple: int) -> list[str]:
    flags = [*list_launch_flags(settings), *(["--no-pipeline-parallel"] if naming.scheme != PIPELINE else [])]
    side, other = ("since", "interleaved") if order == "blocks" else ("before", "blocks")
    return [
        f"The model's flags: {' '.join(flags)} --make-vocab-size-divisible-by {multiple}",
        f"Its QKV rows are for a Megatron-DeepSpeed from {side} commit 676a482c (December 2024), which added the flag "
        f"--ds-sequence-parallel-fpdt. One from the other side of it would scramble them in silence. For that, "
        f"repeat this command with --qkv {other}.",
    ]


def _sort_groups(index: Index) -> Index:
    """With each group in the order of the new model, which is how its job lists them."""
    position = {name: at for at, name in enumerate(index.tensors)}
    stages = [
        [Group(group.options, as_saved(index, sorted(group.names, key=position.__getitem__))) for group in groups]
        for groups in index.training.stage_groups
    ]
    is_staged = index.layout.pp > 1
    tensors = {name: tensor if is_staged else replace(tensor, stages=(0,)) for name, tensor in index.tensors.items()}
    return index.with_training(stage_groups=stages).with_model(tensors=tensors)
