"""A torch module with its optimizers and schedulers, as an adapter."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from unickpt.core.index import Framework, Index
from unickpt.core.layout import Layout
from unickpt.core.training import RankState
from unickpt.distributed.torch_group import is_in_a_group
from unickpt.errors import UnsupportedEngineError, UsageError
from unickpt.frameworks.deepspeed.loss_scaler import from_grad_scaler, to_grad_scaler
from unickpt.live.adapters.base import Adapter, RankCoordinates
from unickpt.live.adapters.meta_device import allocating
from unickpt.live.model.stages import join_stages
from unickpt.live.model.tensors import LiveModule, LiveTensor, find_window, survey
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optim.partitions import OptimizerAdapter, Partition, load_by_own_code, take_out_state
from unickpt.live.optim.probe import has_own_loader, keeps_own_masters
from unickpt.live.request import Request

_FORWARDING = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")  # their wrappers keep no state
_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_COUNTERS = ("global_steps", "global_samples", "lr_scheduler")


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
                load_by_own_code(inner, take_out_state(inner, own, [group["params"] for group in groups], foreign))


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


class TorchAdapter(Adapter):
    """Every rank counts as a DP rank, since each tensor says itself which part of it lies here."""

    def __init__(self, model: Any, request: Request) -> None:
        ranks, rank = (dist.get_world_size(), dist.get_rank()) if is_in_a_group() else (1, 0)
        stages = list(map(_unwrap_model, _list_stages(model)))
        for stage in stages:
            _shard_again(stage)
        self._root = join_stages(stages)
        live = survey(self._root, describe=_describe)
        place = RankCoordinates(dp=rank, is_first_replica=rank == 0)
        optimizer = TorchOptimizers(request.job_optimizer, live)
        super().__init__(Layout(dp=ranks, zero_stage=None), place, live, optimizer, request.job_scheduler)

    @classmethod
    def of(cls, job: Any, request: Request) -> Adapter:
        return cls(job, request)

    @staticmethod
    def device(job: Any) -> Any:
        parameters = (each for stage in _list_stages(job) for each in stage.parameters())
        return next((each.device for each in parameters if each.device.type not in ("cpu", "meta")), None)

    def __str__(self) -> str:
        is_sharded = any(tensor.window for tensor in self.live.tensors.values())
        ranks = f" {'sharded over' if is_sharded else 'on'} {self.layout.dp} ranks" if self.layout.dp > 1 else ""
        return f"a {type(self._root).__name__}{ranks}"

    def allocate(self, request: Request) -> AbstractContextManager[object]:
        states = (each.optimizer.state.get(each.values, {}) for each in self.optimizer.partitions)
        if not request.optimizer and any(getattr(v, "is_meta", False) for state in states for v in state.values()):
            raise UsageError(
                "The optimizer made its state on the meta device, and this load restores none. Nothing was changed. "
                "Leave optimizer= out, and build it after the load."
            )
        return allocating(self._root)

    def synchronize(self) -> None:
        for device in {each.tensor.device for each in self.live.tensors.values() if each.tensor.device.type != "cpu"}:
            torch.get_device_module(device).synchronize(device)

    def unused_state(self, index: Index, saved: RankState, request: Request) -> dict[str, Any]:
        """A module counts no steps, so the caller gets the counters."""
        is_users = index.origin.framework is Framework.PYTORCH and "ds_version" not in saved.engine
        used = ["lr_scheduler"] if request.scheduler and not request.module_only and self.scheduler is not None else []
        entries = {key: value for key, value in saved.engine.items() if value is not None and key not in used}
        return {key: value for key, value in entries.items() if is_users or key in _COUNTERS}

    def plan_training(
        self, index: Index, saved: RankState, request: Request, builder: ObjectBuilder, notes: list[str]
    ) -> Callable[[], None]:
        scaler, saved_scaler = request.job_scaler, to_grad_scaler(index)
        if scaler is not None and not hasattr(scaler, "get_scale"):
            raise UsageError(f"scaler= takes a GradScaler, not a {type(scaler).__name__}.")
        if not request.optimizer or not self.optimizer.partitions:
            return lambda: None
        if scaler is None or not scaler.is_enabled():
            if saved_scaler and scaler is None and not from_grad_scaler(saved.client, 0):
                notes.append(
                    f"The loss scale of {saved_scaler['scale']} is not restored. Pass a GradScaler as scaler=."
                )
        elif saved_scaler:
            return partial(scaler.load_state_dict, saved_scaler)
        else:
            notes.append("The loss scale is the job's own: the checkpoint has none.")
        return lambda: None


def _list_stages(job: Any) -> list[Any]:
    return list(job) if isinstance(job, (list, tuple)) else [job]


def _unwrap_model(model: Any) -> Any:
    while (inner := model.module if isinstance(model, _PARALLEL) else model._modules.get("_orig_mod")) is not None:
        model = inner
    return model


def _shard_again(root: Any) -> None:
    """After a forward pass, FSDP2 may have left gathered copies in the parameters' places."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    second: Any = getattr(fsdp, "FSDPModule", ())
    for module in root.modules():
        if isinstance(module, second):
            module.reshard()
        elif isinstance(module, getattr(fsdp, "FullyShardedDataParallel", ())):
            raise UnsupportedEngineError(
                "unickpt cannot load into FullyShardedDataParallel (FSDP1). Nothing was changed. Use fully_shard "
                "(FSDP2), or give FSDP1's state dicts to dcp.load with storage_reader=unickpt.storage_reader(path)."
            )


def _describe(live: LiveTensor, owner: Any) -> None:
    if torch.nn.parameter.is_lazy(live.tensor):
        raise UsageError(f"{live.local_name} has no shape yet. Run its lazy module once before the load.")
    if live.tensor.is_meta and hasattr(owner, "_hf_hook"):
        raise UnsupportedEngineError(
            f"accelerate has offloaded {live.local_name}, and would put its own copy over what is loaded. Nothing was "
            "changed. Load before the model is dispatched."
        )
    live.window = find_window(live.tensor, live.local_name)
