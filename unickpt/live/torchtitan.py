"""What a running job under torchtitan's names shows of its model. torchtitan is never imported from here."""

import re
from collections.abc import Iterable
from typing import Any

from unickpt.core.names import strip_wrappers
from unickpt.frameworks.huggingface.config import Config
from unickpt.live.model.tensors import LiveModule
from unickpt.models.torchtitan import forms
from unickpt.models.torchtitan.forms import Heads
from unickpt.models.torchtitan.job import LLAMA_SCALING, TitanJob

_LAYER = re.compile(r"^layers\.[0-9]+\.")
_PAIRS = {"ComplexRoPE": True, "CosSinRoPE": False}
_ENDS = ("tok_embeddings.weight", "norm.weight", "norm.scale", "output.weight", "lm_head.weight")
_ROUTER = {"top_k": "num_experts_per_tok", "route_norm": "norm_topk_prob", "route_scale": "routed_scaling_factor"}
_OF_TORCHTUNE = ("scale_factor", "low_freq_factor", "high_freq_factor", "old_context_len")


def describe_stage(live: LiveModule) -> TitanJob | None:
    """None if this rank's names are not its. A stage may have nothing but an end of the model."""
    names = {_LAYER.sub("layers.0.", strip_wrappers(name)) for tensor in live.tensors.values() for name in tensor.names}
    if not forms.are_its_names(names) and not names <= {*_ENDS}:
        return None
    heads, rotates_pairs, settings, packages = None, None, dict[str, Any](), set[str]()
    for name, module in live.root.named_modules():
        role, kind = strip_wrappers(f"{name}.").rstrip(".").rpartition(".")[2], type(module).__name__
        packages.add(type(module).__module__.partition(".")[0])
        settings |= _read_settings(role, module)
        if role in ("attention", "attn") and (found := _read_heads(module)):
            heads, settings["head_dim"] = found, found.size
        elif kind in _PAIRS:
            rotates_pairs = _PAIRS[kind]
            settings |= _read_rotary(module.config)
        elif getattr(getattr(module, "freqs_cis", None), "is_complex", bool)():
            rotates_pairs = True
    library = next((name for name in ("torchtitan", "torchtune") if name in packages), None)
    return TitanJob(names=names, library=library, heads=heads, rotates_pairs=rotates_pairs, settings=settings)


def _read_heads(module: Any) -> Heads | None:
    """By torchtitan's attributes, or torchtune's."""
    for keys in (("head_dim", "n_heads", "n_kv_heads"), ("head_dim", "num_heads", "num_kv_heads")):
        if all(type(getattr(module, key, None)) is int for key in keys):
            size, heads, kv_heads = (getattr(module, key) for key in keys)
            return Heads(size, heads // kv_heads)
    return None


def _read_settings(role: str, module: Any) -> Config:
    if role in ("attention_norm", "sa_norm") and hasattr(module, "eps"):
        return {"rms_norm_eps": module.eps}
    if role == "attention" and hasattr(module, "kv_lora_rank") and hasattr(module, "softmax_scale"):
        return {"softmax_scale": module.softmax_scale}
    if role == "router" and hasattr(module, "score_func"):
        score = module.score_func if isinstance(module.score_func, str) else type(module.score_func).__name__.lower()
        groups, chosen = (getattr(module, key, None) or 1 for key in ("num_expert_groups", "num_limited_groups"))
        own = {key: getattr(module, attribute) for attribute, key in _ROUTER.items() if hasattr(module, attribute)}
        return own | {"scoring_func": score, "expert_groups": (groups, chosen) if chosen < groups else None}
    if role == "pos_embeddings" and hasattr(module, "base"):
        is_scaled = hasattr(module, "scale_factor")
        return {"rope_theta": module.base, "rope_scaling": _as_llama3(module, _OF_TORCHTUNE) if is_scaled else {}}
    own = {"score_before_experts": module.score_before_experts} if hasattr(module, "score_before_experts") else {}
    args = getattr(module, "model_args", None) or getattr(module, "params", None)  # 0.2's, or Meta's
    return own | (_read_arguments(args) if hasattr(args, "rope_theta") else {})


def _as_llama3(owner: Any, attributes: tuple[str, ...] = ("scaling_factor", *LLAMA_SCALING[1:])) -> Config:
    values = dict(zip(LLAMA_SCALING, (getattr(owner, key) for key in attributes), strict=True))
    return {"rope_type": "llama3"} | values if values["factor"] != 1 else {}


def _as_yarn(owner: Any) -> Config:
    """It scales no cosine, whatever the factor."""
    own = {"factor": owner.rope_factor, "original_max_position_embeddings": owner.original_seq_len}
    own |= {"beta_fast": owner.beta_fast, "beta_slow": owner.beta_slow, "attention_factor": 1.0}
    return {"rope_type": "yarn"} | own if owner.rope_factor != 1 else {}


def _read_rotary(config: Any) -> Config:
    scaling = _as_llama3(config) if config.scaling == "llama" else _as_yarn(config) if config.scaling == "yarn" else {}
    return {"rope_theta": config.theta, "rope_scaling": scaling}


def _read_arguments(args: Any) -> Config:
    if hasattr(args, "use_scaled_rope"):  # whose factors are in Meta's code
        return {"rope_theta": args.rope_theta} | ({} if args.use_scaled_rope else {"rope_scaling": {}})
    scaling = _as_llama3(args.rope_scaling_args) if hasattr(args, "rope_scaling_args") else {}
    is_extended = hasattr(args, "rope_factor") and args.max_seq_len > args.original_seq_len
    return {"rope_theta": args.rope_theta, "rope_scaling": _as_yarn(args) if is_extended else scaling}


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
