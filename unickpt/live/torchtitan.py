"""What a running job under torchtitan's names shows of its model. torchtitan is never imported from here."""

import re
from collections.abc import Iterable
from typing import Any

from unickpt.core.names import strip_wrappers
from unickpt.frameworks.huggingface.config import Config
from unickpt.live.model.tensors import LiveModule
from unickpt.models.torchtitan import forms
from unickpt.models.torchtitan.forms import Heads
from unickpt.models.torchtitan.translate import TitanJob

_LAYER = re.compile(r"^layers\.[0-9]+\.")
_PAIRS = {"ComplexRoPE": True, "CosSinRoPE": False}
_ENDS = ("tok_embeddings.weight", "norm.weight", "norm.scale", "output.weight", "lm_head.weight")
_ROUTER = {"top_k": "num_experts_per_tok", "route_norm": "norm_topk_prob", "route_scale": "routed_scaling_factor"}


def describe_stage(live: LiveModule) -> TitanJob | None:
    """None if this rank's names are not its. A stage may have nothing but an end of the model."""
    names = {_LAYER.sub("layers.0.", strip_wrappers(name)) for tensor in live.tensors.values() for name in tensor.names}
    if not forms.are_its_names(names) and not names <= {*_ENDS}:
        return None
    heads, rotates_pairs, settings = None, None, dict[str, Any]()
    for name, module in live.root.named_modules():
        role, kind = strip_wrappers(f"{name}.").rstrip(".").rpartition(".")[2], type(module).__name__
        if role in ("attention", "attn") and (found := _read_heads(module)):
            heads, settings["head_dim"] = found, found.size
        elif role == "attention_norm" and isinstance(getattr(module, "eps", None), float):
            settings["rms_norm_eps"] = module.eps
        elif role == "router":
            settings |= {key: getattr(module, own) for own, key in _ROUTER.items() if hasattr(module, own)}
        elif kind in _PAIRS:
            rotates_pairs = _PAIRS[kind]
            settings |= _read_rotary(module.config)
        elif getattr(getattr(module, "freqs_cis", None), "is_complex", bool)():
            rotates_pairs = True
    packages = {type(module).__module__.partition(".")[0] for module in live.root.modules()}
    library = next((name for name in ("torchtitan", "torchtune") if name in packages), None)
    return TitanJob(names=names, library=library, heads=heads, rotates_pairs=rotates_pairs, settings=settings)


def _read_heads(module: Any) -> Heads | None:
    """By torchtitan's attributes, or torchtune's."""
    for keys in (("head_dim", "n_heads", "n_kv_heads"), ("head_dim", "num_heads", "num_kv_heads")):
        if all(type(getattr(module, key, None)) is int for key in keys):
            size, heads, kv_heads = (getattr(module, key) for key in keys)
            return Heads(size, heads // kv_heads)
    return None


def _read_rotary(config: Any) -> Config:
    scalings = {"llama": ("llama3", config.scaling_factor), "yarn": ("yarn", config.rope_factor)}
    kind, factor = scalings.get(config.scaling, (None, 1))
    return {"rope_theta": config.theta, "rope_scaling": {"rope_type": kind, "factor": factor} if factor != 1 else {}}


def join_stages(stages: Iterable[TitanJob | None]) -> TitanJob | None:
    found = list(filter(None, stages))
    if not forms.are_its_names(names := {name for stage in found for name in stage.names}):
        return None
    return TitanJob(
        names=names,
        library=next((stage.library for stage in found if stage.library), None),
        heads=next((stage.heads for stage in found if stage.heads), None),
        rotates_pairs=next((stage.rotates_pairs for stage in found if stage.rotates_pairs is not None), None),
        settings={key: value for stage in found for key, value in stage.settings.items()},
    )
