"""Fill Megatron-Core's optimizers. Each rank reads only its own share of the masters and the moments."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from unickpt.core.optimizer_state import STEP
from unickpt.core.payload import Fragment, Payload
from unickpt.core.placement import MASTER
from unickpt.core.view import View
from unickpt.errors import UnsupportedEngineError
from unickpt.frameworks.transformer_engine.remainders import to_remainder
from unickpt.live.fill import Destination, fill, get_dtype_name
from unickpt.transfer.pool import Pool

MOMENTS = ("exp_avg", "exp_avg_sq")
_BATCH_ELEMENTS = 1 << 24  # a precision-aware optimizer takes its state through fp32 copies


class Share(NamedTuple):
    """The elements of a parameter whose state this rank keeps."""

    parameter: Any
    elements: range
    main: Any  # what the inner optimizer steps
    group: int


def list_optimizers(given: Any) -> list["Optimizer"]:
    if members := given if isinstance(given, (list, tuple)) else getattr(given, "chained_optimizers", None):
        return [optimizer for member in members for optimizer in list_optimizers(member)]
    return [] if not given or getattr(given, "is_stub_optimizer", False) else [Optimizer(given)]


class Optimizer:
    """One of a chain, the distributed one or not. It may also be torch's own."""

    def __init__(self, own: Any) -> None:
        self._own, self._inner = own, getattr(own, "optimizer", own)
        self._is_distributed = hasattr(own, "gbuf_ranges")

    @property
    def groups(self) -> list[dict[str, Any]]:
        return list(self._inner.param_groups)

    @property
    def scaler(self) -> Any:
        return getattr(self._own, "grad_scaler", None)

    def require_adam(self) -> None:
        kind = getattr(getattr(self._own, "config", None), "optimizer", type(self._inner).__name__.lower())
        if kind not in ("adam", "adamw") or not all("betas" in group for group in self.groups):
            raise UnsupportedEngineError(
                f"unickpt fills only Adam's state in a Megatron-Core job, and this one has {kind}. Load with "
                "load_optimizer_states=False (--no-load-optim)."
            )

    def list_shares(self) -> list[Share]:
        own = self._own
        if self._is_distributed:
            buckets = (bucket for buffer in own.gbuf_ranges for each in buffer.values() for bucket in each)
            ranges = {parameter: held["param"] for bucket in buckets for parameter, held in bucket["param_map"].items()}
            places = {parameter: own.model_param_group_index_map[parameter] for parameter in ranges}
            return [
                Share(each, range(ranges[each].start, ranges[each].end), self.groups[group]["params"][at], group)
                for each, (group, at) in places.items()
            ]
        pairs = zip(getattr(own, "fp32_from_float16_groups", ()), getattr(own, "float16_groups", ()), strict=True)
        weights = {main: weight for mains, halves in pairs for main, weight in zip(mains, halves, strict=True)}
        return [
            Share(weights.get(main, main), range(main.numel()), main, number)
            for number, group in enumerate(self.groups)
            for main in group["params"]
        ]

    def keeps_remainders(self, parameter: Any) -> bool:
        """Whether the parameter is the upper half of its master."""
        return bool(getattr(self._inner, "store_param_remainders", False)) and parameter.dtype == torch.bfloat16

    def allocate(self, step: int, options: list[dict[str, Any]]) -> None:
        """Gives it state at this step, with values yet to be filled."""
        groups = [group | own | {STEP: step} for group, own in zip(self.groups, options, strict=True)]
        if self._is_distributed:
            scaler = {"grad_scaler": self.scaler.state_dict()} if self.scaler else {}
            self._own.load_state_dict({"optimizer": {"param_groups": groups}} | scaler)
        for group, new in zip(self.groups, groups, strict=True):
            group |= {key: value for key, value in new.items() if key != "params"}
            for main in group["params"]:
                state = self._inner.state[main]
                state |= {name: torch.empty_like(main) for name in MOMENTS if name not in state}
                if STEP in state or isinstance(self._inner, (torch.optim.Adam, torch.optim.AdamW)):
                    device = main.device if group.get("fused") or group.get("capturable") else "cpu"
                    state[STEP] = torch.tensor(float(step), dtype=torch.float32, device=device)

    def fill(self, cut: Callable[[Any, str], View], pool: Pool) -> None:
        """`cut` gives a state of a parameter."""
        for batch in _in_batches(self.list_shares()):
            states = [self._get_state(share) for share in batch]
            targets = [
                Destination(tensor, _make_payload(cut, share, name, tensor))
                for share, state in zip(batch, states, strict=True)
                for name, tensor in state.items()
            ]
            fill(targets, pool)
            for share, state in zip(batch, states, strict=True) if self._is_distributed else ():
                self._own._set_main_param_and_optimizer_states(share.parameter, state)
        getattr(self._inner, "_sync_hdo_state_to_sub_optimizers", lambda: None)()  # with CPU offload

    def _get_state(self, share: Share) -> dict[str, Any]:
        if self._is_distributed:
            state = self._own._get_main_param_and_optimizer_states(share.parameter)
        else:
            state = self._inner.state[share.main] | {"param": share.main}
        return {name: state[name].detach() for name in ("param", "master_param", *MOMENTS) if name in state}

    def adopt_weights(self) -> None:
        """Makes the model's weights its masters."""
        getattr(self._own, "reload_model_params", lambda: None)()

    def publish_masters(self) -> None:
        """Quantised weights have to come from the masters, with scales that all ranks agree on."""
        ddp = getattr(self._own, "ddp_config", None)
        if getattr(ddp, "fp8_param_gather", False) or getattr(ddp, "fp4_param_gather", False):
            getattr(self._own, "quantize_and_sync_model_params_from_main_params", lambda: None)()


def _make_payload(cut: Callable[[Any, str], View], share: Share, name: str, tensor: Any) -> Payload:
    view = cut(share.parameter, name if name in MOMENTS else MASTER)
    fragment = Fragment(to_remainder(view) if tensor.dtype == torch.int16 else view, share.elements, 0)
    return Payload(get_dtype_name(tensor), len(share.elements), lambda: [fragment])


def _in_batches(shares: list[Share]) -> Iterator[list[Share]]:
    batch, size = [], 0
    for share in shares:
        batch.append(share)
        if (size := size + len(share.elements)) >= _BATCH_ELEMENTS:
            yield batch
            batch, size = [], 0
    yield batch
