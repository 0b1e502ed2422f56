"""A family is one class of transformers, as a table of Megatron's settings and tensors."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from unickpt.core.geometry import Shape
from unickpt.core.objects import fields
from unickpt.errors import listed
from unickpt.frameworks.huggingface.config import Config, flatten_config
from unickpt.models import tables
from unickpt.models.catalog import Catalog, Settings
from unickpt.models.expressions import evaluate
from unickpt.models.qkv import QkvOrder
from unickpt.models.rotary import normalise_scaling
from unickpt.models.schemes import EMBEDDING, HEAD
from unickpt.models.settings import ACTIVATIONS, PLAIN_VALUES, check_settings, compare_settings, complete_settings
from unickpt.models.tables import Row, find_first_match

_SAME_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "gelu_python": "gelu"}


class Entry(NamedTuple):
    """A row of [tensors], with the expressions that give its numbers."""

    row: Row
    sizes: tuple[str, ...] = ()
    groups: str = "1"
    is_join: bool = False  # its whole is the class's, and not Megatron's


class Table(NamedTuple):
    """The way to the class is `split` by the first rows, and then `fuse` by the others."""

    splits: list[Row]
    joins: list[Row]


@dataclass(frozen=True)
class Family:
    """The fields are the keys of its file; see docs/families.md."""

    model_type: str
    architecture: str
    prefix: str
    qkv: QkvOrder
    ignored: list[str]
    remote_code: list[str]
    settings: Settings
    config: dict[str, str]
    from_config: dict[str, str]
    to_config: dict[str, str]
    defaults: Config
    fixed: Config
    requires: dict[str, str]
    notes: dict[str, str]
    mtp: dict[str, Any]
    inside: dict[str, Any]
    tensors: list[Entry]
    catalog: Catalog  # the built-in modules and arguments, and its own

    def make_table(self, settings: Settings) -> Table:
        table = Table([], [])
        for row, sizes, groups, is_join in self.tensors:
            numbers = [int(evaluate(text, settings)) or 1 for text in (groups, *sizes)]  # 0 if no layer has the module
            table[is_join].append(replace(row, sizes=tuple(numbers[1:]), groups=numbers[0]))
        return table

    @cached_property
    def names(self) -> list[str]:
        """The templates of its own names, in the order in which the module lists them."""
        return [name for row, _, _, is_join in self.tensors for name in ([row.whole] if is_join else row.parts)]

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The templates of Megatron's names that it has a place for."""
        return tuple(name for row, _, _, is_join in self.tensors for name in (row.parts if is_join else [row.whole]))

    @cached_property
    def embedding(self) -> str:
        return self._own_name(EMBEDDING)

    @cached_property
    def head(self) -> str:
        return self._own_name(HEAD)

    def _own_name(self, common: str) -> str:
        rows = (entry.row for entry in self.tensors)
        return next(row.parts[0].format(kind="weight") for row in rows if find_first_match([row.whole], common))

    def is_in(self, names: Collection[str]) -> bool:
        return self.embedding in names or self.embedding.removeprefix(self.prefix) in names

    def stated_in(self, config: Config) -> Settings:
        """The settings that a configuration gives in so many words."""
        flat = flatten_config(config)
        stated = {setting: flat[key] for key, setting in self.config.items() if flat.get(key) is not None}
        if "activation" in stated:
            stated["activation"] = _SAME_ACTIVATIONS.get(stated["activation"], stated["activation"])
        if stated.get("kv_channels") is False:  # TOML has no null
            del stated["kv_channels"]
        if isinstance(scaling := stated.get("rope_scaling"), dict):
            stated["rope_scaling"] = normalise_scaling(scaling, flat.get("max_position_embeddings"))
        return stated

    def _with_defaults(self, config: Config) -> Config:
        return self.defaults | flatten_config(config)

    def settings_in(self, config: Config) -> Settings:
        """What transformers would build. Raises KeyError for a size that the configuration leaves open."""
        config = self._with_defaults(config)
        check_settings(stated := self.stated_in(config))  # before any size is derived from another
        derived = {setting: evaluate(text, config) for setting, text in self.from_config.items()}
        found = PLAIN_VALUES | stated | derived | self.settings
        found["window"] = found["window"] or None
        width, heads = found["hidden_size"], found["num_attention_heads"]
        usual = {"ffn_hidden_size": 4 * width, "num_key_value_heads": heads, "kv_channels": width // heads}
        return complete_settings(usual | found, self.catalog)

    def unlike_megatron(self, config: Config) -> Iterator[str]:
        """The keys by which the class computes what no Megatron does."""
        flat = self._with_defaults(config)
        yield from (f"{key} is {flat[key]!r}" for key, value in self.fixed.items() if flat.get(key, value) != value)
        yield from self._list_foreign_keys(flat)
        stated = self.stated_in(flat)
        for key, setting in self.config.items():
            if setting == "activation" and stated.get(setting) not in ACTIVATIONS:
                yield f"{key} is {flat.get(key)!r}"
            elif setting not in ("activation", "rope_scaling") and flat.get(key) is not None:
                if compare_settings({setting: flat[key]}, {setting: stated.get(setting, flat[key])}):
                    yield f"{' and '.join(key for key in self.config if self.config[key] == setting)} differ"
        with suppress(KeyError, ValueError, TypeError, ArithmeticError):  # `settings_in` says that better
            settings = self.settings_in(config)
            yield from (cause for text, cause in self.requires.items() if not evaluate(text, settings))
            kinds = list(map(str, flat.get("layer_types") or ()))
            if kinds and kinds != _list_layer_types(settings)[: len(kinds)]:
                yield f"layer_types has {listed(sorted(set(kinds)))}"

    def _list_foreign_keys(self, config: Config) -> Iterator[str]:
        """Keys that any class reads, or that put another class in this one's place."""
        if config.get("is_causal") is False:
            yield "is_causal is False"
        code = fields(config.get("auto_map")).get("AutoModelForCausalLM")
        if code is not None and str(code).rpartition("--")[2] not in self.remote_code:
            yield "auto_map names a class of the model's own"

    def config_for(self, settings: Settings) -> Config:
        """Raises KeyError or ValueError if the settings are not of its kind."""
        if settings.get("moe_ffn_hidden_size") and "moe_ffn_hidden_size" not in self.config.values():
            settings = settings | {"ffn_hidden_size": settings["moe_ffn_hidden_size"]}  # it has one width
        own = {key: settings[setting] for key, setting in self.config.items() if setting in settings}
        own |= {key: float(own[key]) for key, setting in self.config.items() if setting == "rope_theta" and key in own}
        own |= {key: evaluate(text, settings) for key, text in self.to_config.items()}
        return {"architectures": [self.architecture], "model_type": self.model_type} | own | self.fixed

    def misfits(self, settings: Settings, length: int | None = None) -> list[str]:
        """Why the class cannot compute what Megatron does with these settings."""
        try:
            config = self.config_for(settings)
            own, causes = self.settings_in(config), list(self.unlike_megatron(config))
        except (KeyError, ValueError, ArithmeticError) as error:
            free = {*self.config.values(), *self.from_config}
            plain = {key: each.plain for key, each in self.catalog.arguments.items() if not each.layers}
            own = PLAIN_VALUES | plain | self.settings
            own = {key: value for key, value in own.items() if key not in free}
            causes = [f"nothing tells {error}" if isinstance(error, KeyError) else "its settings are of another kind"]
        found = compare_settings(settings, own, length)
        causes += ["it has no MTP layers"] if settings["mtp_num_layers"] and not self.mtp else []
        return [*(f"{key} is {a!r}, not {b!r}" for key, (a, b) in found.items()), *causes]

    def list_notes(self, settings: Settings) -> list[str]:
        return [note for text, note in self.notes.items() if evaluate(text, settings)]

    def shapes(self, settings: Settings) -> Mapping[str, Shape]:
        """The tensors of a model with these settings, under its own names."""
        splits, joins = self.make_table(settings)
        shapes = self.catalog.compute_shapes(settings)
        shapes = {name: shapes[name] for name in tables.select_matching(self.sources, shapes)}
        return tables.fuse_shapes(tables.split_shapes(shapes, splits), joins)


def _list_layer_types(settings: Settings) -> list[str]:
    windows = [settings["window"] and each for each in settings["window_attn_skip_freq"]]
    return [
        "linear_attention" if is_linear else "sliding_attention" if has_window else "full_attention"
        for is_linear, has_window in zip(settings["linear_attention_freq"], windows, strict=True)
    ]
