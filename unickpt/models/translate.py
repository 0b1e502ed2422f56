"""Translates an index from the scheme that it has to another."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from unickpt.core.edits import apply_transforms, without_wrappers
from unickpt.core.index import Index
from unickpt.core.report import Report
from unickpt.core.training import Group
from unickpt.errors import ModelMismatchError, interpreting, listed
from unickpt.frameworks.deepspeed.group_order import as_saved
from unickpt.frameworks.deepspeed.info import get_deepspeed_info
from unickpt.frameworks.huggingface.config import CONFIG, check_counts
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.frameworks.megatron.dist_checkpoint import CoreInfo
from unickpt.frameworks.megatron.run_config import UNRECORDED
from unickpt.models import convert_progress, hub_files, huggingface, megatron, neox
from unickpt.models.canonical import (
    HF,
    MEGATRON_DEEPSPEED,
    CanonicalModel,
    StatedConfig,
    Target,
    Translated,
    make_translation_error,
    read_config,
)
from unickpt.models.catalog import Settings
from unickpt.models.family import Family
from unickpt.models.into_megatron import find_own_order, into_megatron, within_core, within_megatron_deepspeed
from unickpt.models.schemes import (
    CORE,
    Naming,
    detect_naming,
    is_from_megatron,
)
from unickpt.models.settings import compare_settings, derive_settings
from unickpt.models.torchtitan import forms
from unickpt.models.torchtitan import translate as titan
from unickpt.models.torchtitan.job import TitanJob
from unickpt.models.translation_checks import for_another_implementation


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


def detect_other_trainer(index: Index) -> str | None:
    """The scheme, if it is one that is translated by way of transformers' names."""
    names = without_wrappers(index).model.names
    if neox.get_neox(index):
        return neox.SCHEME
    return forms.SCHEME if forms.EMBEDDING in names and forms.are_its_names(names) else None


def needs_translation(index: Index, target: Target) -> bool:
    if detect_other_trainer(index):
        return True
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


def translate_for_titan(index: Index, job: TitanJob, target: Target, families: Sequence[Family]) -> Index:
    """As `translate_index`. Of the `target` only its base and its strictness count."""

    def translate(source: Index) -> Index:
        report, is_own = Report(target.strict), detect_other_trainer(source) == forms.SCHEME
        hub = source if is_own else translate_index(source, replace(target, naming=Naming(HF)), families)
        earlier = hub.detail(Translated) or Translated(forms.SCHEME if is_own else HF, "", source.saved_layout, [])
        stated = StatedConfig(earlier.config, "the run's settings", is_file=False) if earlier.config else None
        config = stated or find_saved_config(source, target.config)
        result = titan.into_titan(titan.with_optimizer(hub, config, families, job), config, families, job, report)
        result = convert_progress.keep_config(result, config.values) if config and not target.is_live else result
        label, notes = f"{forms.SCHEME} {job.release or ''}".strip(), [*earlier.notes, *report.notes]
        family = config and config.values.get("model_type")
        done = replace(earlier, target=label, notes=notes, config=None, family=family, keeps_model=is_own)
        done = replace(done, source="", target="") if is_own and target.is_live else done
        return _sort_groups(result.with_model(job_names={})).with_omissions(report.omissions).with_detail(done)

    with interpreting(index.path, "a model that can be translated"):
        return apply_transforms(without_wrappers(index), [translate])


def _from_other_trainer(source: Index, scheme: str, target: Target, families: Sequence[Family]) -> Index:
    report, is_final = Report(target.strict), target.naming.scheme == HF
    config = (target.config if is_final else None) or find_saved_config(source, target.config)
    if scheme == neox.SCHEME:
        index, written = neox.to_hub(source, config, report)
        index = huggingface.drop_placements(index).with_detail(replace(get_deepspeed_info(index), layer_files={}))
    else:
        settled = titan.with_optimizer(source, config, families, None)
        index, written = titan.out_of_titan(settled, config, families, report)
    index = _sort_groups(index.with_model(job_names={}, module_versions={})).with_omissions(report.omissions)
    if not (is_final and target.is_live):
        index = convert_progress.keep_config(index, written)
    done = Translated(scheme, HF, source.saved_layout, report.notes, config=written, family=written["model_type"])
    if not is_final:
        index = _translate(index, target, families)
        later = index.detail(Translated) or done
        done = replace(later, source=scheme, notes=[*report.notes, *later.notes])
    return index.with_detail(done)


def _translate(source: Index, target: Target, families: Sequence[Family]) -> Index:
    if scheme := detect_other_trainer(source):
        return _from_other_trainer(source, scheme, target, families)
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
        index, advice = within_core(common, target)
    elif not changes_trainer:
        index = within_megatron_deepspeed(common, target)
    elif target.naming.scheme == HF:
        common = for_another_implementation(common)
        index, written = huggingface.to_hf(common, families, target)
        index = convert_progress.convert_from_megatron(index, written, target, find_own_order(common))
        index = index.with_detail(replace(get_deepspeed_info(index), layer_files={}))
    else:
        _check_base(common, target, families)
        index, advice = into_megatron(for_another_implementation(common), target, job)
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
