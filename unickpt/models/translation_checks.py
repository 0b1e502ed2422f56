"""Check that a model's settings tell all that it computes, and that a running job builds that model."""

from dataclasses import replace

from unickpt.errors import ModelMismatchError, UsageError, listed
from unickpt.models import huggingface, megatron
from unickpt.models.canonical import (
    HF,
    CanonicalModel,
    Target,
    describe_override,
    list_shape_problems,
    list_tolerated,
    make_translation_error,
)
from unickpt.models.catalog import Settings
from unickpt.models.core_names import find_member
from unickpt.models.flags import list_core_flags, list_launch_flags
from unickpt.models.schemes import (
    CORE,
    EMBEDDING,
)
from unickpt.models.settings import compare_settings, list_core_only


def for_another_implementation(common: CanonicalModel) -> CanonicalModel:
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
    return without_extra_state(common)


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


def without_extra_state(common: CanonicalModel) -> CanonicalModel:
    saved = common.index.model.extra_state
    if lost := [name for name, values in saved.items() if any(value not in (None, [None]) for value in values)]:
        common.report.omit("extra state", "no place", "only the layers that saved it read it", lost)
    return replace(common, index=common.index.with_model(extra_state={}))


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
