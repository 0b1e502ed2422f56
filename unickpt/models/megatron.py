"""Between the common form and Megatron's three schemes."""

from dataclasses import replace
from typing import Any

from unickpt.core.edits import apply_transforms, replace_tensors, without
from unickpt.core.geometry import round_up
from unickpt.core.index import Index
from unickpt.core.objects import Global, Inert
from unickpt.core.placement import Placement
from unickpt.core.report import Omission, Report
from unickpt.core.view_ops import narrow
from unickpt.errors import UsageError, listed
from unickpt.frameworks.deepspeed.info import get_deepspeed_info
from unickpt.frameworks.megatron.args import MegatronInfo, get_megatron
from unickpt.frameworks.megatron.run_config import SETTINGS_FILES
from unickpt.models import core_names, schemes, tables
from unickpt.models.canonical import CanonicalModel, Target, Translated, make_translation_error, without_constants
from unickpt.models.catalog import Catalog, Settings
from unickpt.models.megatron_training import UNKNOWN_ARGS
from unickpt.models.qkv import QkvOrder, reorder_qkv
from unickpt.models.schemes import CORE, DEEPSPEED_NAMES, EMBEDDING, HEAD, PIPELINE, QKV, Naming
from unickpt.models.settings import BROKEN_ROTARY, PLAIN_VALUES, derive_settings, with_what_shapes_tell
from unickpt.models.tp_rules import make_preset_rules
from unickpt.models.vocabulary import with_rows

KEEP_NAMES = "--to safetensors writes the weights under Megatron's own"
USUAL_MULTIPLE = 128  # of the padded vocabulary, on each TP rank


def get_qkv_order(naming: Naming, megatron: MegatronInfo | None) -> QkvOrder | None:
    if naming.scheme == CORE or naming.uses_transformer_engine:
        return "interleaved"
    return megatron and ("blocks" if megatron.has_qkv_blocks else "interleaved")


def read_settings(index: Index, naming: Naming, catalog: Catalog) -> Settings | None:
    """Those that the run has recorded."""
    try:
        return derive_settings(megatron, naming, catalog) if (megatron := get_megatron(index)) else None
    except ValueError as error:
        raise make_translation_error(index, f"in its `args`, {error}") from None


def from_megatron(
    index: Index, naming: Naming, catalog: Catalog, report: Report, assumed: Settings | None = None
) -> CanonicalModel:
    """The `assumed` settings stand in for those that the run has not recorded."""
    megatron, recorded = get_megatron(index), read_settings(index, naming, catalog)
    is_told = bool(recorded or assumed)
    settings = (assumed or {}) | (recorded or {}) if is_told else dict(PLAIN_VALUES)
    if naming.scheme != CORE and (experts := settings["num_experts"] or settings["num_experts_switch"]):
        raise make_translation_error(index, f"num_experts is {experts}, and no table has Megatron-DeepSpeed's experts")
    depth = schemes.count_pipeline_layers(index.model.names) if naming.scheme == PIPELINE else 0
    rows = [] if naming.layers else schemes.make_table(naming, depth, schemes.is_tied_pipeline(index.model.names))
    index = without_constants(without(index, index.model.aliases), schemes.NEVER_LEARNED, report)
    if naming.layers:
        _refuse_strays(index, core_names.list_unknown_keys(index, catalog))
        depth, settings["mtp_num_layers"] = core_names.count_layers(index, naming.layers)
        index = core_names.from_core(index, catalog, naming.layers)
    else:
        wholes = [row.whole for row in rows]
        _refuse_strays(index, [name for name in index.tensors if not tables.find_first_match(wholes, name)])
        index = tables.split(index, rows)
    shapes = {name: tensor.weight.shape for name, tensor in index.tensors.items()}
    vocabulary = find_vocabulary(index, megatron, None if recorded or not assumed else assumed.get("vocab_size"))
    settings = with_what_shapes_tell(settings, shapes) if is_told else settings | {"tied": HEAD not in shapes}
    settings |= {"vocab_size": vocabulary[-1], "num_layers": settings.get("num_layers", depth or _depth(index))}
    order = get_qkv_order(naming, megatron)
    settings = catalog.complete(settings)
    return CanonicalModel(index, naming, catalog, settings, order, vocabulary, report=report, has_settings=is_told)


def _refuse_strays(index: Index, strays: list[str]) -> None:
    if strays:
        raise make_translation_error(index, f"no table of Megatron's names has {listed(strays, 3)}. {KEEP_NAMES}")


def _depth(index: Index) -> int:
    return len({name.split(".")[1] for name in index.tensors if name.startswith("layers.")})


def find_vocabulary(index: Index, megatron: MegatronInfo | None, least: int | None = None) -> range:
    """Only Megatron-DeepSpeed and unickpt record the size without padding. Otherwise the arguments bound it."""
    embedding, args = index.tensors[EMBEDDING], megatron.args if megatron else {}
    rows = embedding.weight.shape[0]
    if size := index.vocab_size:
        return range(size, size + 1)
    if least:
        return range(min(least, rows), rows + 1)
    most_padding = (args.get("make_vocab_size_divisible_by") or 1) * args.get("tensor_model_parallel_size", 1) - 1
    return range(max(rows - most_padding, min(args.get("vocab_size") or 1, rows)), rows + 1)


def require_true_rotary(common: CanonicalModel) -> None:
    """Raises if the run's rotary embeddings are those that only its own Megatron computes."""
    megatron = get_megatron(common.index)
    if megatron and megatron.has_qkv_blocks and common.settings.get("positions") == "rotary":
        raise make_translation_error(common.index, f"it was trained with {BROKEN_ROTARY}")


def note_fused_clamp(common: CanonicalModel) -> None:
    settings, megatron = common.settings, get_megatron(common.index)
    is_clamped = settings["activation"] == "quick_geglu" and settings["activation_func_clamp_value"]
    if is_clamped and settings["add_bias_linear"] and megatron and megatron.args.get("bias_gelu_fusion"):
        common.report.note(
            "The run's fused activation clamps before it adds the bias, and other implementations after. Their "
            "logits differ where a value reaches the limit."
        )


def with_order(common: CanonicalModel, order: QkvOrder | None) -> Index:
    """The index with its QKV rows in this order."""
    index, settings = common.index, common.settings
    if order is None or common.qkv in (None, order):
        return index
    names = tables.select_matching([QKV], index.tensors)
    return reorder_qkv(index, names, order, settings["num_attention_heads"], settings["num_key_value_heads"])


def choose_padded_size(common: CanonicalModel, target: Target, earlier: int | None) -> int:
    """The rows that the target has. `earlier` is what a Megatron job had, and stays if the target's TP allows."""
    least = common.vocabulary[0]
    if target.rows and target.rows < least:
        flag = "The job's padded vocabulary of" if target.is_live else "--padded-vocab-size"
        raise UsageError(f"{flag} {target.rows} is smaller than the vocabulary of {least} in {common.index.path}.")
    is_kept = earlier and earlier >= common.vocabulary[-1] and earlier % target.tp == 0
    return target.rows or (is_kept and earlier) or round_up(common.vocabulary[-1], USUAL_MULTIPLE * target.tp)


def with_vocabulary(index: Index, rows: int, report: Report) -> Index:
    """With so many rows in the embedding and the head."""
    tensors = [index.tensors[name] for name in (EMBEDDING, HEAD) if name in index.tensors]
    if rows > (before := tensors[0].weight.shape[0]):
        report.note(f"The vocabulary grows from {before} to {rows} rows. Each new one is the mean of the others.")
    elif rows < before:
        report.note(
            f"The {before - rows} rows that pad the vocabulary past {rows} are left out. They took part in Megatron's "
            "softmax, so the loss can shift."
        )
        views = [narrow(view, 0, rows, before - rows) for tensor in tensors for view in tensor.states.values()]
        report.omissions.append(Omission("weights", "no place", "vocabulary padding", [f"rows from {rows}"], views))
    size = min(index.vocab_size or before, before)  # the padding takes no part in the mean
    real = [replace(t, placement=Placement("split", vocab_size=min(size, t.shape[0]))) for t in tensors]
    return replace_tensors(index, {t.name: [replace(with_rows(t, rows), placement=Placement())] for t in real})


def repad_vocabulary(index: Index, rows: int | None) -> Index:
    """Megatron-Core's checkpoint as it is, or with so many rows."""
    info, report = get_megatron(index), Report()
    if rows is None or not info or EMBEDDING not in index.tensors or rows == index.tensors[EMBEDDING].shape[0]:
        return index
    if rows < (least := find_vocabulary(index, info)[0]):
        raise UsageError(f"--padded-vocab-size {rows} is smaller than the vocabulary of {least} in {index.path}.")
    index = apply_transforms(index, [lambda index: with_vocabulary(index, rows, report)])
    index = with_args(index, {"padded_vocab_size": rows})
    return index.with_detail(Translated("", "", index.saved_layout, report.notes)).with_omissions(report.omissions)


def with_args(index: Index, changes: dict[str, Any]) -> Index:
    """With its arguments changed. A file of settings would no longer be true, so `args` takes its place."""
    if not (info := get_megatron(index)):
        return index
    rank = index.training.rank()
    own = info.args if "args" in rank.client else UNKNOWN_ARGS | info.args
    client = {key: value for key, value in rank.client.items() if key not in SETTINGS_FILES}
    client["args"] = Inert(Global("argparse", "Namespace"), new=True, state=own | changes)
    return index.with_training(ranks=[replace(rank, client=client)])


def without_mtp(common: CanonicalModel, cause: str) -> CanonicalModel:
    index, depth = common.index, common.settings["num_layers"]
    if not common.settings["mtp_num_layers"]:
        return common
    names = [name for name in index.tensors if (core_names.find_member(name, common.catalog)[1] or 0) >= depth]
    common.report.omit_tensors([index.tensors[name] for name in names], "no place", cause)
    return replace(common, index=without(index, names), settings=common.settings | {"mtp_num_layers": 0})


def sort_in_megatrons_order(index: Index, catalog: Catalog) -> Index:
    names = sorted(index.tensors, key=tables.make_sort_key((*DEEPSPEED_NAMES, *catalog.members)))
    return index.with_model(tensors={name: index.tensors[name] for name in names})


def apply_scheme(index: Index, naming: Naming, catalog: Catalog, layers: int, is_tied: bool) -> Index:
    """From the common names to the scheme's, with the layer files that a pipeline has."""
    if naming.layers:
        index = core_names.to_core(index, catalog, naming.layers, layers)
    else:
        index = tables.fuse(index, schemes.make_table(naming, layers, is_tied))
    info, stages = get_deepspeed_info(index), {}
    if naming.scheme == PIPELINE:
        index = index.with_model(aliases=schemes.list_tied_aliases(index.tensors))
        numbers = {name.partition(".")[0] for name in (*index.tensors, *index.model.aliases)}
        stages = {layer: info.layer_files.get(layer, 0) for layer in sorted(map(int, filter(str.isdigit, numbers)))}
    return index.with_detail(replace(info, layer_files=stages))


def with_placements(index: Index, vocab_size: int) -> Index:
    """How the job whose arguments the index now has cuts each tensor."""
    if not (megatron := get_megatron(index)):
        return index
    rules = make_preset_rules(megatron, vocab_size)
    tensors = {name: replace(t, placement=rules.find(name) or t.placement) for name, t in index.tensors.items()}
    return index.with_model(tensors=tensors).with_origin(rules_used=[rules.origin])
