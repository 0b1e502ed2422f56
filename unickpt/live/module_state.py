"""What the module restores by its own code: extra state, keys of its own, and whatever `custom_load_fn` wants."""

import os
import re
import sys
from collections import OrderedDict
from typing import Any

import torch

from unickpt.core.index import Index
from unickpt.errors import UnsafeCheckpointError, listed
from unickpt.frameworks.transformer_engine import growth
from unickpt.frameworks.transformer_engine.encodings import Decoded, decode
from unickpt.frameworks.transformer_engine.layout import recipe_of
from unickpt.frameworks.transformer_engine.merging import for_rank
from unickpt.live.cutting import Cut
from unickpt.live.deepspeed.engine import Engine
from unickpt.live.deepspeed.module import LiveTensor
from unickpt.live.hooks import HookEffects, run_post_hooks
from unickpt.live.matching import Matches
from unickpt.live.objects import ObjectBuilder
from unickpt.live.request import Request

_OPT_IN = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"


class ModuleState:
    def __init__(
        self,
        index: Index,
        engine: Engine,
        request: Request,
        matches: Matches,
        cuts: dict[LiveTensor, Cut],
        hooks: HookEffects,
        builder: ObjectBuilder,
        notes: list[str],
    ) -> None:
        self._index, self._engine, self._builder = index, engine, builder
        self._hooks = hooks
        self._load = request.custom_load_fn
        self._views = {cut.tensor.name: cut.view(cut.tensor.weight_state) for cut in cuts.values() if self._load}
        self._unmergeable: list[str] = []
        saved_as, live = matches.saved_as, engine.live
        keys = saved_as if self._load else [key for key in live.custom_keys if key in saved_as]
        values = {name: self._value(name) for name in dict.fromkeys(saved_as[key] for key in keys)}
        self._entries = OrderedDict((key, values[saved_as[key]]) for key in keys)
        self._extra = [
            (owner, self._value(names[0], _unpickles(owner)))
            for keys, owner in (() if self._load else live.stateful)
            if (names := [saved_as[key] for key in keys if key in saved_as])
        ]
        if self._unmergeable:
            notes.append(
                f"The TP ranks saved different extra state ({listed(self._unmergeable, 3)}), which cannot be joined: "
                "each rank gets that of the first old rank in its place."
            )

    def leaves(self, live: LiveTensor) -> bool:
        """Whether this tensor is for the plugin to fill. A ZeRO-3 slice always is."""
        return self._load is None or hasattr(live.tensor, "ds_id")

    def _value(self, name: str, is_unpickled: bool = False) -> Any:
        index, layout = self._index, self._engine.layout
        if tensor := index.tensors.get(name):
            if self._load and layout.zero_stage == 3 and tensor.role != "buffer":
                return torch.empty(0)  # as in DeepSpeed's own state dict
            return self._builder.tensor(self._views.get(name, tensor.weight), tensor.dtype)
        value, is_whole = for_rank(index.extra_state[name], self._engine.tp_rank, layout.tp, index.path)
        if not is_whole:
            self._unmergeable.append(name)
        if layout.pp != index.layout.pp:  # its positions in the old releases' buffer hold for one process
            value = growth.compacted(value, index.path)
        # The module is going to unpickle what is nested in it, with no allow-list.
        decoded = decode(value, index.path)
        if is_unpickled:
            _require_opt_in(decoded, index.path, name)
        if decoded.state is not value:
            self._builder.vet(decoded.state, name)
        elif is_unpickled and decoded.encoding == "other":
            raise UnsafeCheckpointError(
                f"{index.path}: {name} is in no encoding that can be checked, and its module would unpickle it. "
                "`unickpt convert --extra-state drop` writes the checkpoint without it."
            )
        return self._builder.build(value, name)

    def apply(self) -> None:
        module = self._engine.module
        if self._load:
            self._load(src=self._entries, dst=module)
        elif self._entries:
            torch.nn.Module.load_state_dict(module, self._entries, strict=False)
        for owner, state in self._extra:
            owner.set_extra_state(state)
        for member, value in self._hooks.supplied.items():
            member.tensor.copy_(value)

    def finish(self) -> None:
        """Once the weights are in place. A real `load_state_dict` has run these itself."""
        if not self._load and not self._entries:
            run_post_hooks(self._engine.module, *map(list, self._hooks.reported))


def _require_opt_in(decoded: Decoded, path: str, name: str) -> None:
    """Transformer Engine would raise only after the whole read. The check came with 2.16.1 and 2.17.1."""
    version = getattr(sys.modules.get("transformer_engine"), "__version__", "")
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    has_check = "transformer_engine.pytorch._extra_state" in sys.modules or release >= (2, 17, 1)
    has_check |= (2, 16, 1) <= release < (2, 17)
    is_delayed = decoded.encoding == "pickled uint8 tensor" and recipe_of(decoded.state) == "DelayedScaling"
    if has_check and (is_delayed or decoded.encoding == "BytesIO") and os.environ.get(_OPT_IN) != "1":
        raise UnsafeCheckpointError(
            f"{path}: {name} is a pickle, which this Transformer Engine refuses to load. If you trust the checkpoint, "
            f"set {_OPT_IN}=1 on every rank. `unickpt convert --extra-state drop` writes it without the FP8 scales."
        )


def _unpickles(module: Any) -> bool:
    return any(kind.__module__.startswith("transformer_engine.") for kind in type(module).__mro__)
