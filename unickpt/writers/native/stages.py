"""Which pipeline stage gets which layers, and which stages use each tied module."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from unickpt.errors import UsageError, listed
from unickpt.model.index import Index
from unickpt.placement import megatron
from unickpt.readers.deepspeed.census import layer_of
from unickpt.readers.deepspeed.stored import TIED
from unickpt.writers.native.target import Target, is_pipeline, underivable


def tied_module(name: str) -> str | None:
    return ".".join(name.split(".")[:2]) if name.startswith(TIED) else None


@dataclass
class Stages:
    count: int = 1
    of_layer: dict[int, int] = field(default_factory=dict)
    of_tied: dict[str, list[int]] = field(default_factory=dict)  # in the order of the modules' first use

    def holding(self, name: str) -> list[int]:
        if module := tied_module(name):
            return self.of_tied[module]
        layer = layer_of(name)
        return [self.of_layer[layer]] if self.of_layer and layer is not None else list(range(self.count))


def assign(index: Index, target: Target) -> Stages:
    if not is_pipeline(index):
        if target.wanted.pp_cuts:
            raise UsageError(f"{index.path}: is not from a PipelineModule, so --pp-cuts does not apply.")
        return Stages()
    saved = _saved_stages(index)
    if target.layout.pp == index.layout.pp and not target.wanted.pp_cuts:
        return saved
    if strays := [name for name in index.tensors if layer_of(name) is None and not tied_module(name)]:
        raise underivable(index, f"{listed(strays, 3)} belongs to no layer of the pipeline")
    cuts, count = _cuts(index, target)
    stages = Stages(target.layout.pp, {layer: bisect_right(cuts, layer) for layer in index.layer_files})
    uses = {module: _uses(index, saved, module, cuts, count, target.notes) for module in saved.of_tied}
    for module in sorted(uses, key=lambda module: min(uses[module])):
        stages.of_tied[module] = sorted({bisect_right(cuts, layer) for layer in uses[module]})
    if stages.count > 1:
        target.notes.append(
            f"The stages begin at layers {listed([0, *cuts], 64)}. The job has to cut its pipeline there."
        )
    return stages


def _saved_stages(index: Index) -> Stages:
    stages = Stages(index.layout.pp, dict(index.layer_files))
    for name in (name for groups in index.stage_groups for group in groups for name in group.names):
        if module := tied_module(name):
            stages.of_tied[module] = list(index.tensors[name].stages)
    return stages


def _cuts(index: Index, target: Target) -> tuple[list[int], int | None]:
    """The first layer of every stage but the first, and the number of layers if it was given."""
    pp, given = target.layout.pp, list(target.wanted.pp_cuts or ())
    if not given and pp > 1:
        return _megatron_cuts(index, pp), None
    bounds = given if given[:1] == [0] else [0, *given]
    count = bounds.pop() if len(bounds) == pp + 1 else None
    last = max(index.layer_files, default=0)
    if len(bounds) != pp or any(low >= high for low, high in pairwise([*bounds, count or bounds[-1] + 1])):
        raise UsageError(
            f"--pp-cuts must give the first layer of each of the {pp} stages, in rising order, not {given}."
        )
    if (count or last + 1) <= last or (count is None and bounds[-1] > last + 1):
        raise UsageError(f"--pp-cuts {given} does not fit the pipeline, whose last saved layer is number {last}.")
    return bounds[1:], count


def _megatron_cuts(index: Index, pp: int) -> list[int]:
    """It gives every stage as many transformer layers, and what precedes or follows them to the first and last."""
    blocks = sorted({layer_of(name) or 0 for name in index.tensors if ".self_attention." in name})
    if not megatron.saved_args(index.client_state) or not blocks:
        raise UsageError(
            f"{index.path}: give --pp-cuts, the first layer of each of the {pp} stages, as the job's "
            f"PipelineModule.parts has them. Its saved layers are numbers {listed(sorted(index.layer_files), 40)}."
        )
    if len(blocks) % pp:
        degrees = [degree for degree in range(1, len(blocks) + 1) if len(blocks) % degree == 0]
        raise UsageError(f"{len(blocks)} layers do not divide into PP{pp}. PP can be {listed(degrees, 20)}.")
    return blocks[len(blocks) // pp :: len(blocks) // pp]


def _uses(index: Index, saved: Stages, module: str, cuts: list[int], count: int | None, notes: list[str]) -> list[int]:
    """A layer that calls the module through a `forward_fn` writes no file, so it shows only as a gap."""
    layers = sorted(
        {
            layer
            for alias, name in index.aliases.items()
            if tied_module(name) == module and (layer := layer_of(alias)) is not None
        }
    )
    if not cuts:
        return layers or [0]
    last = max(index.layer_files, default=-1)
    end = max(last + 2, cuts[-1] + 1) if count is None else count
    if megatron.saved_args(index.client_state):
        return [*layers, end - 1]
    unexplained = [stage for stage in saved.of_tied[module] if not _may_hold(index, saved, stage).intersection(layers)]
    if not unexplained and len(layers) < 2 and end - 1 > last:  # nobody ties a module that is used once
        unexplained = [saved.of_tied[module][-1]]
    for stage in unexplained:
        gaps = sorted(_may_hold(index, saved, stage, end) - index.layer_files.keys())
        if len({bisect_right(cuts, gap) for gap in gaps}) != 1 or count is None:
            if stage == saved.count - 1 and end - 1 in gaps:
                gaps = [end - 1]
            elif stage == 0 and 0 in gaps:
                gaps = [0]
            elif len({bisect_right(cuts, gap) for gap in gaps}) != 1:
                raise underivable(index, f"no file tells which of the layers {listed(gaps)} uses {module}")
            notes.append(f"Assumed that stage {bisect_right(cuts, gaps[0])} uses {module}, through a forward_fn.")
        layers.append(gaps[0])
    return layers


def _may_hold(index: Index, saved: Stages, stage: int, end: int | None = None) -> set[int]:
    """The layers that can have been on a stage of the source. Only those with parameters of their own are certain."""
    certain = defaultdict(list)
    for name in (name for groups in index.stage_groups for group in groups for name in group.names):
        if (layer := layer_of(name)) is not None:
            certain[saved.of_layer[layer]].append(layer)
    start = max((layer + 1 for at, layers in certain.items() if at < stage for layer in layers), default=0)
    after = (layer for at, layers in certain.items() if at > stage for layer in layers)
    return set(range(start, min(after, default=max(index.layer_files, default=0) + 1 if end is None else end)))
