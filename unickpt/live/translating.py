"""Sees whether the job has another implementation of the model than the checkpoint, and translates."""

from unickpt.core.account import check_transform
from unickpt.core.index import Index
from unickpt.core.names import unwrapped
from unickpt.core.report import Report
from unickpt.errors import UnsupportedCheckpointError
from unickpt.frameworks.huggingface import hub_names
from unickpt.frameworks.megatron.job import running
from unickpt.frameworks.megatron.schemes import Naming, naming_of
from unickpt.live.adapter import Adapter
from unickpt.live.request import Request
from unickpt.transforms.renaming import without_wrappers
from unickpt.transforms.transform import transformed
from unickpt.translation import huggingface, megatron
from unickpt.translation.common import HF, StatedConfig, Target, Translated, without_constants
from unickpt.translation.family_files import load_families
from unickpt.translation.translate import saved_naming, translated

_HUB, _JOBS = "the hub's", "the job's configuration"


def for_job(index: Index, adapter: Adapter, request: Request) -> Index:
    """Rank 0 calls it. A `rename` or a `custom_load_fn` says that the user has seen to the names."""
    if request.rename or request.custom_load_fn or index.obstacles:
        return index
    names = {unwrapped(name) for tensor in adapter.live.tensors.values() for name in tensor.names}
    if naming := naming_of(names):
        result = _for_megatron(index, naming, adapter, request)
    elif (config := getattr(adapter.live.root, "config", None)) and hasattr(config, "to_dict"):
        result = _for_transformers(index, names, StatedConfig(config.to_dict(), _JOBS, is_file=False), request)
    else:
        return index
    check_transform(index, result)
    has_optimizer = request.optimizer and adapter.optimizer.partitions
    if result is not index and index.training.is_by_position and has_optimizer:
        raise UnsupportedCheckpointError(
            f"{index.path}: was saved without ZeRO, so its optimizer goes by position, and this job's model has other "
            "parameters. Resume it once under ZeRO-1 with its own model, and save; or load with "
            "load_optimizer_states=False."
        )
    return result


def is_same_model(index: Index) -> bool:
    """Whether the job that saved it had the parameters that the index has now. The hub's names lie only on disk."""
    return (translation := index.detail(Translated)) is None or translation.source in (_HUB, translation.target)


def _for_megatron(index: Index, naming: Naming, adapter: Adapter, request: Request) -> Index:
    if not (job := running()):
        return index
    families, scheduler = load_families(request.family), adapter.scheduler and adapter.scheduler.state_dict()
    if saved_naming(index).scheme == HF and not huggingface.is_a_model(index, families):
        return index
    order = megatron.order_of(naming, job)
    target = Target(naming, order, job.padded_vocab_size, job.tp, None, True, job, scheduler, request.strict)
    return translated(index, target, families)


def _for_transformers(index: Index, names: set[str], config: StatedConfig, request: Request) -> Index:
    if saved_naming(index).scheme == HF and names <= set(without_wrappers(index).model.names):
        return index
    families = load_families(request.family)
    target, report = Target(Naming(HF), config=config, is_live=True, strict=request.strict), Report()
    result = translated(index, target, families)
    family, rows = (
        huggingface.family_of(families, config.values),
        hub_names.TABLES.get(config.values.get("model_type", ""), []),
    )

    def as_in_memory(index: Index) -> Index:
        if family and family.embedding in names and family.embedding.removeprefix(family.prefix) in index.tensors:
            index = without_constants(huggingface.with_prefix(index, family), family.ignored, report)
        return huggingface.with_names_of(index, names, rows)

    if (moved := transformed(result, [as_in_memory])) is result:
        return moved
    moved = moved.with_omissions(report.omissions)
    return moved.with_detail(Translated(_HUB, "this model's", index.layout, [])) if result is index else moved
