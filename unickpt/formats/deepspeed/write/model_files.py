"""What the model, layer and expert files hold, with the buffers and extra state that each rank saved."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from copy import copy
from typing import Any

from unickpt.containers.torch_save import NewTensor
from unickpt.core.index import Index
from unickpt.core.names import CHECKPOINT_WRAPPER, list_wrapped_names, to_state_dict_key
from unickpt.core.objects import Size, fields, fingerprint
from unickpt.core.payload import Payload
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group, RankState
from unickpt.errors import UnsupportedCheckpointError, cannot_reshape, listed
from unickpt.formats.deepspeed.write.cuts import Cuts
from unickpt.formats.deepspeed.write.flats import Buffer, FlatPlanner, choose_model_dtype, is_parameter
from unickpt.formats.deepspeed.write.stages import Stages
from unickpt.formats.deepspeed.write.target import ZeroTarget
from unickpt.frameworks.deepspeed.experts import count_experts, parse_expert_name
from unickpt.frameworks.deepspeed.info import FALLBACK_VERSION, get_deepspeed_info, is_pipeline
from unickpt.frameworks.deepspeed.names import parse_layer, parse_tied_module
from unickpt.frameworks.deepspeed.recorded import INFO_KEY
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.frameworks.megatron.layers import nest_module
from unickpt.frameworks.transformer_engine.growth import carry_over, is_fp8_state, needs_its_stages
from unickpt.frameworks.transformer_engine.merging import reshard_state
from unickpt.training.scheduler import adapt_to_groups


def has_same_ranks(index: Index, target: ZeroTarget) -> bool:
    """Whether each rank that saved a model file of its own has a successor."""
    old, new = index.layout, target.layout
    return target.is_stage3 and (old.tp, old.pp, old.dp) == (new.tp, new.pp, new.dp)


def with_own_values(contents: dict[Any, Any], index: Index, target: ZeroTarget, mp: int, dp: int) -> dict[Any, Any]:
    """A model file's contents, with the buffers and the extra state that this DP rank saved."""
    if not has_same_ranks(index, target) or not (read := index.training.dp_modules.get((mp, dp))):
        return contents
    module = copy(contents["module"])
    module.update((key, value) for key, value in read().items() if key in module)
    return contents | {"module": module}


def require_extra_state(index: Index, target: ZeroTarget) -> None:
    """Raises if the target's ranks cannot be given the extra state that was saved."""
    old, new, saved = index.layout, target.layout, index.model.extra_state
    if old.tp != new.tp and (names := [n for n, each in saved.items() if not reshard_state(each, 0, 1, index.path)[1]]):
        raise _refusal(index, f"its TP ranks saved different {listed(names, 3)}, which cannot be resharded")
    if old.pp != new.pp and (names := [n for n, each in saved.items() if needs_its_stages(each[0], index.path)]):
        raise _refusal(index, f"{listed(names, 3)}, from Transformer Engine 0.1 or 0.2, holds only for PP{old.pp}")
    if target.wanted.has_optimizer and not has_same_ranks(index, target) and (name := next(_by_dp_rank(index), None)):
        raise _refusal(index, f"its DP ranks saved different {name}, which only ZeRO-3 on the same ranks can keep")


def _by_dp_rank(index: Index) -> Iterator[str]:
    """The extra state that differs from DP rank 0's. FP8 scales are bounds, of which any rank's will do."""
    saved = index.model.extra_state
    names = [name for name, each in saved.items() if not is_fp8_state(each[0], index.path)]
    for (mp, _), read in index.training.dp_modules.items() if names else ():
        own = read()
        for name in (name for name in names if to_state_dict_key(name) in own):
            first, value = saved[name][mp % len(saved[name])], own[to_state_dict_key(name)]
            if fingerprint(first) != fingerprint(value) and not reshard_state([first, value], 0, 1, index.path)[1]:
                yield name


def _refusal(index: Index, cause: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{index.path}: {cause}. With --extra-state drop, FP8 scales are reset, and all ranks get the first rank's "
        "other extra state."
    )


def _is_frozen(tensor: Tensor) -> bool:
    return tensor.role == "frozen" and is_parameter(tensor)


class ModelFiles:
    """The contents of the model, layer and expert files, for each model-parallel rank of the target."""

    def __init__(self, index: Index, target: ZeroTarget, stages: Stages, cuts: Cuts) -> None:
        self._index, self._target, self._stages, self._cuts = index, target, stages, cuts
        self._planner = FlatPlanner(index, target, cuts)
        self._is_pipeline = is_pipeline(index)
        self._experts = count_experts(list(index.tensors))
        self._modules: dict[int, dict[str, Any]] = {}
        self._schedulers: dict[tuple[int, int], Any] = {}
        self._held: dict[int, list[Tensor]] = defaultdict(list)
        for name, tensor in index.tensors.items():
            for stage in stages.holding(name):
                self._held[stage].append(tensor)

    def _module(self, tp_rank: int) -> dict[str, Any]:
        """The whole model's state dict on one TP rank."""
        if tp_rank not in self._modules:
            index, target, values = self._index, self._target, {}
            placeholders: dict[str, NewTensor] = {}
            for name, tensor in index.tensors.items():
                dtype = choose_model_dtype(index, target, tensor)
                if target.is_stage3 and is_parameter(tensor):
                    values[name] = placeholders.setdefault(dtype, NewTensor(Payload(dtype, 0, list), (0,)))
                else:
                    view = self._cuts.weight(name, dtype, tp_rank)
                    is_master = self._cuts.is_master(name, view, tp_rank)
                    values[name] = NewTensor(Payload.of(view, dtype, repeats=is_master), view.shape)
            for name in index.model.extra_state:
                values[name] = carry_over(index, name, target.layout, tp_rank, target.notes).value
            self._modules[tp_rank] = values | {alias: values[name] for alias, name in index.model.aliases.items()}
        return self._modules[tp_rank]

    def layers(self, tp_rank: int) -> dict[int, dict[str, Any]]:
        layers: dict[int, dict[str, Any]] = {
            layer: OrderedDict() for layer in get_deepspeed_info(self._index).layer_files
        }
        for name, value in self._module(tp_rank).items() if layers else ():
            if (layer := parse_layer(name)) is not None:
                layers[layer][to_state_dict_key(name.partition(".")[2])] = value
        return layers

    def experts(self) -> dict[tuple[int, int], dict[str, Any]]:
        """Each expert's state dict, by the number of its MoE layer and its own."""
        layers = {prefix: at for at, prefix in enumerate(self._experts)}
        experts: dict[tuple[int, int], dict[str, Any]] = defaultdict(dict)
        for name, value in self._module(0).items() if layers else ():
            if parsed := parse_expert_name(name):
                experts[layers[parsed[0]], parsed[1]][to_state_dict_key(name)] = value
        return experts

    def source_rank(self, stage: int, tp_rank: int) -> int:
        return self._index.nearest_rank(self._target.layout, stage, tp_rank)

    def frozen_buffers(self, stage: int, tp_rank: int) -> dict[str, Buffer]:
        """ZeRO-3's frozen slices, by type. One record for all of a rank's slices keeps the plan small."""
        by_dtype = defaultdict(list)
        for tensor in self._held[stage] if self._target.is_stage3 else ():
            if _is_frozen(tensor):
                by_dtype[choose_model_dtype(self._index, self._target, tensor)].append(tensor.name)
        return {dtype: self._planner.sliced(names, tp_rank) for dtype, names in by_dtype.items()}

    def model_file(
        self, place: tuple[int, int], groups: list[Group], buffers: list[Buffer], slices: dict[str, NewTensor]
    ) -> dict[Any, Any]:
        """A model file's contents, without the client's state. `slices` are the frozen parameters' under ZeRO-3."""
        index, (stage, tp_rank) = self._index, place
        whole = {} if self._is_pipeline else self._module(tp_rank)
        module = OrderedDict(
            (to_state_dict_key(name), value) for name, value in whole.items() if not parse_expert_name(name)
        )
        vars(module).update(
            {"_metadata": OrderedDict(index.model.module_versions)} if index.model.module_versions else {}
        )
        held = [tensor for tensor in self._held[stage] if self._is_on_first_ep_rank(tensor.name)]
        is_nested = get_megatron(index) and not self._is_pipeline
        contents = {
            "module": None if self._is_pipeline else nest_module(module) if is_nested else module,
            "buffer_names": [tensor.name for tensor in held if tensor.role == "buffer"],
            "optimizer": None,
            "param_shapes": [OrderedDict((name, Size(shape)) for name, shape in b.shapes.items()) for b in buffers],
            "shared_params": self._shared_params(),
        }
        contents |= {} if self._target.wanted.has_optimizer else {"param_shapes": None}
        frozen = self._frozen([tensor.name for tensor in held if _is_frozen(tensor)], tp_rank, slices)
        return contents | frozen | self._engine_state(index.training.ranks[self.source_rank(*place)], place, groups)

    def _shared_params(self) -> dict[str, str]:
        """DeepSpeed's loader ignores them. A pipeline has none, but without shards only they name its tied modules."""
        index, aliases = self._index, self._index.model.aliases.items()
        if self._is_pipeline:
            return (
                {} if self._target.wanted.has_optimizer else {a: name for a, name in aliases if parse_tied_module(name)}
            )
        return {a: name for a, name in aliases if name in index.tensors and index.tensors[name].role != "buffer"}

    def _is_on_first_ep_rank(self, name: str) -> bool:
        parsed = parse_expert_name(name)
        return not parsed or parsed[1] < self._experts[parsed[0]] // self._target.layout.ep

    def _frozen(self, names: list[str], tp_rank: int, slices: dict[str, NewTensor]) -> dict[str, Any]:
        """The loader wants a fragment for every frozen parameter of the job, unless there are none at all."""
        index, target = self._index, self._target
        if index.model.frozen_excluded and names and target.is_stage3:
            raise cannot_reshape(
                index.path, f"ZeRO-3 loads all frozen parameters or none, and it has only {listed(names, 3)}"
            )
        if target.layout.zero_stage not in (2, 3) or index.model.frozen_excluded or (index.model.absent and not names):
            return {"frozen_param_shapes": None, "frozen_param_fragments": None}
        fragments = OrderedDict((name, (slices if target.is_stage3 else self._module(tp_rank))[name]) for name in names)
        # It would also give every EP rank the first one's frozen experts.
        is_usable = bool(names) and not (target.layout.ep > 1 and any(map(parse_expert_name, names)))
        # Below ZeRO-2 no file says whether a frozen block was wrapped. ZeRO-2 loads it from the state dict too, and
        # ZeRO-3 gets it under each name that it may have.
        if index.layout.zero_stage not in (2, 3) and any(CHECKPOINT_WRAPPER in name for name in index.tensors):
            is_usable = is_usable and target.is_stage3
            fragments |= {wrapped: fragments[name] for name in names for wrapped in list_wrapped_names(name)}
        shapes = OrderedDict((name, Size(self._cuts.shape(name, tp_rank))) for name in names)
        return {"frozen_param_shapes": shapes, "frozen_param_fragments": fragments if is_usable else None}

    def _engine_state(self, saved: RankState, place: tuple[int, int], groups: list[Group]) -> dict[str, Any]:
        index, layout, key = self._index, self._target.layout, (place[0], self.source_rank(place[0], 0))
        if key not in self._schedulers:
            self._schedulers[key] = adapt_to_groups(index, groups, key[1])
        required = {"global_steps": index.optimizer_step or 0, "skipped_steps": 0, "ds_version": FALLBACK_VERSION}
        changed = {
            "lr_scheduler": self._schedulers[key],
            "dp_world_size": layout.dp,
            "mp_world_size": layout.tp * layout.pp,
            "checkpoint_parallel_dimensions": {"pp_degree": layout.pp, "tp_degree": layout.tp},
            "ds_config": self._target.config,
        }
        if self._experts:
            changed["num_experts"] = list(self._experts.values())
        if INFO_KEY in saved.engine:
            changed[INFO_KEY] = dict(self._info(fields(saved.engine[INFO_KEY])))
        return required | saved.engine | changed

    def _info(self, info: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """Maps and widths hold for one TP. The patterns, which hold for any, describe an even cut."""
        # An export has whole tensors, and still the maps of the run's TP.
        is_resharded = not self._target.layout.tp == self._index.layout.tp > 1
        for key, value in info.items():
            if key == "affine_map" and is_resharded:
                yield key, fields(value) | {"params": {}}
            elif key == "padded_vocab_size":
                yield key, self._cuts.padded_vocab_size or value
            elif key != "sub_param_shard_widths" or not is_resharded:
                yield key, value
