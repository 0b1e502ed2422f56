"""Decode quantised weights as they are read: block-scaled FP8, MXFP4, and bitsandbytes' 4 and 8 bits."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

from unickpt.core.decoding import BlockScaled, Microscaled, RowScaled, TableScaled
from unickpt.core.dtypes import FLOATS, itemsize
from unickpt.core.edits import apply_transforms, replace_tensors, without
from unickpt.core.geometry import Shape, as_shape, ceil_div
from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.core.placement import VALUE, Placement
from unickpt.core.report import Report
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.core.view_ops import reshape
from unickpt.errors import UnsupportedCheckpointError, parsing
from unickpt.frameworks.huggingface.config import CONFIG, read_json
from unickpt.models import hub_files
from unickpt.transfer.reader import ViewReader

_SCALES, _BLOCKS, _STATE, _LARGEST = "_scale_inv", "_blocks", ".quant_state.bitsandbytes__", ".SCB"
_OF_4_BITS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_LONGEST_STATE = 4096
Originals = Callable[[str], View | None]


class _Decoded(NamedTuple):
    view: View  # under the weight's name
    parts: list[str]  # the tensors that it is made from
    dtype: str  # of a model that holds it
    unused: tuple[str, ...] = ()  # those that only serve the quantised layer


def decode(index: Index, originals: Originals = lambda name: None) -> Index:
    """The index with plain weights. `originals` has those that bitsandbytes quantised, if the run saved only scales."""
    tensors = {name: tensor for name, tensor in index.tensors.items() if len(tensor.states) == 1}
    with parsing(index.path, "a quantised model"):
        found = [*_find_fp8(index, tensors), *_find_mxfp4(tensors), *_find_bitsandbytes(tensors, originals)]
    if not found:
        return index
    unused, report = [name for each in found for name in each.unused if name in tensors], Report()
    report.omit_tensors([tensors[name] for name in unused], "no place", "they only serve the quantised layers")
    new: dict[str, list[Tensor]] = {name: [] for each in found for name in each.parts}
    for view, parts, dtype, _ in found:
        new[parts[0]] = [Tensor(view.name, "frozen", {VALUE: view}, Placement(), dtype)]
    plain = {each.view.name for each in found}
    index = index.with_model(absent=[name for name in index.model.absent if name not in plain])
    result = apply_transforms(index, [lambda index: replace_tensors(without(index, unused), new)])
    return result.with_omissions(report.omissions)


def _find_fp8(index: Index, tensors: Mapping[str, Tensor]) -> Iterator[_Decoded]:
    names = [name for name in tensors if name + _SCALES in tensors and tensors[name].weight.dtype.startswith("float8")]
    path = hub_files.find(index).paths.get(CONFIG) if names else None
    stated = fields(read_json(path).get("quantization_config")).get("weight_block_size") if path else None
    for name in names:
        codes, scales = tensors[name].weight, tensors[name + _SCALES].weight
        if len(codes.shape) < 2:
            raise ValueError(f"{name} has scales, but is no matrix")
        if scales.numel == prod(codes.shape[:-2]):
            scales, block = reshape(scales, (*codes.shape[:-2], 1, 1)), codes.shape[-2:]
        else:
            block = as_shape(stated) if stated else _infer_block(codes.shape, scales.shape)
        block = (*(1,) * (len(codes.shape) - 2), *block)
        if len(block) != len(codes.shape) or 0 in block or tuple(map(ceil_div, codes.shape, block)) != scales.shape:
            raise UnsupportedCheckpointError(
                f"{index.path}: {name} is {list(codes.shape)} with {list(scales.shape)} scales, and no {CONFIG} beside "
                "it has a weight_block_size that fits them. Put the model's own there."
            )
        view = View.computed(name, codes.shape, "float32", BlockScaled(codes, scales, block))
        activations = f"{name.removesuffix('.weight')}.activation_scale", f"{name}_activation_scale"
        yield _Decoded(view, [name, name + _SCALES], "bfloat16", activations)


def _infer_block(shape: Shape, scales: Shape) -> Shape:
    """A size that divides and is a power of two leaves no room for short last blocks of another."""
    if len(scales) != len(shape):
        return 0, 0
    sizes = [
        size // count if count and size % count == 0 else 0
        for size, count in zip(shape[-2:], scales[-2:], strict=False)
    ]
    return tuple(size if size.bit_count() == 1 else 0 for size in sizes)


def _find_mxfp4(tensors: Mapping[str, Tensor]) -> Iterator[_Decoded]:
    """A stack of experts is stored with its last two dimensions swapped."""
    for name in (name.removesuffix(_BLOCKS) for name in tensors if name.endswith(_BLOCKS)):
        if exponents := tensors.get(f"{name}_scales"):
            blocks, scales = tensors[name + _BLOCKS].weight, exponents.weight
            if (blocks.dtype, scales.dtype, len(scales.shape), blocks.shape[:-1]) == (
                "uint8",
                "uint8",
                3,
                scales.shape,
            ):
                shape = scales.shape[0], 2 * prod(blocks.shape[2:]), scales.shape[1]
                view = View.computed(name, shape, "bfloat16", Microscaled(blocks, scales))
                yield _Decoded(view, [name + _BLOCKS, exponents.name], "bfloat16")


def _find_bitsandbytes(tensors: Mapping[str, Tensor], originals: Originals) -> Iterator[_Decoded]:
    for key in tensors:
        name = key.partition(_STATE)[0] if _STATE in key else f"{key.removesuffix(_LARGEST)}.weight"
        if _STATE not in key and not key.endswith(_LARGEST):
            continue
        saved = tensors.get(name)
        if (source := saved.weight if saved else originals(name)) is None:
            continue
        own = [name] if saved else []
        if _STATE in key:
            parts = [name + end for end in _OF_4_BITS if name + end in tensors]
            view = _decode_4_bits(name, source, 4 if saved else 0, tensors, tensors[key].weight)
            yield _Decoded(view, [*own, *parts], view.dtype, (key,))
        elif source.shape[:1] == tensors[key].shape and (not saved or source.dtype == "int8"):
            view = View.computed(name, source.shape, "float32", RowScaled(source, tensors[key].weight))
            yield _Decoded(view, [*own, key], "float16", (f"{name}_format",))


def _decode_4_bits(name: str, source: View, bits: int, tensors: Mapping[str, Tensor], saved: View) -> View:
    with ViewReader() as reader:
        state = json.loads(reader.read(saved, range(min(saved.numel, _LONGEST_STATE))).tobytes())
    shape, (block,) = as_shape(state["shape"]), as_shape([state["blocksize"]])
    scales, table = (tensors[name + end].weight for end in _OF_4_BITS[:2])
    if "nested_blocksize" in state:
        outer, outer_table = (tensors[name + end].weight for end in _OF_4_BITS[2:])
        nested = TableScaled(
            scales, 8, outer_table, outer, state["nested_blocksize"], "float32", state["nested_offset"]
        )
        scales = View.computed(name, scales.shape, "float32", nested)
    count = ceil_div(prod(shape), 2 * itemsize(source.dtype)) if bits else prod(shape)  # FSDP packs them into floats
    if state["dtype"] not in FLOATS or (source.numel, scales.numel) != (count, ceil_div(prod(shape), block)):
        raise ValueError(f"{name} does not have the shape {list(shape)} that was quantised")
    formula = TableScaled(reshape(source, (count,)), bits, table, scales, block, state["dtype"])
    return replace(reshape(View.computed(name, (prod(shape),), state["dtype"], formula), shape), name=name)
