"""The optimizers of a torch job, as one list of groups."""

from typing import Any

import torch

from unickpt.errors import UnsupportedEngineError, UsageError
from unickpt.live.module import LiveModule
from unickpt.live.partitions import OptimizerAdapter, Partition, load_by_own_code, taken_out
from unickpt.live.probing import has_own_loader, keeps_own_masters

_FORWARDING = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")  # their wrappers keep no state


class TorchOptimizers(OptimizerAdapter):
    """None, one or several optimizers that step the module's own parameters."""

    def __init__(self, given: Any, live: LiveModule) -> None:
        self._optimizers, self._live = _each(given), live
        self.wrapper = self.base = next(map(_stepping, self._optimizers), None)
        self.groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        stepped = [id(parameter) for group in self.groups for parameter in group["params"]]
        if strangers := sum(key not in live.tensors for key in stepped):
            raise UnsupportedEngineError(
                f"{strangers} of the optimizer's {len(stepped)} parameters are not in the model. Nothing was changed. "
                "Build the optimizer after fully_shard or parallelize_module, and give a module that holds all that it "
                "steps."
            )
        if len(set(stepped)) < len(stepped):
            raise UsageError("Several groups or optimizers step the same parameter, so its state has no one place.")
        self.partitions = [partition for each in self._optimizers for partition in self._partitions_of(each)]
        is_sharded = any(tensor.window for tensor in live.tensors.values())
        self.takes_one_state_dict = self._optimizers == [self.base] and not is_sharded

    def _partitions_of(self, optimizer: Any) -> list[Partition]:
        inner = _stepping(optimizer)
        own = {id(parameter) for group in inner.param_groups for parameter in group["params"]}
        if keeps_own_masters(inner):
            raise UnsupportedEngineError(
                f"unickpt cannot load into a {type(inner).__name__} that keeps fp32 state for 16-bit parameters. "
                "Nothing was changed. Keep the parameters in fp32, under autocast or FSDP's mixed precision."
            )
        return [
            Partition.whole(parameter, self._members([parameter]), inner, group)
            for group in optimizer.param_groups
            for parameter in group["params"]
            if id(parameter) in own
        ]

    def group_counts(self) -> list[int]:
        return [len(optimizer.param_groups) for optimizer in self._optimizers]

    def settle(self, foreign: dict[Any, Any]) -> None:
        for inner in map(_stepping, self._optimizers):
            hooks = (getattr(inner, f"_optimizer_load_state_dict_{when}_hooks", None) for when in ("pre", "post"))
            if has_own_loader(inner) or any(hooks) or foreign:
                own, groups = [each for each in self.partitions if each.optimizer is inner], inner.param_groups
                load_by_own_code(inner, taken_out(inner, own, [group["params"] for group in groups], foreign))


def _each(given: Any) -> list[Any]:
    """torchtitan holds its optimizers in a container."""
    if given is None:
        return []
    if isinstance(members := getattr(given, "optimizers", given), (list, tuple)):
        return [optimizer for member in members for optimizer in _each(member)]
    if any(kind.__module__.startswith(_FORWARDING) for kind in type(given).__mro__) and hasattr(given, "optimizer"):
        return _each(given.optimizer)
    if not isinstance(given, torch.optim.Optimizer):
        raise UsageError(f"optimizer= takes a torch optimizer or a list of them, not a {type(given).__name__}.")
    return [given]


def _stepping(optimizer: Any) -> Any:
    """ZeroRedundancyOptimizer leaves this rank's parameters to another, and gives it its groups' settings each step."""
    is_spread = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)
    return optimizer.optim if is_spread else optimizer
