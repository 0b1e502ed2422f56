"""Reads the families that come with unickpt, and a user's own."""

from dataclasses import replace
from importlib import resources
from typing import Any, get_args

from unickpt.errors import UsageError, listed
from unickpt.frameworks.megatron.settings import KNOWN
from unickpt.sharding.rules import parse_toml
from unickpt.storage import source
from unickpt.storage.source import PathLike
from unickpt.transforms.attention import QkvOrder
from unickpt.transforms.tables import Row, fields_of
from unickpt.translation.family import Family

BUILT_IN = (
    "gpt2",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "mixtral",
    "qwen3_moe",
)  # the first that fits a Megatron run is chosen
_OPTIONAL: dict[str, Any] = {"prefix": "", "ignored": [], "settings": {}, "defaults": {}, "fixed": {}}
_TYPES = {"model_type": str, "architecture": str, "qkv": str, "config": dict, "tensors": dict}
_NEEDED_SETTINGS = """hidden_size num_layers num_attention_heads vocab_size tied layernorm_epsilon normalization
    positions activation add_bias_linear""".split()


def load_families(path: PathLike | None = None) -> list[Family]:
    """The user's own comes first."""
    families = [_family(_document(name)) for name in BUILT_IN]
    if path is None:
        return families
    if not source.exists(path := source.absolute(path)) or source.is_folder(path):
        raise UsageError(f"{path}: there is no such family file.")
    try:
        return [_family(_completed(parse_toml(source.read_text(path)))), *families]
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: is no family: {error}. See docs/families.md.") from None


def _document(name: str) -> dict[str, Any]:
    return _completed(parse_toml((resources.files(__package__) / "families" / f"{name}.toml").read_text("utf-8")))


def _completed(document: dict[str, Any]) -> dict[str, Any]:
    """With what it takes over from the family that it is `like`."""
    if (like := document.pop("like", None)) not in (None, *BUILT_IN):
        raise ValueError(f"like is {like!r}, not one of {listed(BUILT_IN)}")
    base = _document(like) if like else _OPTIONAL
    merged = {key: base[key] | own for key, own in document.items() if type(own) is type(base.get(key)) is dict}
    if "embedding.word_embeddings" in document.get("tensors", ()):  # a whole table, in an order of its own
        merged.pop("tensors", None)
    if "config" in merged:
        merged["config"] = {key: setting for key, setting in merged["config"].items() if setting is not False}
    return base | document | merged


def _family(document: dict[str, Any]) -> Family:
    types = _TYPES | {key: type(value) for key, value in _OPTIONAL.items()}
    if unknown := sorted(document.keys() - types.keys()):
        raise ValueError(f"it has the unknown key {listed(unknown)}")
    if wrong := [key for key, kind in types.items() if not isinstance(document.get(key), kind)]:
        raise ValueError(f"{listed(wrong)} is missing, or of the wrong type")
    if document["qkv"] not in get_args(QkvOrder):
        raise ValueError('qkv must be "blocks" or "interleaved"')
    rows = dict(_row(name, entry) for name, entry in document["tensors"].items())
    used = [*document["settings"], *map(str, document["config"].values()), *(k for keys in rows.values() for k in keys)]
    if unknown := sorted(set(used) - KNOWN):
        raise ValueError(f"Megatron has no setting {listed(unknown)}. It has {listed(sorted(KNOWN), len(KNOWN))}")
    if lacking := [key for key in _NEEDED_SETTINGS if key not in used]:
        raise ValueError(f"neither [settings] nor [config] gives {listed(lacking)}")
    if not {"embedding.word_embeddings", "output_layer"} <= document["tensors"].keys():
        raise ValueError('[tensors] needs "embedding.word_embeddings" and "output_layer", each in quotes')
    for template in document["ignored"]:
        _check_fields(str(template), ("layer", "path", "rest", "kind"))
    return replace(Family(**document), tensors=rows)


def _row(name: str, entry: Any) -> tuple[Row, tuple[str, ...]]:
    entry = {"split": [entry]} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or set(entry) not in ({"transpose"}, {"split"}, {"split", "sizes"}):
        raise ValueError(f"{name} must be a name, {{ transpose = NAME }} or {{ split = [NAMES], sizes = [SETTINGS] }}")
    parts, sizes = entry.get("split", [entry.get("transpose")]), entry.get("sizes", [])
    if not all(isinstance(each, list) and all(isinstance(word, str) for word in each) for each in (parts, sizes)):
        raise ValueError(f"the names and sizes of {name} must be lists of strings")
    if not parts or len(sizes) not in (0, len(parts)) or any(fields_of(part) != fields_of(name) for part in parts):
        raise ValueError(f"{name} needs a size for each part, and {{layer}} and {{expert}} on both sides or none")
    _check_fields(name, ("layer", "expert"))
    row = Row(f"{name}.{{kind}}", tuple(f"{part}.{{kind}}" for part in parts), transposed="transpose" in entry)
    return row, tuple(sizes)


def _check_fields(template: str, allowed: tuple[str, ...]) -> None:
    if template.count("{") != len(fields := fields_of(template)) or not fields.issubset(allowed):
        raise ValueError(f"{template} may have {listed([f'{{{field}}}' for field in allowed])}, and only once")
