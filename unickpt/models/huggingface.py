"""Between the common form and a transformers class."""

from collections.abc import Sequence
from dataclasses import replace

from unickpt.core.details import NeverRounded
from unickpt.core.edits import rename_tensors, replace_tensors, without
from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.core.placement import VALUE, Placement
from unickpt.core.report import Report
from unickpt.errors import ModelMismatchError, UnsupportedCheckpointError, UsageError, listed
from unickpt.frameworks.huggingface import peft
from unickpt.frameworks.huggingface.config import Config, flatten_config, get_architecture
from unickpt.models import mtp, tables
from unickpt.models.autoep import from_autoep
from unickpt.models.canonical import (
    HF,
    CanonicalModel,
    StatedConfig,
    Target,
    describe_override,
    list_shape_problems,
    list_tolerated,
    make_translation_error,
    without_constants,
)
from unickpt.models.catalog import Settings
from unickpt.models.core_names import find_member
from unickpt.models.expert_stacks import unstack_experts
from unickpt.models.family import Family
from unickpt.models.megatron import with_order, with_vocabulary, without_mtp
from unickpt.models.schemes import EMBEDDING, Naming
from unickpt.models.settings import ROUTING, compare_settings
from unickpt.models.vocabulary import with_rows
from unickpt.transfer.compare import are_equal

GIVE_BASE = "Give --base, a folder with the model's config.json"
_ADD_FAMILY = "--family adds one; see docs/families.md"
_FIRST = {"layer": 0, "expert": 0, "kind": "weight"}
_NEVER_GUESSED = ("layernorm_epsilon", "rope_scaling", "activation", "rope_theta", "max_position_embeddings", *ROUTING)
_NO_TOKEN_IDS = dict.fromkeys(
    ("bos_token_id", "eos_token_id", "pad_token_id")
)  # else transformers takes its class's own


def find_family(families: Sequence[Family], config: Config) -> Family | None:
    return next((family for family in families if family.model_type == config.get("model_type")), None)


def to_text_config(families: Sequence[Family], config: StatedConfig) -> StatedConfig:
    """Of a model with towers whose text model is a family, that one's part. Any other stays as it is."""
    values = config.values
    family = next((each for each in families if each.inside.get("model_type", ...) == values.get("model_type")), None)
    if not family:
        return config
    tie = {key: values[key] for key in ("tie_word_embeddings",) if key in values}
    own = {"model_type": family.model_type, "architectures": [family.architecture]}
    return config._replace(values=fields(values.get("text_config")) | tie | own)


def is_a_model(index: Index, families: Sequence[Family]) -> bool:
    """Whether it has the embedding of one of the families, perhaps inside a wrapper."""
    embeddings = tuple({f".{family.embedding.removeprefix(family.prefix)}" for family in families})
    return any(f".{name}".endswith(embeddings) for name in index.model.names)


def _required_family(index: Index, families: Sequence[Family], config: StatedConfig) -> Family:
    if not (family := find_family(families, config.values)):
        known = listed([family.model_type for family in families], len(families))
        kind = config.values.get("model_type")
        cause = f"{config.origin} has the model_type {kind!r}, and the families are {known}"
        raise make_translation_error(index, f"{cause}. {_ADD_FAMILY}")
    return family


def with_prefix(index: Index, family: Family) -> Index:
    """The hub's oldest models lack the base model's prefix, and a training wrapper adds one of its own."""
    names = [*index.tensors, *index.model.aliases]
    if family.embedding in names:
        return index
    if family.embedding.removeprefix(family.prefix) in names:
        return rename_tensors(index, lambda name: name if name == family.head else family.prefix + name)
    wrapper = next((name.removesuffix(family.embedding) for name in names if name.endswith(f".{family.embedding}")), "")
    return rename_tensors(index, lambda name: name.removeprefix(wrapper))


def without_tied_head(index: Index, embedding: str, head: str, is_tied: bool, report: Report) -> Index:
    """With the embedding under its own name, and no head unless it has weights of its own."""
    if index.model.aliases.get(embedding) == head:
        index = rename_tensors(index, lambda name: {embedding: head, head: embedding}.get(name, name))
    own, other = index.tensors.get(head), index.tensors.get(embedding)
    if not (is_tied and own and other and are_equal(own.weight, other.weight)):
        return without(index, [head]) if index.model.aliases.get(head) == embedding else index
    if len(own.states) > len(other.states):
        index = rename_tensors(index, lambda name: {embedding: head, head: embedding}.get(name, name))
    report.omit_tensors([index.tensors[head]], "redundant", "it is tied to the embedding")
    return without(index, [head])


def check_tensors(index: Index, family: Family, settings: Settings, origin: str) -> None:
    """Raises unless the tensors are those of the class, with these settings."""
    shapes = {name: tensor.shape for name, tensor in index.tensors.items()}
    rows = [entry.row for entry in family.tensors if not entry.is_join]
    undeclared = [row for row in rows if not find_member(row.whole.format(**_FIRST), family.catalog)[0]]
    further = [part for row in undeclared for part in row.parts]
    if problems := list_shape_problems(shapes, family.shapes(settings), tables.select_matching(further, shapes)):
        raise ModelMismatchError(
            f"{index.path}: is not the {family.architecture} that {origin} describes: {'; '.join(problems)}. Give the "
            "configuration of the model that was trained."
        )


def read_settings(family: Family, config: StatedConfig) -> Settings:
    try:
        settings = family.settings_in(config.values)
        family.shapes(
            settings | {"num_layers": 1, "vocab_size": 1, "tied": True, "num_experts": settings["num_experts"] and 1}
        )
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        keys = {setting: key for key, setting in family.config.items()}
        cause = f"it lacks {keys.get(error.args[0], error)}" if isinstance(error, KeyError) else error
        raise UsageError(
            f"{config.origin}: is not a complete configuration of a {family.architecture}: {cause}."
        ) from None
    return settings


def from_hf(
    index: Index, families: Sequence[Family], config: StatedConfig | None, job: Settings | None, report: Report
) -> CanonicalModel:
    """Without a configuration, a running `job` says what the model is."""
    if any(map(peft.is_adapters_own, index.tensors)):
        raise make_translation_error(
            index, "it is a LoRA run. Merge it first, with `unickpt convert --to hf --base DIR`"
        )
    if config:
        config = to_text_config(families, config)
        family = _required_family(index, families, config)
        settings = read_settings(family, config)
        if causes := list(dict.fromkeys(family.unlike_megatron(config.values))):
            raise make_translation_error(
                index, f"in {config.origin}, {listed(causes)}, which Megatron has no setting for"
            )
    elif job:
        family, settings = choose_family(index, [each for each in families if is_a_model(index, [each])], job), job
        report.note("It has no config.json, so the model is taken to have the job's heads and epsilon.")
    else:
        raise UsageError(f"{index.path}: has no config.json beside it, to tell its heads and its epsilon. {GIVE_BASE}.")
    index = without_constants(with_prefix(_without_towers(index, family, report), family), family.ignored, report)
    index, mtp_layers = mtp.from_files(index, family, settings["num_layers"], report)
    index = unstack_experts(from_autoep(index), family)
    index = without_tied_head(index, family.embedding, family.head, settings["tied"], report)
    was_tied, embedding = family.head not in index.tensors, index.tensors.get(family.embedding)
    rows = embedding.shape[0] if embedding and embedding.shape else 1
    settings = settings | {"vocab_size": rows, "tied": was_tied and settings["tied"], "mtp_num_layers": mtp_layers}
    check_tensors(index, family, settings, config.origin if config else "the job")
    if index.model.aliases:
        raise make_translation_error(index, f"it ties {listed(list(index.model.aliases), 3)}, which Megatron cannot")
    splits, joins = family.make_table(settings)
    report.notes += family.list_notes(settings)
    return CanonicalModel(
        index=_with_buffers(tables.fuse(tables.split(drop_placements(index), joins), splits), family),
        naming=Naming(HF),
        catalog=family.catalog,
        settings=settings,
        qkv=family.qkv,
        vocabulary=range(rows, rows + 1),
        config=config,
        report=report,
        family=family.model_type,
    )


def _without_towers(index: Index, family: Family, report: Report) -> Index:
    """The text model of a checkpoint that has more, as `from_pretrained` takes it into the family's class."""
    prefix = family.inside.get("prefix")
    if not prefix or not any(name.startswith(prefix) for name in index.tensors):
        return index
    others = [index.tensors[name] for name in tables.select_matching(family.inside.get("others", []), index.tensors)]
    if trained := [tensor.name for tensor in others if len(tensor.states) > 1]:
        problem = f"{index.path}: also trains {listed(trained, 2)}, and only its text model is translated."
        report.refuse_if_strict(UnsupportedCheckpointError, problem, "that will do")
    report.omit_tensors(others, "no place", "only the text model is translated")
    index = without(index, [tensor.name for tensor in others])
    return rename_tensors(index, lambda name: family.prefix + name[len(prefix) :] if name.startswith(prefix) else name)


def _with_buffers(index: Index, family: Family) -> Index:
    """A class's files do not say which tensors are buffers. Megatron keeps those in fp32."""
    names = [f"{module.name}.{kind}" for module in family.catalog.modules for kind in module.buffers]
    found = (index.tensors[name] for name in tables.select_matching(names, index.tensors))
    buffers = {
        each.name: [replace(each, role="buffer", dtype="float32", states={VALUE: each.weight})]
        for each in found
        if len(each.states) == 1
    }
    return replace_tensors(index, buffers) if buffers else index


def drop_placements(index: Index) -> Index:
    """Without placements, which hold for the other side's layers, nor the padding that they tell of."""
    placed = [tensor for tensor in index.tensors.values() if tensor.placement != Placement()]
    plain = {t.name: [replace(with_rows(t, t.shape[0]), placement=Placement())] for t in placed if t.shape}
    return replace_tensors(index, plain)


def choose_family(index: Index, families: Sequence[Family], settings: Settings, length: int | None = None) -> Family:
    misfits = [family.misfits(settings, length) for family in families]
    closest = min(range(len(families)), key=lambda at: len(misfits[at]))
    if misfits[closest]:
        raise make_translation_error(
            index,
            f"no family's class computes what this Megatron model does. For {families[closest].architecture}, "
            f"{listed(list(dict.fromkeys(misfits[closest])), 8)}. {_ADD_FAMILY}",
        )
    return families[closest]


def to_hf(common: CanonicalModel, families: Sequence[Family], target: Target) -> tuple[Index, Config]:
    """The index under the class's names, and the configuration to build it with."""
    given = target.config or common.config
    given = given and to_text_config(families, given)
    common = common if target.is_folder else without_mtp(common, "the class builds no MTP layers")
    index = common.index
    choices = [_required_family(index, families, given)] if given else families
    settings = (choices[0].stated_in(given.values) if given else {}) | common.settings
    family = choose_family(index, choices, settings, common.length)
    config = _merge_config(family.config_for(settings), given, common.report)
    depth, mtp_layers = settings["num_layers"], settings["mtp_num_layers"] or 0
    if target.is_folder and "count" in family.mtp:
        config[family.mtp["count"]] = mtp_layers
    common.report.notes += family.list_notes(settings)
    if lacking := [
        key for key, setting in family.config.items() if setting in _NEVER_GUESSED and setting not in settings
    ]:
        raise UsageError(f"{index.path}: does not record the model's {listed(lacking)}. {GIVE_BASE}, which states it.")
    if given:
        _check_architecture(index, family, given)
        _check_config(common, family, StatedConfig(config, given.origin), settings, target)
    config["vocab_size"] = rows = _rows(common, target, config["vocab_size"], given)
    index = with_vocabulary(with_order(common, family.qkv), rows, common.report)
    if strays := [name for name in index.tensors if not tables.find_first_match(family.sources, name)]:
        raise make_translation_error(index, f"a {family.architecture} has no place for {listed(strays, 3)}")
    splits, joins = family.make_table(settings)
    index = drop_placements(tables.split(index, splits))
    index = tables.fuse(index, joins) if joins else index
    names = sorted(index.tensors, key=tables.make_sort_key(family.names))
    aliases = {family.head: family.embedding} if settings["tied"] else {}
    index = index.with_model(tensors={name: index.tensors[name] for name in names}, aliases=aliases)
    index = mtp.to_files(index, family, depth, mtp_layers)
    buffers = [tensor.name for tensor in index.model.with_role("buffer") if tensor.dtype == "float32"]
    return (index.with_detail(NeverRounded(buffers)) if buffers else index), config


def _check_architecture(index: Index, family: Family, config: StatedConfig) -> None:
    """A running job's configuration may still name the class that it was published as."""
    if config.is_file and (stated := get_architecture(config.values)) not in (None, family.architecture):
        raise ModelMismatchError(
            f"{config.origin}: names the class {stated}, but {index.path} becomes a {family.architecture}. Give the "
            "configuration of that class."
        )


def _merge_config(derived: Config, given: StatedConfig | None, report: Report) -> Config:
    if not given:
        report.note("Megatron records no token ids, so config.json has none. --base supplies them, and the tokenizer.")
        return derived | _NO_TOKEN_IDS
    stated = flatten_config(given.values)
    lacking = {key: value for key, value in derived.items() if stated.get(key) is None}
    if "rope_parameters" in given.values and not lacking.get("rope_scaling", True):  # a null would replace them
        del lacking["rope_scaling"]
    merged = given.values | lacking
    return merged | {"architectures": derived["architectures"]}


def _check_config(
    common: CanonicalModel, family: Family, config: StatedConfig, settings: Settings, target: Target
) -> None:
    keys = {setting: key for key, setting in family.config.items()}
    found = compare_settings(read_settings(family, config), settings, common.length)
    tolerated = list_tolerated(found, target)
    causes = {key: f"{keys.get(key, key)} is {own!r}, and the run's {run!r}" for key, (own, run) in found.items()}
    common.report.notes += [f"In {config.origin}, {causes.pop(key)}." for key in tolerated]
    if problems := [*dict.fromkeys(family.unlike_megatron(config.values)), *causes.values()]:
        raise ModelMismatchError(
            f"{common.index.path}: is not the model that {config.origin} describes: {listed(problems, 8)}. Give it the "
            f"run's values.{describe_override(found, target)}"
        )


def _rows(common: CanonicalModel, target: Target, stated: int, given: StatedConfig | None) -> int:
    """Padding may be cut or kept. Only a running job, or --padded-vocab-size, may ask for more than there is."""
    rows, least = target.rows or stated, common.vocabulary[0]
    most = common.index.tensors[EMBEDDING].weight.shape[0]
    if type(rows) is not int or rows < least or (rows > most and not (target.rows or target.is_live)):
        origin = f"{given.origin} has a vocab_size of" if given and not target.rows else "--padded-vocab-size is"
        raise ModelMismatchError(
            f"{common.index.path}: has {least} tokens in {most} rows, but {origin} {rows}. Give a size between them."
        )
    return rows
