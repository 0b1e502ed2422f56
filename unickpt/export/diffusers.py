"""What `--to hf` writes for a diffusers model, whose files have the names in memory."""

from unickpt.core.edits import with_only, without_wrappers
from unickpt.core.index import Index
from unickpt.errors import ModelMismatchError, UnsupportedCheckpointError, UsageError
from unickpt.export.base_model import Base, with_files
from unickpt.export.lora import has_adapter
from unickpt.formats.pytorch.write.hub_folder import HubFolder
from unickpt.frameworks.huggingface.config import CONFIG, DIFFUSERS_CLASS, read_json
from unickpt.models.canonical import list_shape_problems
from unickpt.models.class_names import list_tensors


def is_of_diffusers(base: Base | None) -> bool:
    return bool(base and base.has_config and DIFFUSERS_CLASS in read_json(f"{base.folder}/{CONFIG}"))


def as_diffusers(index: Index, base: Base) -> Index:
    """The base's weights show the class's names and shapes, and supply those that were frozen and not saved."""
    index, path = without_wrappers(index), f"{base.folder}/{CONFIG}"
    if has_adapter(index):
        raise UnsupportedCheckpointError(f"{index.path}: is a LoRA run of a diffusers model. Use --to peft.")
    if not (weights := base.weights()):
        raise UsageError(f"{base.folder}: has no weights, which show a diffusers class's names. Give the whole model.")
    own, theirs = list_tensors(index), list_tensors(weights)
    own = {name: theirs[name] for name in theirs if index.model.frozen_excluded or name in index.model.absent} | own
    if problems := list_shape_problems(*({name: each.shape for name, each in side.items()} for side in (own, theirs))):
        raise ModelMismatchError(
            f"{index.path}: is not the model in {base.folder}: {'; '.join(problems)}. Give --base the folder of the "
            "part that was trained, such as a pipeline's unet."
        )
    return with_only(with_files(index, [path], weights), own).with_detail(HubFolder(read_json(path), {}, []))
