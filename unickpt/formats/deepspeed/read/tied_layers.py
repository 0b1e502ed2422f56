"""A pipeline saves a tied module under the numbers of its layers, and its optimizer under the module's own name."""

from collections.abc import Iterator
from math import prod
from typing import Any

from unickpt.core.objects import StoredTensor
from unickpt.core.placement import MASTER
from unickpt.errors import listed
from unickpt.formats.deepspeed.read import checks
from unickpt.formats.deepspeed.read.module_values import ModuleValues
from unickpt.formats.deepspeed.read.stage_shards import StageShards
from unickpt.frameworks.deepspeed.names import TIED
from unickpt.transfer import compare
from unickpt.transfer.compare import have_same_values, rounds_to
from unickpt.transfer.reader import ViewReader

_DRIFT = 0.7  # independent weights of one distribution are 1.4 times their size apart


class TiedLayers:
    """Tells by their values which layer files hold a tied module. Without a `reader` it goes by shapes."""

    def __init__(self, stored: ModuleValues, trained: dict[str, list[StageShards]], reader: ViewReader | None) -> None:
        self._stored, self._trained, self._reader = stored, trained, reader

    def tie(self, folder: str) -> list[str]:
        """Gives the layers' values their modules' names. Returns the suspects."""
        numels = {name: prod(copies[0].shards[0][MASTER].shape) for name, copies in self._trained.items()}
        candidates = self._stored.tied_candidates(numels)
        modules = self._find_modules(candidates)
        suspects = [
            *_without_a_file(folder, self._stored, list(numels), candidates),
            *self._stale_tied_layers(candidates, modules),
        ]
        self._stored.tie_layers(modules)
        return suspects

    def comparable_values(self) -> dict[str, dict[int, Any]]:
        """The values that have to match the masters. A tied module's untied weights may be any stage's."""
        values = self._stored.values
        return {name: values[name] for name in values if not name.startswith(TIED) or self._all_copies_match(name)}

    def _matching_copies(self, name: str, value: StoredTensor, tp: int = 0) -> list[bool]:
        reader = self._reader
        masters = [copy.shards[tp][MASTER] for copy in self._trained.get(name, ())]
        return [
            master.shape == value.shape
            and not (reader and checks.is_mismatch([compare.count_mismatches(reader, master, value.shard)]))
            for master in masters
        ]

    def _layer_holds(self, layer: int, module: str) -> bool:
        """A frozen layer can have a tied module's shapes, but not its values."""
        names = [name for name in self._trained if name.startswith(module)]
        values = self._stored.values
        return all(any(self._matching_copies(name, values[f"{layer}.{name[len(module) :]}"][0])) for name in names)

    def _find_modules(self, candidates: dict[int, list[str]]) -> dict[int, str]:
        """The tied module that each layer holds. Samples rule most out, and all elements decide between the rest."""
        likely = {layer: [m for m in modules if self._layer_holds(layer, m)] for layer, modules in candidates.items()}
        found: dict[int, str] = {}
        for module in dict.fromkeys(module for modules in likely.values() for module in modules):
            layers = [layer for layer, modules in likely.items() if module in modules and layer not in found]
            found |= dict.fromkeys(self._choose_holders(layers, module, likely), module)
        return dict(sorted(found.items()))

    def _choose_holders(self, layers: list[int], module: str, likely: dict[int, list[str]]) -> list[int]:
        """Some file holds the module. If all that may are alike, and may hold no other, nothing has to be read."""
        if not (reader := self._reader) or not layers:
            return layers
        first = self._values_in(layers[0], module)
        alike = [layer for layer in layers if _are_alike(first, self._values_in(layer, module))]
        if alike == layers and all(len(likely[layer]) == 1 for layer in layers):
            return layers
        exact = [
            layer
            for layer in layers
            if all(
                any(rounds_to(reader, copy.shards[tp][MASTER], value.shard) for copy in self._trained[name])
                for (name, tp), value in self._values_in(layer, module).items()
            )
        ]
        return exact or alike  # a job may clamp or prune its weights after the step

    def _values_in(self, layer: int, module: str) -> dict[tuple[str, int], StoredTensor]:
        """The layer's values of the module's parameters, by name and TP rank."""
        return {
            (name, tp): value
            for name in self._trained
            if name.startswith(module)
            for tp, value in self._stored.values[f"{layer}.{name[len(module) :]}"].items()
            if tp in self._trained[name][0].shards
        }

    def _stale_tied_layers(self, candidates: dict[int, list[str]], held: dict[int, str]) -> Iterator[str]:
        """A layer file that has a tied module's weights nearly, but not to the bit, has them from another step."""
        for layer, modules in candidates.items() if (reader := self._reader) else ():
            if module := held.get(layer):
                yield from self._stale_tp_ranks(layer, module)
                continue
            for name in (name for name in self._trained if name.startswith(tuple(modules))):
                value = self._stored.values[f"{layer}.{name.removeprefix(TIED).partition('.')[2]}"][0]
                master = self._trained[name][0].shards[0][MASTER]
                if reader and len(master.shape) > 1 and compare.are_close(reader, master, value.shard, _DRIFT):
                    yield checks.describe_mismatch(next(master.runs()).record.path, name, value.record.path)
                    break

    def _stale_tp_ranks(self, layer: int, module: str) -> Iterator[str]:
        """The first TP rank's file shows that the layer is tied, so the others' have to follow their masters too."""
        for name in (name for name in self._trained if name.startswith(module)):
            for tp, value in self._stored.values[f"{layer}.{name[len(module) :]}"].items():
                if tp and tp in self._trained[name][0].shards and not any(self._matching_copies(name, value, tp)):
                    master = self._trained[name][0].shards[tp][MASTER]
                    yield checks.describe_mismatch(next(master.runs()).record.path, name, value.record.path)

    def _all_copies_match(self, name: str) -> bool:
        value = self._stored.values[name].get(0)
        return isinstance(value, StoredTensor) and all(self._matching_copies(name, value))


def _are_alike(one: dict[tuple[str, int], StoredTensor], other: dict[tuple[str, int], StoredTensor]) -> bool:
    return one.keys() == other.keys() and all(have_same_values(one[key], other[key]) for key in one)


def _without_a_file(folder: str, stored: ModuleValues, names: list[str], candidates: dict[int, list[str]]) -> list[str]:
    """No parameter bears a tied layer's number, so the scan of ranks cannot ask for its file."""
    found = tuple(module for modules in candidates.values() for module in modules)
    lost = [name for name in names if name.startswith(TIED) and not (name.startswith(found) or name in stored.values)]
    if not lost or not stored.layers:
        return []
    return [
        f"{folder}: no layer file holds {listed(lost, 3)}, so a tied layer's file is missing, and with it "
        f"any buffers and frozen parameters of that layer. The files are of layers {listed([*stored.layers], 200)}. "
        "Restore the missing one, or use an earlier checkpoint."
    ]
