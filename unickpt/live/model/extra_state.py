"""What the module restores by its own code: extra state, keys of its own, and whatever `custom_load_fn` wants."""

from collections import OrderedDict
from typing import Any

import torch

from unickpt.core.index import Index
from unickpt.errors import UnsafeCheckpointError, listed
from unickpt.frameworks.transformer_engine import growth
from unickpt.frameworks.transformer_engine.encodings import decode
from unickpt.frameworks.transformer_engine.modules import require_opt_in, unpickles_state
from unickpt.live.adapters.base import Adapter
from unickpt.live.model.hooks import HookEffects, run_post_hooks
from unickpt.live.model.match import Matches
from unickpt.live.model.tensors import LiveTensor
from unickpt.live.objects import ObjectBuilder
from unickpt.live.request import Request
from unickpt.sharding.slots import LocalShard


class ModuleState:
    """The values for the module's own code. They are built before the job is touched, and handed over by `apply`."""

    def __init__(
        self,
        index: Index,
        adapter: Adapter,
        request: Request,
        matches: Matches,
        cuts: dict[LiveTensor, LocalShard],
        hooks: HookEffects,
        builder: ObjectBuilder,
        notes: list[str],
    ) -> None:
        self._index, self._adapter, self._builder = index, adapter, builder
        self._hooks, self._notes = hooks, notes
        self._load = request.custom_load_fn
        self._views = {cut.tensor.name: cut.view() for live, cut in cuts.items() if self._load and not live.window}
        self._unmergeable: list[str] = []
        self._emptied: list[str] = []
        saved_as, live = matches.saved_as, adapter.live
        keys = saved_as if self._load else [key for key in live.custom_keys if key in saved_as]
        values = {name: self._value(name) for name in dict.fromkeys(saved_as[key] for key in keys)}
        self._entries = OrderedDict((key, values[saved_as[key]]) for key in keys)
        self._extra = [
            (owner, self._value(names[0], unpickles_state(owner)))
            for keys, owner in (() if self._load else live.stateful)
            if (names := [saved_as[key] for key in keys if key in saved_as])
        ]
        if self._unmergeable:
            request.permit_change(
                f"The TP ranks saved different extra state ({listed(self._unmergeable, 3)}), which cannot be joined, "
                "so each rank can only get that of the first old rank in its place.",
                f"Resume with TP{index.layout.tp}.",
                notes,
            )
        if self._emptied:
            request.permit_change(
                f"The FP8 scales of {listed(self._emptied, 3)} hold only for the saved pipeline stages.",
                f"Resume with PP{index.layout.pp}.",
                notes,
            )

    def leaves(self, live: LiveTensor) -> bool:
        """Whether this tensor is for the plugin to fill. A ZeRO-3 slice always is."""
        return self._load is None or live.unsliced_shape is not None

    def _value(self, name: str, is_unpickled: bool = False) -> Any:
        index, layout = self._index, self._adapter.layout
        if tensor := index.tensors.get(name):
            if self._load and self._adapter.is_sliced and tensor.role != "buffer":
                return torch.empty(0)  # as in DeepSpeed's own state dict
            return self._builder.tensor(self._views.get(name, tensor.weight), tensor.dtype)
        value, is_whole, is_reset = growth.carry_over(index, name, layout, self._adapter.rank.tp, self._notes)
        if not is_whole:
            self._unmergeable.append(name)
        if is_reset:
            self._emptied.append(name)
        # The module is going to unpickle what is nested in it, with no allow-list.
        decoded = decode(value, index.path)
        if is_unpickled:
            require_opt_in(decoded, index.path, name)
        if decoded.state is not value:
            self._builder.vet(decoded.state, name)
        elif is_unpickled and decoded.encoding == "other":
            raise UnsafeCheckpointError(
                f"{index.path}: {name} is in no encoding that can be checked, and its module would unpickle it. "
                "`unickpt convert --extra-state drop` writes the checkpoint without it."
            )
        return self._builder.build(value, name)

    def apply(self) -> None:
        module = self._adapter.live.root
        if self._load:
            self._load(src=self._entries, dst=module)
        elif self._entries:
            torch.nn.Module.load_state_dict(module, self._entries, strict=False)
        for owner, state in self._extra:
            owner.set_extra_state(state)
        for member, value in self._hooks.supplied.items():
            member.tensor.copy_(value)

    def finish(self) -> None:
        """Runs the post-hooks, once the weights are in place. A real `load_state_dict` has run these itself."""
        if not self._load and not self._entries:
            self._hooks.replay()
            run_post_hooks(self._adapter.live.root, *map(list, self._hooks.reported))
