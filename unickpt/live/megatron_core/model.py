"""A job's model chunks, which say themselves where each of their tensors is in the whole."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from unickpt.core.geometry import Box, Shape
from unickpt.core.view import View
from unickpt.core.view_ops import concat, reshape
from unickpt.errors import UnsupportedEngineError
from unickpt.frameworks.megatron.args import MegatronInfo
from unickpt.frameworks.megatron.run_config import UNRECORDED, make_model_args

_OF_THE_MODEL = """position_embedding_type rotary_base rotary_percent share_embeddings_and_output_weights vocab_size
    hybrid_layer_pattern""".split()
_OF_THE_LAUNCH = ("seq_length", "rope_scaling_factor", "global_batch_size", "world_size")
_INTERLEAVED = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")


def list_chunks(job: Any) -> list[Any]:
    """Without their wrappers; none unless it is a model of Megatron-Core's, or a list of them."""
    kind = getattr(sys.modules.get("megatron.core.transformer.module"), "MegatronModule", ())
    chunks = list(job) if isinstance(job, (list, tuple)) else [job]
    if not all(isinstance(chunk, kind) for chunk in chunks):
        return []
    for at, chunk in enumerate(chunks):
        while isinstance(getattr(chunk, "module", None), torch.nn.Module):
            chunks[at] = chunk = chunk.module
    return chunks


def get_launch_args() -> Any:
    """Megatron-LM's, if the job is one of its scripts."""
    return getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)


class Part(NamedTuple):
    """A box of a whole tensor."""

    key: str
    shape: Shape  # of the whole
    box: Box


class Entry(NamedTuple):
    """A tensor of a chunk's state dict. It is its parts, row after row."""

    tensor: Any
    parts: list[Part]

    def cut(self, wholes: list[View]) -> View:
        """From a view of each part's whole."""
        rows = (-1, *self.tensor.shape[1:])
        views = [whole.crop(part.box) for whole, part in zip(wholes, self.parts, strict=True)]
        if len(views) == 1:
            return reshape(views[0], tuple(self.tensor.shape))
        return concat([reshape(view, (view.shape[-len(rows)], *rows[1:])) for view in views], 0)


class Model:
    """This rank's chunks."""

    def __init__(self, chunks: list[Any]) -> None:
        self.chunks, self.config = chunks, chunks[0].config
        group = getattr(getattr(chunks[0], "pg_collection", None), "dp_cp", None)
        group = group or sys.modules["megatron.core.parallel_state"].get_data_parallel_group(with_context_parallel=True)
        metadata = {"singleton_local_shards": False, "dp_cp_group": group}
        self.states = [chunk.sharded_state_dict(metadata=dict(metadata)) for chunk in chunks]
        own = (value for state in self.states for value in state.values())
        self.entries = [Entry(each.data, list(_list_parts(each))) for each in own if _is_tensor(each)]

    def require_supported(self) -> None:
        cause = next((f"--{key.replace('_', '-')}" for key in _INTERLEAVED if getattr(self.config, key, None)), None)
        if any(hasattr(entry.tensor, "device_mesh") or entry.tensor.is_meta for entry in self.entries):
            cause = "FSDP, or tensors on the meta device"
        if any(not _are_in_order(each) for state in self.states for each in state.values() if _is_tensor(each)):
            cause = "a module that rearranges its tensors as it saves them"
        if cause:
            raise UnsupportedEngineError(
                f"unickpt cannot fill a Megatron-Core job with {cause}. Run `unickpt convert --to megatron-core`, and "
                "use Megatron's own load."
            )

    @property
    def shapes(self) -> dict[str, Shape]:
        return {part.key: part.shape for entry in self.entries for part in entry.parts}

    def list_objects(self) -> Iterator[Any]:
        """Its modules' extra state."""
        return (each for state in self.states for each in state.values() if hasattr(each, "unique_key"))

    def describe(self) -> MegatronInfo | None:
        """Its settings as Megatron-LM's arguments; None unless it is a language model."""
        chunk, launch = self.chunks[0], get_launch_args()
        if not hasattr(chunk, "position_embedding_type"):
            return None
        model = {key: getattr(chunk, key) for key in _OF_THE_MODEL if hasattr(chunk, key)}
        model |= {key: getattr(launch, key) for key in _OF_THE_LAUNCH if hasattr(launch, key)}
        model["max_position_embeddings"] = chunk.max_sequence_length
        model["rope_scaling"] = getattr(chunk, "rotary_scaling", False)
        rotary = getattr(chunk, "rotary_pos_emb", None)
        model["seq_len_interpolation_factor"] = getattr(rotary, "seq_len_interpolation_factor", None)
        args = make_model_args(model | vars(self.config), getattr(self.config.activation_func, "__name__", ""))
        args[UNRECORDED] += ["rope_scaling"] if model["rope_scaling"] and not launch else []
        return MegatronInfo(args)

    def finish(self, extra_state: dict[str, Any]) -> None:
        """Lets the modules see what they were given, as they do in Megatron's own load."""
        for chunk, state in zip(self.chunks, self.states, strict=True):
            own = {name: each.data for name, each in state.items() if _is_tensor(each)}
            keys = {name: getattr(each, "unique_key", None) for name, each in state.items()}
            own |= {name: extra_state[key] for name, key in keys.items() if key in extra_state}
            chunk.load_state_dict(own, strict=False)


def _is_tensor(sharded: Any) -> bool:
    return not hasattr(sharded, "unique_key") and isinstance(getattr(sharded, "data", None), torch.Tensor)


def _build(sharded: Any) -> list[Any]:
    """A factory gives the blocks of a fused tensor, such as the gate and the up."""
    built = sharded.build() if hasattr(sharded, "build_fn") else [sharded]
    return list(built.values() if isinstance(built, dict) else built)


def _list_parts(sharded: Any) -> Iterator[Part]:
    for each in _build(sharded):
        box = Box(tuple(each.global_offset), (1,) * each.prepend_axis_num + tuple(each.local_shape))
        yield Part(each.key, tuple(each.global_shape), box)


def _are_in_order(sharded: Any) -> bool:
    """Whether the blocks are its rows in turn. The factory is given the rows' numbers to see that."""
    if not hasattr(sharded, "build_fn"):
        return True
    shape = sharded.data.shape
    numbers = torch.arange(shape[0], device="cpu")
    blocks = [
        each.data for each in _build(replace(sharded, data=numbers.view(-1, *[1] * len(shape[1:])).expand(shape)))
    ]
    if any(block.shape[1:] != shape[1:] for block in blocks):
        return False
    return bool(torch.equal(torch.cat([block[(slice(None), *[0] * len(shape[1:]))] for block in blocks]), numbers))
