"""A family is one class of transformers, as a table of Megatron's settings and tensors. Read ours, and a user's own."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any, get_args

from unickpt.core.geometry import Shape
from unickpt.core.objects import fields
from unickpt.errors import UsageError, listed
from unickpt.frameworks.huggingface.config import Config, flatten_config
from unickpt.models.qkv import QkvOrder
from unickpt.models.schemes import EMBEDDING, HEAD
from unickpt.models.settings import ACTIVATIONS, KNOWN, PLAIN_VALUES, Settings, compare_settings, compute_shapes
from unickpt.models.tables import Row, find_first_match, list_fields
from unickpt.sharding.rules import parse_toml
from unickpt.storage import source
from unickpt.storage.source import PathLike

_SAME_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "gelu_python": "gelu"}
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


@dataclass(frozen=True)
class Family:
    """The fields are the keys of its file; see docs/families.md."""

    model_type: str
    architecture: str
    prefix: str
    qkv: QkvOrder
    ignored: list[str]
    settings: Settings
    config: dict[str, str]
    defaults: Config
    fixed: Config
    tensors: dict[Row, tuple[str, ...]]  # with the settings that give each row's sizes

    def rows(self, settings: Settings) -> list[Row]:
        return [replace(row, sizes=tuple(settings[key] for key in keys)) for row, keys in self.tensors.items()]

    @property
    def names(self) -> list[str]:
        """The templates of its own names, in the order in which the module lists them."""
        return [part for row in self.tensors for part in row.parts]

    @property
    def embedding(self) -> str:
        return self._own_name(EMBEDDING)

    @property
    def head(self) -> str:
        return self._own_name(HEAD)

    def _own_name(self, common: str) -> str:
        return next(row.parts[0].format(kind="weight") for row in self.tensors if find_first_match([row.whole], common))

    def is_in(self, names: Collection[str]) -> bool:
        return self.embedding in names or self.embedding.removeprefix(self.prefix) in names

    def stated_in(self, config: Config) -> Settings:
        """The settings that a configuration gives in so many words."""
        flat = flatten_config(config)
        stated = {setting: flat[key] for key, setting in self.config.items() if flat.get(key) is not None}
        if "activation" in stated:
            stated["activation"] = _SAME_ACTIVATIONS.get(stated["activation"], stated["activation"])
        return stated

    def settings_in(self, config: Config) -> Settings:
        """What transformers would build. Raises KeyError for a size that the configuration leaves open."""
        found = PLAIN_VALUES | self.stated_in(self.defaults | config) | self.settings
        found["window"] = found["window"] or None  # TOML has no null
        width, heads = found["hidden_size"], found["num_attention_heads"]
        return {"ffn_hidden_size": 4 * width, "num_key_value_heads": heads, "kv_channels": width // heads} | found

    def unlike_megatron(self, config: Config) -> Iterator[str]:
        """The keys by which the class computes what no Megatron does."""
        flat = flatten_config(self.defaults | config)
        yield from (f"{key} is {flat[key]!r}" for key, value in self.fixed.items() if flat.get(key, value) != value)
        yield from self._list_foreign_keys(flat)
        stated = self.stated_in(flat)
        for key, setting in self.config.items():
            if setting == "activation" and stated.get(setting) not in ACTIVATIONS:
                yield f"{key} is {flat.get(key)!r}"
            elif setting != "activation" and flat.get(key) is not None:
                if compare_settings({setting: flat[key]}, stated):
                    yield f"{' and '.join(key for key in self.config if self.config[key] == setting)} differ"

    def _list_foreign_keys(self, config: Config) -> Iterator[str]:
        """Keys that any class reads, or that put another class in this one's place."""
        has_window = bool(self.stated_in(config).get("window"))
        kinds = sorted(set(map(str, config.get("layer_types") or ())))
        if kinds not in ([], ["sliding_attention" if has_window else "full_attention"]):
            yield f"layer_types has {listed(kinds)}"
        if config.get("is_causal") is False:
            yield "is_causal is False"
        if "AutoModelForCausalLM" in fields(config.get("auto_map")):
            yield "auto_map names a class of the model's own"

    def config_for(self, settings: Settings) -> Config:
        own = {key: settings[setting] for key, setting in self.config.items() if setting in settings}
        own |= {key: float(own[key]) for key, setting in self.config.items() if setting == "rope_theta" and key in own}
        return {"architectures": [self.architecture], "model_type": self.model_type} | own | self.fixed

    def misfits(self, settings: Settings, length: int | None = None) -> list[str]:
        """Why the class cannot compute what Megatron does with these settings."""
        config = self.config_for(settings)
        found = compare_settings(settings, self.settings_in(config), length)
        return [*self.unlike_megatron(config), *(f"{key} is {a!r}, not {b!r}" for key, (a, b) in found.items())]

    def shapes(self, settings: Settings) -> Mapping[str, Shape]:
        """The tensors of a model with these settings, under its own names."""
        rows, shapes = self.rows(settings), {}
        for name, shape in compute_shapes(settings).items():
            if found := find_first_match((row.whole for row in rows), name):
                row = rows[found[0]]
                sizes = row.sizes or (1,) * len(row.parts)
                for part, size in zip(row.parts, sizes, strict=True):
                    own = (shape[0] * size // sum(sizes), *shape[1:])
                    shapes[part.format(**found[1])] = own[::-1] if row.transposed else own
        return shapes


def load_families(path: PathLike | None = None) -> list[Family]:
    """The user's own comes first."""
    families = [_family(_document(name)) for name in BUILT_IN]
    if path is None:
        return families
    if not source.exists(path := source.absolute(path)) or source.is_folder(path):
        raise UsageError(f"{path}: there is no such family file.")
    try:
        return [_family(_complete_family(parse_toml(source.read_text(path)))), *families]
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: is not a family: {error}. See docs/families.md.") from None


def _document(name: str) -> dict[str, Any]:
    return _complete_family(parse_toml((resources.files(__package__) / "families" / f"{name}.toml").read_text("utf-8")))


def _complete_family(document: dict[str, Any]) -> dict[str, Any]:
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
    if not parts or len(sizes) not in (0, len(parts)) or any(list_fields(part) != list_fields(name) for part in parts):
        raise ValueError(f"{name} needs a size for each part, and {{layer}} and {{expert}} on both sides or none")
    _check_fields(name, ("layer", "expert"))
    row = Row(f"{name}.{{kind}}", tuple(f"{part}.{{kind}}" for part in parts), transposed="transpose" in entry)
    return row, tuple(sizes)


def _check_fields(template: str, allowed: tuple[str, ...]) -> None:
    if template.count("{") != len(fields := list_fields(template)) or not fields.issubset(allowed):
        raise ValueError(f"{template} may have {listed([f'{{{field}}}' for field in allowed])}, and only once")
