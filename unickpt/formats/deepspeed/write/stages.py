"""Which pipeline stage gets which layers, and which stages use each tied module."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from unickpt.core import limits
from unickpt.core.index import Index
from unickpt.errors import UsageError, cannot_reshape, listed
from unickpt.formats.deepspeed.write.target import ZeroTarget
from unickpt.frameworks.deepspeed.info import get_deepspeed_info, is_pipeline
from unickpt.frameworks.deepspeed.names import parse_layer, parse_tied_module
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.frameworks.megatron.layers import is_in_transformer_layer, list_stage_starts
from unickpt.models.neox import get_neox


class Use(NamedTuple):
    """A use of a tied module, by one of the layers from `first` to `last`, which are on one stage of the target."""

    first: int
    last: int
    saved_stage: int | None = None  # the stage of the source whose only use of the module it was


class Uses:
    """Works out the uses of each tied module, for a pipeline that is resharded."""

    def __init__(self, index: Index, cuts: list[int], count: int | None, notes: list[str]) -> None:
        self._index, self._cuts, self._notes = index, cuts, notes
        self._end = count or max(max(get_deepspeed_info(index).layer_files, default=-1) + 2, max(cuts, default=0) + 1)
        self._spans = _spans(index, self._end)
        self._files: dict[str | None, set[int]] = defaultdict(set)
        for alias, name in index.model.aliases.items():
            if (layer := parse_layer(alias)) is not None:
                self._files[parse_tied_module(name)].add(layer)

    def with_files(self, module: str) -> list[Use]:
        return [Use(layer, layer) for layer in self._files[module]]

    def of(self, module: str, saved_stages: list[int]) -> list[Use]:
        files, uses = self._files[module], self.with_files(module)
        if not self._cuts:
            return [Use(0, 0)]
        if get_megatron(self._index) or get_neox(self._index):
            return [*uses, Use(self._end - 1, self._end - 1)]
        hidden = [stage for stage in saved_stages if files.isdisjoint(self._spans[stage])]
        if not hidden and len(files) < len(saved_stages):  # a file between two stages serves only one of them
            with_gaps = [stage for stage in saved_stages if self._gaps([stage])]
            hidden = with_gaps if len(with_gaps) == 1 else []
        uses += [self._among(self._gaps([stage]), module)._replace(saved_stage=stage) for stage in hidden]
        if len(uses) < max(2, len(saved_stages)) and (gaps := self._gaps(saved_stages)):  # one use needs no tie
            uses.append(self._among(gaps, module, is_certain=False))
        return uses

    def _gaps(self, stages: list[int]) -> list[int]:
        return sorted(
            {layer for stage in stages for layer in self._spans[stage]}
            - get_deepspeed_info(self._index).layer_files.keys()
        )

    def _among(self, gaps: list[int], module: str, is_certain: bool = True) -> Use:
        """A wrong stage gives shards of the wrong size, so it cannot go unnoticed."""
        stages = [bisect_right(self._cuts, gap) for gap in gaps]
        is_open = len(set(stages)) != 1
        if is_open and gaps[:1] == [0] and 2 * min(self._files[module], default=0) >= self._end - 1:
            stage = 0
        elif not is_open or stages[-1:] == [len(self._cuts)]:
            stage = stages[-1]
        else:
            raise cannot_reshape(self._index.path, f"no file tells which of the layers {listed(gaps)} uses {module}")
        if is_open or not is_certain:
            self._notes.append(f"Assumed that stage {stage} uses {module}, through a forward_fn.")
        there = [gap for gap, at in zip(gaps, stages, strict=True) if at == stage]
        return Use(there[0], there[-1])


def _spans(index: Index, end: int) -> list[range]:
    """The layers that can have been on each stage of the source. Only those that it trained are certain."""
    trained = [
        [layer for group in groups for name in group.names if (layer := parse_layer(name)) is not None]
        for groups in index.training.stage_groups
    ]
    starts, stops = [0], [end]
    for before, after in zip(trained[:-1], trained[:0:-1], strict=True):
        starts.append(max(before, default=starts[-1] - 1) + 1)
        stops.append(min(after, default=stops[-1]))
    return list(map(range, starts, reversed(stops)))


@dataclass
class Stages:
    """The target's pipeline stages."""

    count: int = 1
    of_layer: dict[int, int] = field(default_factory=dict)
    of_tied: dict[str, list[int]] = field(default_factory=dict)
    first_use: dict[tuple[str, int], Use] = field(default_factory=dict)  # by tied module and stage, after a recut

    def holding(self, name: str) -> list[int]:
        if module := parse_tied_module(name):
            return self.of_tied[module]
        layer = parse_layer(name)
        return [self.of_layer[layer]] if self.of_layer and layer is not None else list(range(self.count))


def assign(index: Index, target: ZeroTarget) -> Stages:
    if not is_pipeline(index):
        if target.wanted.pp_cuts:
            raise UsageError(f"{index.path}: is not from a PipelineModule, so --pp-cuts does not apply.")
        return Stages()
    saved = _saved_stages(index)
    if target.layout.pp == index.layout.pp and not target.wanted.pp_cuts:
        return saved
    if strays := [name for name in index.tensors if parse_layer(name) is None and not parse_tied_module(name)]:
        raise cannot_reshape(index.path, f"{listed(strays, 3)} belongs to no layer of the pipeline")
    limits.check(
        index.path, "its number of layers", max(get_deepspeed_info(index).layer_files, default=0), limits.TENSORS
    )
    cuts, count = _cuts(index, target)
    stages = Stages(
        target.layout.pp, {layer: bisect_right(cuts, layer) for layer in get_deepspeed_info(index).layer_files}
    )
    uses = Uses(index, cuts, count, target.notes)
    for module, saved_stages in saved.of_tied.items():
        # A use without a file matters only to the optimizer's shards.
        found = uses.of(module, saved_stages) if target.wanted.has_optimizer else uses.with_files(module)
        latest_first = sorted(found, key=lambda use: use[:2], reverse=True)
        firsts = {bisect_right(cuts, use.first): use for use in latest_first}
        stages.of_tied[module] = sorted(firsts)
        stages.first_use |= {(module, stage): use for stage, use in firsts.items()}
    if stages.count > 1:
        target.notes.append(
            f"The stages begin at layers {listed([0, *cuts], 64)}. The job has to cut its pipeline there."
        )
    return stages


def _saved_stages(index: Index) -> Stages:
    stages = Stages(index.layout.pp, dict(get_deepspeed_info(index).layer_files))
    for name in (name for groups in index.training.stage_groups for group in groups for name in group.names):
        if module := parse_tied_module(name):
            stages.of_tied[module] = list(index.tensors[name].stages)
    for name, tensor in index.tensors.items():  # a source of weights alone has no groups
        if module := parse_tied_module(name):
            stages.of_tied.setdefault(module, list(tensor.stages))
    return stages


def _cuts(index: Index, target: ZeroTarget) -> tuple[list[int], int | None]:
    """The first layer of every stage but the first, and the number of layers if it was given."""
    pp, given = target.layout.pp, list(target.wanted.pp_cuts or ())
    if not given and pp > 1:
        return _usual_cuts(index, pp), None
    bounds = given if given[:1] == [0] else [0, *given]
    count = bounds.pop() if len(bounds) == pp + 1 else None
    last = max(get_deepspeed_info(index).layer_files, default=0)
    if len(bounds) != pp or any(low >= high for low, high in pairwise([*bounds, count or bounds[-1] + 1])):
        raise UsageError(
            f"--pp-cuts must give the first layer of each of the {pp} stages, in rising order, not {given}."
        )
    if (count or last + 1) <= last or (count is None and bounds[-1] > last + 1):
        raise UsageError(f"--pp-cuts {given} does not fit the pipeline, whose last saved layer is number {last}.")
    return bounds[1:], count


def _usual_cuts(index: Index, pp: int) -> list[int]:
    """Only Megatron and GPT-NeoX have a rule for them."""
    if (settings := get_neox(index)) and (starts := settings.list_stage_starts(pp)):
        return starts
    layers = sorted({parse_layer(name) or 0 for name in index.tensors if is_in_transformer_layer(name)})
    if not get_megatron(index) or not layers:
        raise UsageError(
            f"{index.path}: give --pp-cuts, the first layer of each of the {pp} stages, as the job's PipelineModule."
            f"parts has them. Its saved layers are numbers {listed(sorted(get_deepspeed_info(index).layer_files), 40)}."
        )
    return list_stage_starts(layers, pp)
