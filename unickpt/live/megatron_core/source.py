"""Bring a checkpoint under the keys of a running Megatron-Core job, and refuse one of another model."""

from collections.abc import Mapping, Sequence

from unickpt.core.account import check_transform
from unickpt.core.edits import make_renamer, rename_tensors, without
from unickpt.core.geometry import Shape
from unickpt.core.index import Index
from unickpt.core.report import Report
from unickpt.errors import ModelMismatchError, listed
from unickpt.frameworks.megatron.args import MegatronInfo, get_megatron
from unickpt.frameworks.megatron.dist_checkpoint import CoreInfo
from unickpt.live.request import Request
from unickpt.models import megatron
from unickpt.models.canonical import Target, Translated
from unickpt.models.catalog import Catalog
from unickpt.models.core_keys import list_spellings
from unickpt.models.family import Family
from unickpt.models.quantised import decode
from unickpt.models.schemes import CORE, EMBEDDING, detect_naming
from unickpt.models.settings import compare_settings, derive_settings
from unickpt.models.translate import detect_saved_naming, translate_index


def adapt(
    index: Index, shapes: Mapping[str, Shape], job: MegatronInfo | None, families: Sequence[Family], request: Request
) -> tuple[Index, list[str]]:
    """`shapes` are those of the whole model. Returns the notes too."""
    catalog, naming, notes = families[0].catalog, detect_naming(shapes), list[str]()
    result = rename_tensors(decode(index), make_renamer(request.rename, index.model.names))
    saved = detect_saved_naming(result)
    if job and naming and saved.scheme == CORE and (own := megatron.read_settings(result, saved, catalog)):
        found = compare_settings(derive_settings(job, naming, catalog), own, job.args.get("seq_length"))
        if causes := [f"{key} is {ours!r}, and the run's {theirs!r}" for key, (ours, theirs) in found.items()]:
            request.permit_change(f"The job's {listed(causes, 8)}.", "Give it the run's values.", notes)
    if job and naming and (saved.scheme == CORE or CoreInfo not in index.details):
        target = Target(naming, rows=shapes[EMBEDDING][0], is_live=True, job=job, strict=request.strict)
        result = translate_index(result, target, families)
        notes += translation.notes if (translation := result.detail(Translated)) else []
    result = _with_rows(result, shapes, notes)
    check_transform(index, result)
    return _match(result, shapes, catalog, request, notes), notes


def _with_rows(index: Index, shapes: Mapping[str, Shape], notes: list[str]) -> Index:
    """Megatron pads the vocabulary by its TP. Without `args`, nothing says that rows which it lacks are padding."""
    if EMBEDDING not in shapes or EMBEDDING not in index.tensors:
        return index
    rows, saved, report = shapes[EMBEDDING][0], index.tensors[EMBEDDING].weight.shape[0], Report(notes=notes)
    least = megatron.find_vocabulary(index, get_megatron(index))[0]
    if rows == saved or rows < least:
        return index
    return megatron.with_vocabulary(index, rows, report).with_omissions(report.omissions)


def _match(index: Index, shapes: Mapping[str, Shape], catalog: Catalog, request: Request, notes: list[str]) -> Index:
    keys = {list_spellings(key, catalog)[0]: key for key in shapes}
    index = index.with_model(aliases={})
    index = rename_tensors(index, lambda name: keys.get(list_spellings(name, catalog)[0], name))
    resized = [
        f"{key} as {list(tensor.weight.shape)}, and the job as {list(shapes[key])}"
        for key, tensor in index.tensors.items()
        if shapes.get(key, tensor.weight.shape) != tensor.weight.shape
    ]
    kinds = {"lacks": [key for key in shapes if key not in index.tensors]}
    kinds["also has"] = [name for name in index.tensors if name not in shapes]
    problems = [f"it {verb} {listed(names, 3)}" for verb, names in kinds.items() if names]
    if problems and not resized and all(key.startswith("mtp.") for names in kinds.values() for key in names):
        change = f"The job has other MTP layers than the checkpoint: {'; '.join(problems)}."
        request.permit_change(change, "Give it the run's --mtp-num-layers.", notes)
        return without(index, kinds["also has"])
    if resized or (problems and request.match_strictly):
        problems += [f"it has {listed(resized, 3)}"] if resized else []
        remedy = "" if resized else " If you mean that, load_module_strict=False continues."
        raise ModelMismatchError(
            f"{index.path}: is not this job's model: {'; '.join(problems)}. Nothing was loaded.{remedy}"
        )
    notes += [f"The checkpoint is not quite the job's model: {problem}." for problem in problems]
    return without(index, kinds["also has"])
