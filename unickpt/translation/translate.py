"""Translates an index from the scheme that it has to another."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from unickpt.core.index import Index
from unickpt.core.training import Group, RankState
from unickpt.errors import ModelMismatchError, interpreting, listed
from unickpt.formats.pytorch.write import hub_files
from unickpt.frameworks.deepspeed.group_order import as_saved
from unickpt.frameworks.deepspeed.info import info_of
from unickpt.frameworks.deepspeed.recorded import INFO_KEY, vocabulary_info
from unickpt.frameworks.huggingface.config import CONFIG, read_json
from unickpt.frameworks.megatron.args import MegatronInfo, megatron_in, megatron_of, with_scheme
from unickpt.frameworks.megatron.flags import core_args, core_flags, launch_flags
from unickpt.frameworks.megatron.schemes import COMMON_NAMES, CORE, EMBEDDING, HEAD, PIPELINE, Naming, naming_of
from unickpt.frameworks.megatron.settings import (
    BROKEN_ROTARY,
    Settings,
    args_of,
    differences,
    expected_shapes,
    only_in_core,
    settings_of,
)
from unickpt.transforms import tables
from unickpt.transforms.attention import QkvOrder
from unickpt.transforms.renaming import without_wrappers
from unickpt.transforms.transform import transformed
from unickpt.translation import handover, huggingface, megatron
from unickpt.translation.common import (
    HF,
    MEGATRON_DEEPSPEED,
    Common,
    StatedConfig,
    Target,
    Translated,
    overruling,
    shape_problems,
    tolerable,
    untranslatable,
)
from unickpt.translation.family import Family


def saved_naming(index: Index) -> Naming:
    """Whatever is not Megatron's is taken for transformers'."""
    return naming_of(set(without_wrappers(index).model.names)) or Naming(HF)


def saved_config(index: Index) -> StatedConfig | None:
    """The one that a translation has kept, or else the one beside the checkpoint."""
    if isinstance(kept := handover.kept_in(index).get("config"), dict):
        return StatedConfig(kept, "the configuration that it was translated with")
    path = hub_files.find(index).get(CONFIG) if saved_naming(index).scheme == HF else None
    return StatedConfig(config, path) if path and "model_type" in (config := read_json(path)) else None


def needs_translation(index: Index, target: Target) -> bool:
    naming = saved_naming(index)
    order = None if naming.scheme == HF else megatron.order_of(naming, megatron_of(index))
    return naming != target.naming or (None not in (order, target.qkv) and order != target.qkv)


def translated(index: Index, target: Target, families: Sequence[Family]) -> Index:
    """The index under the target's names, with a `Translated` that says what became of it."""
    if not needs_translation(index, target):
        return index
    with interpreting(index.path, "a model that can be translated"):
        return transformed(without_wrappers(index), [partial(_translate, target=target, families=families)])


def _translate(index: Index, target: Target, families: Sequence[Family]) -> Index:
    naming, layout, config = saved_naming(index), index.saved_layout, saved_config(index)
    job = target.job and settings_of(target.job, target.naming)
    if naming.scheme == HF:
        common = huggingface.from_hf(index, families, config or target.config, job)
    else:
        common = replace(megatron.from_megatron(index, naming), config=config)
    advice: list[str] = []
    changes_trainer = not {naming.scheme, target.naming.scheme} <= set(MEGATRON_DEEPSPEED)
    if not changes_trainer:
        index, written = _within_megatron_deepspeed(common, target), None
    elif target.naming.scheme == HF:
        index, written = huggingface.to_hf(_for_another_implementation(common), families, target)
        index = handover.out_of_megatron(index, written, target, common.notes)
        index = index.with_detail(replace(info_of(index), layer_files={}))
    else:
        (index, advice), written = _into_megatron(_for_another_implementation(common), target, job), None
    index = _tidied(index.with_model(job_names={}, module_versions={}))
    source, result = (_label(each) for each in (naming, target.naming))
    return index.with_detail(Translated(source, result, layout, common.notes, advice, written, changes_trainer))


def _label(naming: Naming) -> str:
    return naming.scheme + " with Transformer Engine's layers" * naming.has_engine_layers


def _for_another_implementation(common: Common) -> Common:
    """Checks that the settings tell all that the tensors compute, and leaves out what only their own modules read."""
    index = common.index
    if common.naming.scheme != HF:
        if not megatron_of(index):
            raise untranslatable(
                index,
                "it has Megatron's names but not its `args`, which tell the order of the QKV rows. Give the "
                "checkpoint that Megatron saved",
            )
        megatron.require_true_rotary(common)
        _check_against_args(common)
    return _without_extra_state(common)


def _check_against_args(common: Common) -> None:
    """Other settings bring tensors of their own, which the target's table has or lacks."""
    index = common.index
    rows = index.tensors[EMBEDDING].weight.shape[0]
    shapes = {name: index.tensors[name].weight.shape for name in tables.matching(COMMON_NAMES, index.tensors)}
    try:
        expected = expected_shapes(common.settings | {"vocab_size": rows})
    except KeyError as setting:
        raise untranslatable(index, f"its `args` do not tell {setting}. Give one that Megatron-LM saved") from None
    if problems := shape_problems(shapes, expected):
        unusual = [f"{key}={common.settings[key]!r}" for key in only_in_core(common.settings)]
        cause = f"It has {listed(unusual)}" if unusual else "It is not a stock GPT, or was saved without some weights"
        raise untranslatable(index, f"for the model that its `args` describe, {'; '.join(problems)}. {cause}")


def _without_extra_state(common: Common) -> Common:
    saved = common.index.model.extra_state
    if lost := [name for name, values in saved.items() if any(value not in (None, [None]) for value in values)]:
        common.notes.append(f"Extra state, such as FP8 scales, does not carry over ({listed(lost, 3)}).")
    return replace(common, index=common.index.with_model(extra_state={}))


def _within_megatron_deepspeed(common: Common, target: Target) -> Index:
    """Only names and the QKV order change, so any GPT will do, and all of its training state stays."""
    saved, settings, naming = megatron_of(common.index), common.settings, target.naming
    has_blocks = target.job.has_qkv_blocks if target.job else (target.qkv or common.qkv) == "blocks"
    if saved and saved.has_qkv_blocks != has_blocks and settings["positions"] == "rotary":
        raise untranslatable(common.index, f"only one of the two sides has {BROKEN_ROTARY}")
    if common.naming.has_engine_layers != naming.has_engine_layers:
        common = _without_extra_state(common)
        if saved and target.job:
            _check_job(common, settings_of(target.job, naming), target)
    order = target.qkv or common.qkv
    if common.qkv not in (None, order):
        common.notes.append(f"The QKV rows go from {common.qkv} to {order}.")
    vocab_size = common.index.tensors[EMBEDDING].shape[0]
    index = megatron.with_order(common, order)
    index = megatron.in_megatrons_order(index) if common.naming.has_engine_layers else index
    index = megatron.under_scheme(index, naming, settings["num_layers"], settings["tied"])
    ranks = [_rank_for(rank, naming, has_blocks) for rank in index.training.ranks]
    if naming.scheme != PIPELINE:
        ranks = ranks[: index.layout.tp]
        index = index.with_training(stage_groups=[index.training.groups], dp_clients={})
        index = index.with_origin(layout=replace(index.layout, pp=1))
    return megatron.with_placements(index.with_training(ranks=ranks), vocab_size)


def _rank_for(rank: RankState, naming: Naming, has_blocks: bool) -> RankState:
    """The patterns that the run recorded are for its own names."""
    engine = rank.engine | ({INFO_KEY: vocabulary_info(rank.engine[INFO_KEY])} if INFO_KEY in rank.engine else {})
    if not (saved := megatron_in(rank.client)):
        return RankState(engine, rank.client)
    args = with_scheme(saved.args, naming.scheme == PIPELINE, has_blocks)
    return RankState(engine, rank.client | {"args": replace(rank.client["args"], state=args)})


def _into_megatron(common: Common, target: Target, job: Settings | None) -> tuple[Index, list[str]]:
    naming, order = target.naming, target.qkv or "interleaved"
    has_blocks = target.job.has_qkv_blocks if target.job else order == "blocks"
    if has_blocks and common.settings["positions"] == "rotary":
        raise untranslatable(common.index, f"the target would have {BROKEN_ROTARY}. Use a commit from before it")
    if job:
        _check_job(common, job, target)
    settings = common.settings if job else _settings_for(common, naming)
    if strays := [name for name in common.index.tensors if not tables.first_match(COMMON_NAMES, name)]:
        raise untranslatable(common.index, f"{naming.scheme} has no place for {listed(strays, 3)}")
    rows = megatron.padded_size(common, target, handover.kept_args(common.index).get("padded_vocab_size"))
    index = megatron.with_vocabulary(megatron.with_order(common, order), rows, common.notes)
    config = common.config and common.config.values
    if common.naming.scheme != HF:
        index = handover.out_of_megatron(index, config, Target(naming), [])
    args: dict[str, Any] = {} if job else _args_for(index, settings, rows, target)
    index = handover.into_megatron(megatron.in_megatrons_order(index), args, config, target, common.notes)
    index = megatron.under_scheme(index, naming, settings["num_layers"], HEAD not in index.tensors)
    vocab_size = min(handover.kept_vocab_size(common.index) or rows, common.vocabulary[-1], rows)
    info = {INFO_KEY: vocabulary_info({"original_vocab_size": vocab_size, "padded_vocab_size": rows})}
    rank = _rank_for(RankState(index.training.rank().engine | info, index.training.client_state), naming, has_blocks)
    index = index.with_training(ranks=[rank])
    if naming.scheme == CORE:
        return index, [f"The model's flags: {' '.join(core_flags(settings))} --padded-vocab-size {rows}"]
    return megatron.with_placements(index, vocab_size), _advice(settings, naming, order, rows // target.tp)


def _settings_for(common: Common, naming: Naming) -> Settings:
    """Raises unless flags can build this model."""
    settings, index = common.settings, common.index
    if naming.scheme != CORE and (window := settings["window"]):
        length = min(window, settings["max_position_embeddings"])
        common.notes.append(f"Megatron-DeepSpeed has no sliding window, so keep --seq-length at {length} or below.")
        settings = settings | {"window": None, "max_position_embeddings": length}
    keys = list(differences(settings, settings_of(MegatronInfo(args_of(settings)), naming)))
    if keys := keys or ([] if naming.scheme == CORE else only_in_core(settings)):
        causes = listed([f"{key}={settings[key]!r}" for key in keys])
        raise untranslatable(index, f"it has {causes}, which {naming.scheme} has no flag for")
    return settings


def _args_for(index: Index, settings: Settings, rows: int, target: Target) -> dict[str, Any]:
    args = core_args(settings) if target.naming.scheme == CORE else args_of(settings)
    if handover.kept_args(index).get("padded_vocab_size") == rows:
        return args
    is_usual = target.naming.scheme == CORE and not rows % megatron.USUAL_MULTIPLE
    multiple = megatron.USUAL_MULTIPLE if is_usual else max(rows // target.tp, 1)
    return args | {"padded_vocab_size": rows, "make_vocab_size_divisible_by": multiple}


def _check_job(common: Common, job: Settings, target: Target) -> None:
    found = differences(job, common.settings, target.job and target.job.args.get("seq_length"))
    causes = {key: f"{key} is {own!r}, and the model's {saved!r}" for key, (own, saved) in found.items()}
    common.notes += [f"The job's {causes.pop(key)}." for key in tolerable(found, target)]
    if causes:
        flags = " ".join(launch_flags(common.settings))
        raise ModelMismatchError(
            f"{common.index.path}: is not the model that this job builds. Nothing was loaded. The job's "
            f"{listed(list(causes.values()), 8)}. The model's flags are: {flags}.{overruling(found, target)}"
        )


def _advice(settings: Settings, naming: Naming, order: QkvOrder, multiple: int) -> list[str]:
    flags = [*launch_flags(settings), *["--no-pipeline-parallel"] * (naming.scheme != PIPELINE)]
    side, other = ("since", "interleaved") if order == "blocks" else ("before", "blocks")
    return [
        f"The model's flags: {' '.join(flags)} --make-vocab-size-divisible-by {multiple}",
        f"Its QKV rows are for a Megatron-DeepSpeed from {side} commit 676a482c (December 2024), which added the flag "
        f"--ds-sequence-parallel-fpdt. One from the other side of it would scramble them in silence. For that, "
        f"repeat this command with --qkv {other}.",
    ]


def _tidied(index: Index) -> Index:
    """With each group in the order of the new model, which is how its job lists them."""
    position = {name: at for at, name in enumerate(index.tensors)}
    stages = [
        [Group(group.options, as_saved(index, sorted(group.names, key=position.__getitem__))) for group in groups]
        for groups in index.training.stage_groups
    ]
    is_staged = index.layout.pp > 1
    tensors = {name: tensor if is_staged else replace(tensor, stages=(0,)) for name, tensor in index.tensors.items()}
    return index.with_training(stage_groups=stages).with_model(tensors=tensors)
