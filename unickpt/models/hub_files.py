"""Find the configuration and the tokenizer that belong to a Hugging Face model.

An export may be published, so a file is taken only if it is on a list, or if the model's own files name it.
"""

import os
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from unickpt.containers import safetensors
from unickpt.containers.torch_load import TORCH_SUFFIXES
from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.frameworks.deepspeed.names import POINTERS
from unickpt.frameworks.huggingface.config import CONFIG, read_json
from unickpt.frameworks.huggingface.trainer_folder import TRAINER_STATE
from unickpt.frameworks.megatron.dist_checkpoint import TOKENIZER, TRACKER, VERL_PART
from unickpt.storage import source
from unickpt.transfer.destination import is_inside

TEMPLATES = "additional_chat_templates"
_OF_MODELS = (CONFIG, "generation_config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json")
_OF_SENTENCES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
SENTENCE_MODULE = re.compile(r"[0-9]+_\w+")
_OF_PROCESSORS = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "audio_tokenizer_config.json",
)
_OF_TOKENIZERS = """tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json chat_template.jinja
    chat_template.json vocab.json vocab.txt merges.txt tokenizer.model tokenizer.model.v3 tokenizer.model.v7 tekken.json
    tiktoken.model spiece.model spm.model spm_char.model sentencepiece.model sentencepiece.bpe.model source.spm
    target.spm target_vocab.json vocab-src.json vocab-tgt.json entity_vocab.json bpe.codes dict.txt normalizer.json
    emoji.json byte_maps.json word_shape.json word_pronunciation.json prophetnet.tokenizer""".split()
LISTED = frozenset([*_OF_MODELS, *_OF_PROCESSORS, *_OF_TOKENIZERS])
_OF_WEIGHTS = (*TORCH_SUFFIXES, safetensors.SUFFIX, ".index.json")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:(\w+)|\s+import\s+(\w+))", re.MULTILINE)
_QUOTED = re.compile(r"""["']([\w.-]+)["']""")


class Companions(NamedTuple):
    """The files that go with a checkpoint's weights."""

    paths: dict[str, str]  # by their names in an export
    are_own: bool  # saved with the checkpoint, and not merely found near it


def find(index: Index) -> Companions:
    """A Trainer saves them above the tag, and verl and Megatron-Core in a folder inside.

    Any other folder above counts only if it is the run's own: a Trainer's, one with a pointer, or one that was named.
    """
    parent = os.path.dirname(index.path)
    own = [index.path, *(os.path.join(index.path, name) for name in ("huggingface", "model/huggingface", TOKENIZER))]
    own += [os.path.join(parent, "huggingface")] if os.path.basename(index.path) == VERL_PART else []
    if source.exists(os.path.join(parent, TRAINER_STATE)):
        own.append(parent)
    if paths := next(filter(None, map(find_in_folder, own)), None):
        return Companions(paths, are_own=True)
    is_of_the_run = (
        not source.is_folder(index.path)
        or is_inside(parent, index.origin.given_path or index.path)
        or source.exists(os.path.join(index.path, TRAINER_STATE))
        or any(source.exists(os.path.join(parent, name)) for name in (*POINTERS, TRACKER))
    )
    return Companions(find_in_folder(parent) if is_of_the_run else {}, are_own=False)


def find_in_folder(folder: str) -> dict[str, str]:
    if not source.is_folder(folder) or not source.may_list(folder):
        return {}
    files, folders = source.list_folder(folder)
    names = [name for name in files if name in LISTED]
    if CONFIG in names and '"model_type"' not in source.read_text(os.path.join(folder, CONFIG)):
        names.remove(CONFIG)  # many a job calls its own settings so
    if any(name.endswith(".py") for name in files):
        names += _list_remote_code(folder, files, names)
    if names and TEMPLATES in folders:
        templates = source.list_folder(os.path.join(folder, TEMPLATES)).files
        names += [f"{TEMPLATES}/{name}" for name in templates if name.endswith(".jinja")]
    return {name: os.path.join(folder, name) for name in names}


def find_sentence_modules(folder: str) -> dict[str, str]:
    """sentence-transformers' list of modules, and the settings of those that have no weights, such as its pooling."""
    if not source.is_folder(folder) or not source.exists(f"{folder}/{_OF_SENTENCES[0]}"):
        return {}
    modules = filter(SENTENCE_MODULE.fullmatch, source.list_folder(folder).folders)
    names = [*_OF_SENTENCES, *(f"{module}/{CONFIG}" for module in modules)]
    return {name: path for name in names if source.exists(path := f"{folder}/{name}")}


def _list_remote_code(folder: str, files: Collection[str], names: list[str]) -> list[str]:
    """The modules that an `auto_map` names, those that they import, and the files that a tokenizer's code names."""
    configs = [os.path.join(folder, name) for name in names if name.endswith("config.json")]
    waiting, found = [f"{module}.py" for path in configs for module in _list_mapped_modules(path)], list[str]()
    while waiting:
        if (name := waiting.pop()) not in files or name in found or name in LISTED or name.endswith(_OF_WEIGHTS):
            continue
        found.append(name)
        if name.endswith(".py"):
            code = source.read_text(os.path.join(folder, name))
            waiting += [f"{module or other}.py" for module, other in _RELATIVE_IMPORT.findall(code)]
            waiting += _QUOTED.findall(code) if is_of_a_tokenizer(name) else []
    return sorted(found)


def _list_mapped_modules(path: str) -> Iterator[str]:
    mapped = read_json(path).get("auto_map")
    for classes in mapped if isinstance(mapped, list) else fields(mapped).values():
        for name in classes if isinstance(classes, list) else [classes]:
            yield str(name).rpartition("--")[2].partition(".")[0]


def is_of_the_model(name: str) -> bool:
    return name in _OF_MODELS or (name.endswith(".py") and "tokeniz" not in name and not _is_of_a_processor(name))


def is_of_a_tokenizer(name: str) -> bool:
    return not is_of_the_model(name) and not _is_of_a_processor(name)


def _is_of_a_processor(name: str) -> bool:
    return name in _OF_PROCESSORS or "process" in name or "feature_extraction" in name
