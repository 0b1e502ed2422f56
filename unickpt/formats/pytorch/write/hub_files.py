"""The configuration and the tokenizer that lie beside a Hugging Face model's weights."""

import json
import os
import re
from contextlib import suppress
from typing import Any

from unickpt.containers.output_file import OutputFile, PlainFile
from unickpt.core.index import Index
from unickpt.core.tensor import Tensor
from unickpt.formats.pytorch.names import FILE_SUFFIXES
from unickpt.frameworks.huggingface.config import CONFIG, EMBEDDING, HEAD
from unickpt.frameworks.megatron.dist_checkpoint import TOKENIZER
from unickpt.storage import source
from unickpt.transfer.reader import ViewReader
from unickpt.transfer.samples import are_alike

TEMPLATES = "additional_chat_templates"
COMPANION = re.compile(
    r"(\w+_)?(?<!adapter_)(?<!ds_)(?<!deepspeed_)(?<!fsdp_)config\.json|[\w-]*(vocab|merges|tokens|token_map)[\w.-]*"
    r"|[\w.]*tokenizer[\w.]*(?<!\.pt)|[\w.-]+\.(model|tiktoken|spm|codes)|chat_template\.\w+|dict\.txt"
    r"|(tekken|normalizer|emoji|byte_maps|word_shape|word_pronunciation)\.json"
    r"|(configuration|modeling|tokenization|(image_|video_)?processing|feature_extraction)_\w+\.py"
)


def find(index: Index) -> dict[str, str]:
    """The files' paths, by their names in the export.

    A Trainer saves them above the tag, and verl and Megatron-Core in a folder inside.
    """
    inside = (os.path.join(index.path, name) for name in ("huggingface", TOKENIZER))
    folders = (index.path, *inside, os.path.dirname(index.path))
    return next(filter(None, map(in_folder, folders)), {})


def in_folder(folder: str) -> dict[str, str]:
    if not source.is_folder(folder) or not source.may_list(folder):
        return {}
    files, folders = source.list_folder(folder)
    names = [name for name in files if COMPANION.fullmatch(name) and not name.endswith(FILE_SUFFIXES)]
    if names and TEMPLATES in folders:
        names += [f"{TEMPLATES}/{name}" for name in source.list_folder(os.path.join(folder, TEMPLATES)).files]
    return {name: os.path.join(folder, name) for name in names}


def is_of_the_model(name: str) -> bool:
    return name in (CONFIG, "generation_config.json") or name.startswith(("configuration_", "modeling_"))


def is_of_a_tokenizer(name: str) -> bool:
    return not is_of_the_model(name) and "process" not in name and "feature_extraction" not in name


class Config:
    """The source's config.json, corrected where the exported tensors contradict it."""

    def __init__(self, path: str | None, tensors: dict[str, Tensor], dtype: str, notes: list[str]) -> None:
        self._saved: dict[str, Any] = {}
        with suppress(ValueError, TypeError, RecursionError):
            self._saved = dict(json.loads(source.read_text(path))) if path else {}
        self._config = with_dtype(self._saved, dtype)
        embeddings, heads = ([t for name, t in tensors.items() if kind.fullmatch(name)] for kind in (EMBEDDING, HEAD))
        if self._saved and len(embeddings) == 1 and len(embeddings[0].shape) == 2:
            self._fit(embeddings[0], heads, notes)

    def _fit(self, embedding: Tensor, heads: list[Tensor], notes: list[str]) -> None:
        rows, width = embedding.shape
        text = self._config.get("text_config") or self._config
        if text.get("hidden_size", text.get("n_embd", width)) != width and "embedding_size" not in text:
            notes.append(f"{CONFIG} may be another model's: it does not have the width {width} of {embedding.name}.")
        elif text.get("vocab_size", rows) != rows:
            notes.append(f"{CONFIG} now has the vocab_size {rows} of {embedding.name}, not {text['vocab_size']}.")
            text["vocab_size"] = rows
        is_untied = any(head is not embedding for head in heads)
        if self.ties_embeddings and is_untied and not all(_are_alike(head, embedding) for head in heads):
            notes.append(f"{CONFIG} no longer ties the word embeddings, since the head has weights of its own.")
            self._config["tie_word_embeddings"] = False

    @property
    def ties_embeddings(self) -> bool:
        return self._config.get("tie_word_embeddings") is True

    def corrected_file(self) -> dict[str, OutputFile]:
        if self._config == self._saved:
            return {}
        return {CONFIG: PlainFile(json.dumps(self._config, indent=2).encode() + b"\n")}


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """`from_pretrained` casts the weights to it. The parts of a composite model have their own."""
    changes: dict[str, Any] = {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}
    parts = {key: part for key, part in config.items() if key.endswith("_config") and isinstance(part, dict)}
    parts.pop("quantization_config", None)
    return config | changes | {key: with_dtype(part, dtype) for key, part in parts.items()}


def _are_alike(one: Tensor, other: Tensor) -> bool:
    with ViewReader(checksums=False) as reader:
        return are_alike(one.weight, other.weight, reader)
