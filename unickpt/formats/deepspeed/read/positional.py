"""The optimizers of a save without ZeRO. They lie in the model files, or in a file for each EP rank."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from unickpt.containers import torch_load
from unickpt.core.geometry import Shape
from unickpt.core.layout import Layout
from unickpt.core.objects import StoredTensor, as_count, fields, number
from unickpt.core.optimizer_state import STEP, is_torch_form
from unickpt.errors import SALVAGE, DamagedCheckpointError, listed, parsing
from unickpt.formats.deepspeed.read.module_values import ModuleValues
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.formats.progress import SavedStep
from unickpt.frameworks.deepspeed.experts import group_ep_size, parse_expert_name
from unickpt.frameworks.deepspeed.names import misnamed


@dataclass
class PositionalOptimizer:
    """One rank's optimizer, whose state has no names."""

    path: str
    saved: dict[str, Any]  # a 16-bit wrapper's state dict, or the optimizer's own
    doubts: list[str]

    @property
    def base(self) -> Any:
        return self.saved.get("optimizer_state_dict", self.saved)

    @property
    def progress(self) -> SavedStep:
        holders = [*self.base["state"].values(), *self.base["param_groups"]] if is_torch_form(self.base) else []
        steps = [as_count(fields(holder).get(STEP)) for holder in holders]
        rates = [number(group.get("lr")) for group in fields(self.base).get("param_groups", ())]
        return SavedStep(self.path, max((step for step in steps if step is not None), default=None), rates)


def open_optimizers(save: RankFiles) -> dict[tuple[int, int], PositionalOptimizer]:
    """The optimizers, by MP rank and EP rank."""
    found = {(mp, 0): PositionalOptimizer(model.path, model.optimizer, []) for mp, model in enumerate(save.models)}
    for place, path in sorted(save.folder.expert_optimizers.items()):
        file = torch_load.load(path)
        with parsing(path, "an EP rank's optimizer"):
            found[place] = PositionalOptimizer(path, file.root["optimizer"], misnamed(file))
    return {place: optimizer for place, optimizer in found.items() if isinstance(optimizer.saved, dict)}


def require_every_ep_rank(
    save: RankFiles, optimizers: dict[tuple[int, int], PositionalOptimizer], stored: ModuleValues
) -> int:
    """The number of EP ranks. The last ranks' files leave no gap, but the first shows how many experts it has."""
    found, ranks = 1 + max(ep for _, ep in optimizers), save.layout.dp * save.layout.tp
    first = next(iter(optimizers.values()))
    if not save.folder.expert_optimizers or not is_torch_form(first.base):
        return found
    named = [group_ep_size(group) or 0 for group in first.base["param_groups"]]
    least = max(found, *named) if any(named) else max(found, _ep_by_shapes(first, stored, save.layout))
    ep = next((size for size in range(least, ranks + 1) if ranks % size == 0), found)
    if missing := [save.folder.expert_optimizer_name(0, rank) for rank in range(found, ep)]:
        raise DamagedCheckpointError(
            f"{save.folder.path}: is incomplete. {first.path} holds the optimizer of one of {ep} EP ranks, and "
            f"{listed(missing)} is missing. Restore it, or use an earlier checkpoint. {SALVAGE} takes the weights."
        )
    return ep


def _ep_by_shapes(optimizer: PositionalOptimizer, stored: ModuleValues, layout: Layout) -> int:
    """How many times the model has the experts that this optimizer has state for. 0 if that is unclear."""
    of_experts, dense = Counter[Shape](), Counter[Shape]()
    for name, values in stored.values.items():
        if isinstance(value := values.get(0), StoredTensor) and stored.stages[name] == 0:
            (of_experts if parse_expert_name(name) else dense)[value.shape] += 1
    held = Counter(
        shape
        for state in optimizer.base["state"].values()
        for shape in {value.shape for value in fields(state).values() if isinstance(value, StoredTensor)}
    )
    ratios = [count / (held[shape] - dense[shape]) for shape, count in of_experts.items() if held[shape] > dense[shape]]
    ep = min(ratios, default=0.0)
    return int(ep) if ep.is_integer() and ep and layout.dp * layout.tp % ep == 0 else 0
