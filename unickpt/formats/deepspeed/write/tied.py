"""Which layers of a pipeline use each tied module. One that calls it through a `forward_fn` writes no file."""

from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

from unickpt.core.index import Index
from unickpt.errors import cannot_reshape, listed
from unickpt.frameworks.deepspeed.info import info_of
from unickpt.frameworks.deepspeed.names import layer_of, tied_module
from unickpt.frameworks.megatron.args import megatron_of


class Use(NamedTuple):
    """A use of a tied module, by one of the layers from `first` to `last`, which are on one stage of the target."""

    first: int
    last: int
    saved_stage: int | None = None  # the stage of the source whose only use of the module it was


class Uses:
    """Works out the uses of each tied module, for a pipeline that is cut anew."""

    def __init__(self, index: Index, cuts: list[int], count: int | None, notes: list[str]) -> None:
        self._index, self._cuts, self._notes = index, cuts, notes
        self._end = count or max(max(info_of(index).layer_files, default=-1) + 2, max(cuts, default=0) + 1)
        self._spans = _spans(index, self._end)
        self._files: dict[str | None, set[int]] = defaultdict(set)
        for alias, name in index.model.aliases.items():
            if (layer := layer_of(alias)) is not None:
                self._files[tied_module(name)].add(layer)

    def with_files(self, module: str) -> list[Use]:
        return [Use(layer, layer) for layer in self._files[module]]

    def of(self, module: str, saved_stages: list[int]) -> list[Use]:
        files, uses = self._files[module], self.with_files(module)
        if not self._cuts:
            return [Use(0, 0)]
        if megatron_of(self._index):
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
            {layer for stage in stages for layer in self._spans[stage]} - info_of(self._index).layer_files.keys()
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
        [layer for group in groups for name in group.names if (layer := layer_of(name)) is not None]
        for groups in index.training.stage_groups
    ]
    starts, stops = [0], [end]
    for before, after in zip(trained[:-1], trained[:0:-1], strict=True):
        starts.append(max(before, default=starts[-1] - 1) + 1)
        stops.append(min(after, default=stops[-1]))
    return list(map(range, starts, reversed(stops)))
