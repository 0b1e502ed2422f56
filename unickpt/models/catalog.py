"""Megatron's modules and further arguments, as the families' files declare them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, get_args

from unickpt.core.geometry import Shape
from unickpt.errors import listed
from unickpt.models import family_files
from unickpt.models.expressions import evaluate, list_variables
from unickpt.models.family_files import Document, File

# "gated" is by rows, in two blocks if the activation has a gate. The bias of a "columns" module is replicated.
Sharding = Literal["rows", "gated", "columns", "replicated"]
Settings = dict[str, Any]  # a setting that the arguments do not tell is left out
IN_LAYER, MTP, EXPERT = "layers.{layer}.", "mtp.", "{expert}"
GATED = ("swiglu", "quick_geglu")
_MODULE_KEYS: dict[str, type] = dict.fromkeys(("core", "after", "when", "norm", "bias", "tp"), str)
_MODULE_KEYS |= {"tensors": dict, "buffers": dict, "linear": list, "replaces": list, "fused_into": list}


class Argument(NamedTuple):
    """One of Megatron's that is a setting under its own name. The fields are the keys in [arguments]."""

    plain: Any = False
    when: str = "True"
    layers: str | None = None
    read: str = "n"


class Declaration(NamedTuple):
    """One tensor of a module, under a condition."""

    module: str
    kind: str
    shape: tuple[str, ...]
    when: str


@dataclass(frozen=True)
class Module:
    """`name` is the canonical one, which translations go by. `core` is Megatron-Core's, within the layer if in one."""

    name: str
    core: str
    sharding: Sharding | None = None  # None where it depends on the job's spec
    kinds: tuple[str, ...] = ()  # its tensors, in order. Those that share their first word are one parameter
    buffers: tuple[str, ...] = ()
    fused_into: tuple[str, ...] = ()  # the modules that may hold this norm, as `layer_norm_weight`

    @property
    def is_in_layer(self) -> bool:
        return self.name.startswith(IN_LAYER)

    @property
    def is_of_mtp(self) -> bool:
        return self.name.startswith(IN_LAYER + MTP)


class Member(NamedTuple):
    """A tensor of a module, and the module that holds it in the files if that is another."""

    module: Module
    kind: str
    host: str | None = None

    @property
    def name(self) -> str:
        return f"{self.module.name}.{self.kind}"

    @property
    def key(self) -> str:
        return f"{self.host}.layer_norm_{self.kind}" if self.host else f"{self.module.core}.{self.kind}"


@dataclass(frozen=True, eq=False)
class Catalog:
    """The modules are in the order of Megatron-Core's `named_parameters()`, which is that of the buckets."""

    modules: tuple[Module, ...] = ()
    arguments: Mapping[str, Argument] = field(default_factory=dict)
    steps: tuple[tuple[str, tuple[str, ...], tuple[Declaration, ...]], ...] = ()  # if so, drop these and add those

    def extend(self, files: Iterable[File]) -> "Catalog":
        """Raises ValueError for a table that is not well formed."""
        modules, arguments, steps = list(self.modules), dict(self.arguments), list(self.steps)
        for file in files:
            arguments |= {name: _read_argument(name, entry) for name, entry in _table(file, "arguments").items()}
            previous = None
            for name, entry in _table(file, "modules").items():
                _check_module(name, entry)
                declared = tuple(_list_declarations(name, entry))
                steps.append((entry.get("when", "True"), tuple(entry.get("replaces", ())), declared))
                _place_module(modules, name, entry, declared, entry.get("after", previous))
                previous = name
        return Catalog(tuple(modules), arguments, tuple(steps))

    @property
    def variables(self) -> set[str]:
        """The settings that its expressions read."""
        texts = [text for when, _, own in self.steps for each in own for text in (when, each.when, *each.shape)]
        texts += [text for each in self.arguments.values() for text in (each.when, each.read, each.layers or "0")]
        return {name for text in set(texts) for name in list_variables(text)} - {"layer", "n", "gated"}

    @cached_property
    def members(self) -> dict[str, Member]:
        """By the templates of their canonical names."""
        return {(member := Member(each, kind)).name: member for each in self.modules for kind in each.kinds}

    @cached_property
    def _by_key(self) -> dict[tuple[bool, str], Member]:
        own = list(self.members.values())
        fused = [member._replace(host=host) for member in own for host in member.module.fused_into]
        return {(member.module.is_in_layer, member.key): member for member in (*own, *fused)}

    @cached_property
    def positions(self) -> dict[str, int]:
        """Of the modules in a layer, by their names in Megatron-Core."""
        return {module.core: at for at, module in enumerate(self.modules) if module.is_in_layer}

    def find(self, key: str, is_in_layer: bool) -> Member | None:
        """By its key in Megatron-Core, which for a layer's is the part within that."""
        return self._by_key.get((is_in_layer, key))

    def complete(self, settings: Settings) -> Settings:
        """With every argument in one form: plain where it has no effect, and a list where it goes by layer."""
        found = settings | {name: settings.get(name) or each.plain for name, each in self.arguments.items()}
        for name, argument in self.arguments.items():
            is_used = found[name] != argument.plain and evaluate(argument.when, found)
            value = found[name] = evaluate(argument.read, {"n": found[name]}) if is_used else argument.plain
            if argument.layers and "num_layers" in found:
                found[name] = _by_layer(name, argument, value, found["num_layers"])
        return found

    def is_plain(self, name: str, value: Any) -> bool:
        plain = self.arguments[name].plain
        return all(each == plain for each in value) if isinstance(value, list) else bool(value == plain)

    def compute_shapes(self, settings: Settings) -> dict[str, Shape]:
        """By canonical name, without the vocabulary's padding. Raises KeyError for a setting that it lacks."""
        depth, values = settings["num_layers"], settings | {"gated": settings["activation"] in GATED}
        by_layer = [name for name, argument in self.arguments.items() if argument.layers]
        kinds: dict[tuple[Any, ...], dict[str, Shape]] = {}
        shapes: dict[str, Shape] = {}
        for layer in range(depth + (settings["mtp_num_layers"] or 0)):
            like = min(layer, depth - 1)
            kind = (like if self._depends_on_number else 0, *(settings[name][like] for name in by_layer))
            if kind not in kinds:
                kinds[kind] = self._compute_layer(values | {"layer": like})
            for name, shape in kinds[kind].items():
                if layer >= depth or not name.startswith(IN_LAYER + MTP):
                    experts = range(settings["num_experts"] if EXPERT in name else 1)
                    shapes |= {name.format(layer=layer, expert=expert): shape for expert in experts}
        return shapes

    @cached_property
    def _depends_on_number(self) -> bool:
        """Whether any expression uses a layer's number for more than looking it up in a list."""
        texts = [text for when, _, own in self.steps for each in own for text in (when, each.when, *each.shape)]
        return any("layer" in list_variables(text.replace("[layer]", "")) for text in set(texts))

    def _compute_layer(self, values: Settings) -> dict[str, Shape]:
        held: dict[str, Declaration] = {}
        for when, replaced, declared in self.steps:
            if evaluate(when, values):
                held = {name: each for name, each in held.items() if each.module not in replaced} if replaced else held
                held |= {f"{each.module}.{each.kind}": each for each in declared if evaluate(each.when, values)}
        return {name: tuple(int(evaluate(size, values)) for size in each.shape) for name, each in held.items()}


@cache
def get_built_in() -> Catalog:
    return Catalog().extend(family_files.list_built_in())


def expand_by_layer(argument: Argument, value: int, layers: int) -> list[int]:
    """What a number stands for."""
    return [int(bool(evaluate(argument.layers or "n", {"n": value, "layer": at}))) for at in range(layers)]


def _by_layer(name: str, argument: Argument, value: Any, layers: int) -> list[int]:
    if value == argument.plain:
        return [int(argument.plain)] * layers
    if isinstance(value, int):
        return expand_by_layer(argument, value, layers)
    if not isinstance(value, (list, tuple)) or len(value) != layers:
        raise ValueError(f"{name} is {str(value)[:40]}, which is neither a number nor a list for {layers} layers")
    return [int(bool(each)) for each in value]


def _table(file: File, key: str) -> Document:
    if not isinstance(table := file.document.get(key, {}), dict):
        raise ValueError(f"{key} is not a table")
    return table


def _read_argument(name: str, entry: Any) -> Argument:
    if not (name.isidentifier() and isinstance(entry, dict) and entry.keys() <= set(Argument._fields)):
        raise ValueError(f"the argument {name} must be a table with some of {listed(Argument._fields)}")
    if not all(isinstance(value, str) for key, value in entry.items() if key != "plain"):
        raise ValueError(f"the expressions of the argument {name} must be strings")
    return Argument(**entry)


def _check_module(name: str, entry: Any) -> None:
    if not isinstance(entry, dict) or not all(isinstance(entry[key], _MODULE_KEYS.get(key, ())) for key in entry):
        raise ValueError(f"the module {name} has an unknown key, or one of the wrong type. Put its name in quotes")
    if entry.get("tp") not in (None, *get_args(Sharding)):
        raise ValueError(f"the tp of {name} must be one of {listed(get_args(Sharding))}")
    lists = [entry.get(key, []) for key in ("linear", "replaces", "fused_into")]
    lists += [shape for key in ("tensors", "buffers") for shape in entry.get(key, {}).values()]
    if not all(isinstance(each, list) and all(isinstance(word, str) for word in each) for each in lists):
        raise ValueError(f"the shapes and names of {name} must be lists of strings")
    if len(entry.get("linear", "..")) != 2:
        raise ValueError(f"the linear of {name} must be its rows and its columns")
    if set("{}") & set(name.removeprefix(IN_LAYER).replace(f"mlp.experts.{EXPERT}.", "")):
        raise ValueError(f"{name} may begin with {IN_LAYER}, and have {EXPERT} after mlp.experts, and no other field")


def _list_declarations(name: str, entry: Document) -> Iterator[Declaration]:
    if shape := entry.get("linear") or ([entry["norm"]] if "norm" in entry else None):
        has_bias = "add_bias_linear" if "linear" in entry else "normalization == 'layernorm'"
        yield Declaration(name, "weight", tuple(shape), "True")
        yield Declaration(name, "bias", (shape[0],), entry.get("bias", has_bias))
    for kind, sizes in (entry.get("tensors", {}) | entry.get("buffers", {})).items():
        yield Declaration(name, kind, tuple(sizes), "True")


def _place_module(
    modules: list[Module], name: str, entry: Document, declared: tuple[Declaration, ...], after: str | None
) -> None:
    """A module that is declared again keeps its place."""
    names = [module.name for module in modules]
    if name not in names:
        if after not in names and (modules or after):
            raise ValueError(f"the module {name} needs `after`, the name of the module that Megatron lists before it")
        core = entry.get("core", name.removeprefix(IN_LAYER).replace(EXPERT, "experts"))
        names.insert(at := names.index(after) + 1 if after else 0, name)
        modules.insert(at, Module(name, core, "replicated" if "norm" in entry else None))
    module = modules[at := names.index(name)]
    modules[at] = replace(
        module,
        sharding=entry.get("tp", module.sharding),
        kinds=tuple(dict.fromkeys((*module.kinds, *(each.kind for each in declared)))),
        buffers=(*module.buffers, *entry.get("buffers", ())),
        fused_into=(*module.fused_into, *entry.get("fused_into", ())),
    )
