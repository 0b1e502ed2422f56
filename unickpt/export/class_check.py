"""Prove that the class in a config.json finds every weight in an export, and has a place for all that was trained.

The evidence is a family's table, the weights that transformers saved with that configuration, or transformers itself.
"""

import os
from collections.abc import Mapping

from unickpt.containers import safetensors
from unickpt.core.edits import without
from unickpt.core.geometry import Shape
from unickpt.core.index import Index
from unickpt.core.tensor import Tensor
from unickpt.errors import ModelMismatchError, UnsupportedCheckpointError, listed
from unickpt.export.base_model import Base
from unickpt.formats.pytorch.write import state_dicts
from unickpt.frameworks.huggingface.config import HEAD, get_architecture, is_vocabulary, list_contradictions, read_json
from unickpt.frameworks.huggingface.trainer_folder import TRAINER_STATE
from unickpt.models import class_probe, expert_stacks, huggingface
from unickpt.models.canonical import StatedConfig
from unickpt.models.class_names import describe_tensors
from unickpt.models.family import Family
from unickpt.models.hub_config import get_tie
from unickpt.storage import source

_GIVE_BASE = "Give --base the folder of the model that the run began with, or one with the run's own config.json"


def check_class(index: Index, config: StatedConfig, family: Family | None, base: Base | None, cause: str) -> str:
    """Raises unless the tensors are the class's, and returns that. `cause` is why transformers has not told it."""
    architecture, tensors = get_architecture(config.values), state_dicts.list_weights(index)
    is_quantised = "quantization_config" in config.values
    if family and architecture in (None, family.architecture) and not is_quantised:
        if not any(family.unlike_megatron(config.values)):
            _check_by_table(index, config, family)
            return family.architecture
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    published = _list_published(config, base)
    if architecture and any(_is_same_model(shapes, own, config) for own, is_proof in published if is_proof):
        return architecture
    try:
        return _check_by_transformers(index, config, tensors, {name for own, _ in published for name in own}, cause)
    except (ModelMismatchError, UnsupportedCheckpointError):
        if problems := [] if is_quantised else list(list_contradictions(config.values, shapes)):  # they say it better
            raise ModelMismatchError(
                f"{config.origin}: is not of the model in {index.path}: {listed(problems, 3)}. {_GIVE_BASE}."
            ) from None
        raise


def _check_by_table(index: Index, config: StatedConfig, family: Family) -> None:
    settings = huggingface.read_settings(family, config)
    index = expert_stacks.unstack_experts(index, family)
    if settings["tied"] and family.embedding in index.tensors:
        index = without(index, [family.head])
    elif tensor := index.model.find(family.embedding):  # the head may be the one that owns their data
        tensors = {name: each for name, each in index.tensors.items() if not (settings["tied"] and each is tensor)}
        index = index.with_model(tensors=tensors | {family.embedding: tensor})
    huggingface.check_tensors(index, family, settings, config.origin)


def _list_published(config: StatedConfig, base: Base | None) -> list[tuple[dict[str, Shape], bool]]:
    """The weights that lie with a configuration of this class, and whether they can stand for the class.

    A Trainer's can, and a base's. Beside any other config.json they may be just what is in doubt.
    """
    found = []
    folders = [Base(os.path.dirname(config.origin))] if config.is_file else []
    for folder in dict.fromkeys([*folders, *([base] if base and base.has_config else [])]):
        stated = read_json(folder.config.origin)
        if get_architecture(stated) != get_architecture(config.values) or not (weights := folder.weights()):
            continue
        is_trusted = (base and folder.folder == base.folder) or source.exists(f"{folder.folder}/{TRAINER_STATE}")
        is_ours = any(_is_written_by_unickpt(path) for path in weights.origin.files[:2])
        shapes = {name: tensor.shape for name, tensor in state_dicts.list_weights(weights).items()}
        found.append((shapes, bool(is_trusted) and not is_ours and _has_same_sizes(stated, config)))
    return found


def _has_same_sizes(stated: dict[str, object], config: StatedConfig) -> bool:
    """Whether only keys differ that an export corrects, or that no tensor depends on."""
    free = ("vocab_size", "tie_word_embeddings", "dtype", "torch_dtype", "transformers_version", "use_cache")
    keys = (stated.keys() | config.values.keys()).difference(free)
    return all(stated.get(key) == config.values.get(key) for key in keys if not key.endswith("_token_id"))


def _is_written_by_unickpt(path: str) -> bool:
    return path.endswith(".safetensors") and safetensors.CHECKSUMS in safetensors.load(path).metadata


def _is_same_model(shapes: Mapping[str, Shape], published: Mapping[str, Shape], config: StatedConfig) -> bool:
    """But for the rows of the vocabulary, and a head that only one of the two ties."""
    rows = config.values.get("vocab_size")
    wanted = {name: (rows, *shape[1:]) if rows and is_vocabulary(name) else shape for name, shape in published.items()}
    lacking = [name for name in wanted if shapes.get(name) != wanted[name]]
    if get_tie(config.values):
        lacking = [name for name in lacking if not HEAD.fullmatch(name)]
    return not lacking and all(name in wanted or HEAD.fullmatch(name) for name in shapes)


def _check_by_transformers(
    index: Index, config: StatedConfig, tensors: Mapping[str, Tensor], published: set[str], cause: str
) -> str:
    """What the class drops does no harm if it is a buffer, or if the model was published with it."""
    if not (architecture := get_architecture(config.values)):
        raise _unproven(index, config, cause or "it names no class")
    try:
        found = class_probe.ask("try_loading", config.values, architecture, describe_tensors(tensors))
    except class_probe.Unanswered as error:
        raise _unproven(index, config, str(error)) from None
    buffers = {name for name, tensor in tensors.items() if tensor.role == "buffer"}
    missing, mismatched = found["missing"], found["mismatched"]
    unexpected = [name for name in found["unexpected"] if name not in published | buffers]
    if "quantization_config" in config.values:  # each scheme has names and shapes of its own inside a module
        modules = {name.rpartition(".")[0] for name in tensors}
        missing, unexpected, mismatched = [name for name in missing if name.rpartition(".")[0] not in modules], [], []
    kinds = {"lacks": missing, "also has": unexpected, "has": mismatched}
    if problems := [f"it {verb} {listed(names, 3)}" for verb, names in kinds.items() if names]:
        raise ModelMismatchError(
            f"{index.path}: is not the {architecture} that {config.origin} describes: {'; '.join(problems)}. "
            f"{_GIVE_BASE}. --to safetensors writes the tensors under the run's own names."
        )
    return architecture


def _unproven(index: Index, config: StatedConfig, cause: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{index.path}: nothing shows that it holds the model that {config.origin} describes: no family has that "
        f"class, and {cause}. Give --base, a folder with that class's config.json and weights. --to safetensors "
        "writes the tensors under the run's own names."
    )
