"""Make a config.json agree with the tensors that are exported beside it."""

import json
from collections.abc import Mapping

from unickpt.containers.output_file import PlainFile
from unickpt.core.names import find_first_holders
from unickpt.core.objects import fields
from unickpt.core.report import Report
from unickpt.core.tensor import Tensor
from unickpt.frameworks.huggingface.config import CONFIG, EMBEDDING, HEAD, Config, get_architecture, is_vocabulary
from unickpt.transfer.compare import are_equal

TIE = "tie_word_embeddings"
_TEXT = "text_config"  # the language model's part of a composite configuration


def correct_config(config: Config, tensors: Mapping[str, Tensor], report: Report, resizes: bool = True) -> Config:
    """With the vocabulary and the tie that the tensors have. `tensors` has a tied one under each of its names."""
    embeddings = [tensor for name, tensor in tensors.items() if EMBEDDING.fullmatch(name)]
    heads = [tensor for name, tensor in tensors.items() if HEAD.fullmatch(name)]
    if len(embeddings) != 1 or len(embeddings[0].shape) != 2:
        return config
    text = fields(config.get(_TEXT)) or config
    rows = {tensor.shape[:1] for name, tensor in tensors.items() if is_vocabulary(name)}
    size, stated = embeddings[0].shape[0], text.get("vocab_size")
    if resizes and len(rows) == 1 and stated not in (None, size) and not config.get("is_encoder_decoder"):
        report.note(f"{CONFIG} now has the vocab_size {size} of {embeddings[0].name}, not {stated}.")
        config = _change(config, "vocab_size", size)
    return _correct_tie(config, embeddings[0], heads[0], report) if len(heads) == 1 else config


def fit_sizes(config: Config, changes: set[tuple[int, int]], may_resize: bool, report: Report) -> Config:
    """With the tokens and the labels that a run has. `changes` pair the sizes of its class with the run's."""
    tokens, labels = (fields(config.get(_TEXT)) or config).get("vocab_size"), len(config.get("id2label") or "01")
    for stated, found in sorted(changes):
        if stated == tokens and may_resize:
            report.note(f"{CONFIG} now has the run's vocab_size of {found}, not {stated}.")
            config = _change(config, "vocab_size", found)
        elif stated == labels and (get_architecture(config) or "").endswith("Classification"):
            report.note(f"{CONFIG} now has the run's {found} labels, without names.")
            names = {str(number): f"LABEL_{number}" for number in range(found)}
            config = config | {"id2label": names, "label2id": {name: int(number) for number, name in names.items()}}
    return config


def _correct_tie(config: Config, embedding: Tensor, head: Tensor, report: Report) -> Config:
    """`from_pretrained` ties by the configuration, whatever the files hold. Many classes tie if it says nothing."""
    stated = get_tie(config)
    if head is embedding:
        return config if stated else _change(config, TIE, True) | {TIE: True}
    if stated is False or are_equal(head.unpadded(head.weight_state), embedding.unpadded(embedding.weight_state)):
        return config
    if stated:
        report.note(f"{CONFIG} no longer ties the word embeddings, since the head has weights of its own.")
    return _change(config, TIE, False) | {TIE: False}


def get_tie(config: Config) -> bool | None:
    """Whether it ties the head to the embedding; None if it leaves that to the class."""
    stated = config.get(TIE, fields(config.get(_TEXT)).get(TIE))
    return None if stated is None else bool(stated)


def _change(config: Config, key: str, value: object) -> Config:
    """Wherever it has the key."""
    text = fields(config.get(_TEXT))
    return config | ({key: value} if key in config else {}) | ({_TEXT: text | {key: value}} if key in text else {})


def drop_tied_head(
    config: Config, tensors: Mapping[str, Tensor], report: Report
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors to write, and the further names of tied ones. transformers ties the head; other names get a copy.

    `config` has been corrected, so a head that it ties is the embedding, or equal to it.
    """
    embeddings = [name for name in tensors if EMBEDDING.fullmatch(name)]
    heads = [name for name in tensors if HEAD.fullmatch(name)] if get_tie(config) else []
    owners = dict(tensors)
    if len(embeddings) == len(heads) == 1 and len(tensors[embeddings[0]].shape) == 2:
        if (head := tensors[heads[0]]) is not tensors[embeddings[0]]:
            report.omit_tensors([head], "redundant", "it is tied to the embedding")
            owners[heads[0]] = tensors[embeddings[0]]
    aliases = dict(find_first_holders({name: id(owners[name]) for name in sorted(owners, key=heads.__contains__)}))
    return {name: tensor for name, tensor in owners.items() if not (name in aliases and name in heads)}, aliases


def set_dtype(config: Config, dtype: str) -> Config:
    """`from_pretrained` casts the weights to it. The parts of a composite model have their own."""
    changes: Config = {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}
    parts = {key: part for key, part in config.items() if key.endswith("_config") and isinstance(part, dict)}
    parts.pop("quantization_config", None)
    return config | changes | {key: set_dtype(part, dtype) for key, part in parts.items()}


def render_config(config: Config) -> PlainFile:
    return PlainFile(json.dumps(config, indent=2).encode() + b"\n")
