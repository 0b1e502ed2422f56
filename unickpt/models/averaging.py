"""The weighted average of several checkpoints of one model."""

from collections.abc import Sequence
from dataclasses import replace

from unickpt.core.dtypes import FLOATS
from unickpt.core.edits import apply_transforms, with_only
from unickpt.core.formulas import average
from unickpt.core.index import Index
from unickpt.core.names import is_parameter_name
from unickpt.core.placement import Placement
from unickpt.core.report import Report
from unickpt.core.tensor import Tensor
from unickpt.errors import ModelMismatchError, UnsupportedCheckpointError, listed
from unickpt.frameworks.huggingface import peft
from unickpt.frameworks.huggingface.config import EMBEDDING, HEAD, Config
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.models.canonical import HF, list_shape_problems
from unickpt.models.catalog import get_built_in
from unickpt.models.class_names import list_tensors
from unickpt.models.settings import compare_settings, derive_settings
from unickpt.models.translate import detect_saved_naming, find_saved_config
from unickpt.transfer.compare import are_equal

# Saves of one model may differ in these. The last three may be left to their defaults, and the shapes show them.
_FREE = """dtype transformers_version use_cache _name_or_path architectures _token_id drop quantization_config
    n_inner head_dim num_key_value_heads""".split()


def average_indexes(indexes: Sequence[Index], weights: Sequence[float], configs: Sequence[Config]) -> Index:
    """The last index, which is the newest, with the averages. They have the same names, and `configs` are theirs."""
    indexes = list(map(_with_tied_head, indexes))
    newest = indexes[-1]
    for index, config in zip(indexes, configs, strict=True):
        if factors := list(filter(peft.is_adapters_own, index.tensors)):
            raise UnsupportedCheckpointError(
                f"{index.path}: is a LoRA run ({listed(factors, 1)}), and the average of its factors is not that of "
                "the models. With --to hf and --base, each is merged first."
            )
        problems = [
            *_compare_tensors(index, newest),
            *_compare_configs(config, configs[-1]),
            *_compare_args(index, newest),
        ]
        if problems:
            raise ModelMismatchError(
                f"{index.path}: is not the model that {newest.path} is: {listed(problems, 3)}. Average checkpoints of "
                "one model."
            )
    tensors = {name: _average(name, indexes, weights) for name in newest.tensors}
    return apply_transforms(newest, [lambda index: index.with_model(tensors=tensors)])


def read_config_values(index: Index) -> Config:
    return stated.values if (stated := find_saved_config(index)) else {}


def _with_tied_head(index: Index) -> Index:
    """Some formats save it apart, and others leave it out."""
    embeddings, heads = (list(filter(kind.fullmatch, index.tensors)) for kind in (EMBEDDING, HEAD))
    if len(embeddings) != 1 or len(heads) != 1:
        return index
    embedding, head = index.tensors[embeddings[0]], index.tensors[heads[0]]
    if not are_equal(head.weight, embedding.weight):
        return index
    (report := Report()).omit_tensors([head], "redundant", "it is tied to the embedding")
    index = with_only(index, {name: embedding if each is head else each for name, each in list_tensors(index).items()})
    return index.with_omissions(report.omissions)


def _compare_tensors(index: Index, newest: Index) -> list[str]:
    """One may hold a tied tensor under more of its names than the other."""
    names = dict.fromkeys([*index.tensors, *newest.tensors])
    own, theirs = ({name: found for name in names if (found := each.model.find(name))} for each in (index, newest))
    problems = list_shape_problems(*({name: each.shape for name, each in side.items()} for side in (own, theirs)))
    pairs = [(own.get(alias), own.get(name)) for alias, name in newest.model.aliases.items()]
    return problems + [
        f"it does not tie {one.name} to {other.name}"
        for one, other in pairs
        if one and other and one is not other and not are_equal(one.weight, other.weight)
    ]


def _compare_configs(one: Config, other: Config) -> list[str]:
    problems = []
    for key in (key for key in one if key in other and not any(word in key for word in _FREE)):
        if isinstance(one[key], dict) and isinstance(other[key], dict):
            problems += [f"in {key}, {problem}" for problem in _compare_configs(one[key], other[key])]
        elif one[key] != other[key]:
            problems.append(f"its {key} is {one[key]!r}, not {other[key]!r}")
    return problems


def _compare_args(index: Index, newest: Index) -> list[str]:
    one, other, naming = get_megatron(index), get_megatron(newest), detect_saved_naming(newest)
    if not one or not other or naming.scheme == HF:
        return []
    own, theirs = (derive_settings(each, naming, get_built_in()) for each in (one, other))
    found = compare_settings(own, theirs)
    return [f"its {key} is {own!r}, not {theirs!r}" for key, (own, theirs) in found.items()]


def _average(name: str, indexes: Sequence[Index], weights: Sequence[float]) -> Tensor:
    tensors = [tensor for index in indexes if (tensor := index.model.find(name))]
    views, newest = [tensor.unpadded(tensor.weight_state) for tensor in tensors], tensors[-1]
    if not all(view.dtype in FLOATS for view in views):
        if is_parameter_name(name) and len(newest.shape) > 1 and newest.role != "buffer" and not name.endswith("bias"):
            raise UnsupportedCheckpointError(
                f"{indexes[-1].path}: {name} is quantised, in a scheme that unickpt does not decode, or complex. Give "
                "the models' full weights."
            )
        return newest
    states = {newest.weight_state: replace(average(views[::-1], weights[::-1]), name=name)}
    return replace(newest, states=states, placement=Placement(), working=None)
