"""A family is one class of transformers, as a table of Megatron's tensors and settings."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from unickpt.core.geometry import Shape
from unickpt.core.objects import fields
from unickpt.errors import listed
from unickpt.frameworks.huggingface.config import Config, flattened
from unickpt.frameworks.megatron.schemes import EMBEDDING, HEAD
from unickpt.frameworks.megatron.settings import ACTIVATIONS, PLAIN_VALUES, Settings, differences, expected_shapes
from unickpt.transforms.attention import QkvOrder
from unickpt.transforms.tables import Row, first_match

_SAME_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "gelu_python": "gelu"}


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
        return next(row.parts[0].format(kind="weight") for row in self.tensors if first_match([row.whole], common))

    def is_in(self, names: Collection[str]) -> bool:
        return self.embedding in names or self.embedding.removeprefix(self.prefix) in names

    def stated_in(self, config: Config) -> Settings:
        """The settings that a configuration gives in so many words."""
        flat = flattened(config)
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
        flat = flattened(self.defaults | config)
        yield from (f"{key} is {flat[key]!r}" for key, value in self.fixed.items() if flat.get(key, value) != value)
        yield from self._list_foreign_keys(flat)
        stated = self.stated_in(flat)
        for key, setting in self.config.items():
            if setting == "activation" and stated.get(setting) not in ACTIVATIONS:
                yield f"{key} is {flat.get(key)!r}"
            elif setting != "activation" and flat.get(key) is not None:
                if differences({setting: flat[key]}, stated):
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
        found = differences(settings, self.settings_in(config), length)
        return [*self.unlike_megatron(config), *(f"{key} is {a!r}, not {b!r}" for key, (a, b) in found.items())]

    def shapes(self, settings: Settings) -> Mapping[str, Shape]:
        """The tensors of a model with these settings, under its own names."""
        rows, shapes = self.rows(settings), {}
        for name, shape in expected_shapes(settings).items():
            if found := first_match((row.whole for row in rows), name):
                row = rows[found[0]]
                sizes = row.sizes or (1,) * len(row.parts)
                for part, size in zip(row.parts, sizes, strict=True):
                    own = (shape[0] * size // sum(sizes), *shape[1:])
                    shapes[part.format(**found[1])] = own[::-1] if row.transposed else own
        return shapes
