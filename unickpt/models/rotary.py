"""The scaling of rotary embeddings, between Megatron's arguments and transformers' `rope_scaling`."""

from math import log
from typing import Any

Scaling = dict[str, Any]  # as transformers writes it
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}  # fixed in Core
_LENGTH = "original_max_position_embeddings"
_YARN_KEYS = {"rope_type", "factor", _LENGTH, "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"}


def read_scaling(args: dict[str, Any]) -> Scaling | None:
    """`args` has no None."""
    if args.get("multi_latent_attention"):
        return _read_latent(args)
    factor = args.get("rotary_seq_len_interpolation_factor")
    if args.get("position_embedding_type") == "yarn":
        own = {key.removeprefix("yarn_"): value for key, value in args.items() if key.startswith("yarn_")}
        shared = {key: args[key] for key in ("rotary_scaling_factor", "mscale", "mscale_all_dim") if key in args}
        return {"rope_type": "linear and yarn", "factor": factor} if factor else _read_yarn(shared | own)
    if factor:
        return {"rope_type": "linear and llama3" if args.get("use_rope_scaling") else "linear", "factor": factor}
    llama3 = {"rope_type": "llama3", "factor": args.get("rope_scaling_factor", 8.0)} | _LLAMA3
    return llama3 if args.get("use_rope_scaling") else None


def _read_latent(args: dict[str, Any]) -> Scaling | None:
    if args.get("rope_type", "yarn") == "yarn":
        return _read_yarn(args)
    factor = args.get("rotary_scaling_factor", 1)
    if _magnitude(factor, args.get("mscale_all_dim", 0)) != 1:  # Megatron applies it whatever the type
        return {"rope_type": "YaRN's softmax scale alone", "factor": factor}
    return None


def _read_yarn(args: dict[str, Any]) -> Scaling | None:
    scaling = {"rope_type": "yarn", "factor": args.get("rotary_scaling_factor", 1), _LENGTH: args.get(_LENGTH, 4096)}
    scaling |= {key: args[key] for key in ("beta_fast", "beta_slow") if key in args}
    scaling["truncate"] = args.get("correction_range_round_to_int", True)
    return _with_magnitudes(scaling, args.get("mscale", 1), args.get("mscale_all_dim", 0))


def _magnitude(factor: float, mscale: float) -> float:
    return 0.1 * mscale * log(factor) + 1 if factor > 1 else 1.0


def _with_magnitudes(scaling: Scaling, mscale: float, all_dim: float) -> Scaling | None:
    """In one form. transformers heeds Megatron's two numbers only if neither is 0."""
    if (factor := scaling["factor"]) == 1:
        return None
    found = {"rope_type": "yarn", "factor": float(factor), _LENGTH: scaling[_LENGTH]}
    found |= {key: float(scaling.get(key) or usual) for key, usual in (("beta_fast", 32), ("beta_slow", 1))}
    found |= {} if scaling.get("truncate", True) else {"truncate": False}
    found |= {"mscale": round(float(mscale), 9), "mscale_all_dim": float(all_dim)} if all_dim else {}
    if not (mscale and all_dim) and (round(mscale, 9), all_dim) != (1, 0):
        found["attention_factor"] = round(_magnitude(factor, mscale) / _magnitude(factor, all_dim), 9)
    return found


def _find_mscale(scaling: Scaling) -> float:
    """Megatron's, for the factor on the cosines and sines that transformers takes from this."""
    factor, all_dim, stated = scaling["factor"], scaling.get("mscale_all_dim") or 0, scaling.get("attention_factor")
    if factor <= 1 or (stated is None and not all_dim):
        return 1.0
    if stated is None and scaling.get("mscale"):
        return float(scaling["mscale"])
    wanted = _magnitude(factor, 1) if stated is None else stated
    return float((wanted * _magnitude(factor, all_dim) - 1) / (0.1 * log(factor)))


def normalise_scaling(scaling: Scaling | None, max_length: int | None) -> Scaling | None:
    """A configuration's, in the form that `read_scaling` gives."""
    if not scaling or scaling.get("rope_type") != "yarn" or not scaling.get("factor"):
        return scaling
    unknown = {key: value for key, value in scaling.items() if key not in (*_YARN_KEYS, "attention_factor")}
    found = _with_magnitudes({_LENGTH: max_length} | scaling, _find_mscale(scaling), scaling.get("mscale_all_dim") or 0)
    return found and found | {key: value for key, value in unknown.items() if not key.startswith("mrope_")}


def make_scaling_args(scaling: Scaling | None, is_latent: bool) -> dict[str, Any]:
    """The arguments from which `read_scaling` gets it again, if there are any."""
    if not scaling or (is_latent and scaling.get("rope_type") != "yarn"):
        return {"rope_type": "rope", "rotary_scaling_factor": 1.0} if is_latent else {}
    if scaling.get("rope_type") != "yarn" or not scaling.get("factor"):
        is_llama3 = scaling.get("rope_type") == "llama3"
        factor = "rope_scaling_factor" if is_llama3 else "rotary_seq_len_interpolation_factor"
        return {"use_rope_scaling": is_llama3, factor: scaling.get("factor")}
    args = {"rotary_scaling_factor": scaling["factor"], "mscale": _find_mscale(scaling)}
    args["mscale_all_dim"] = scaling.get("mscale_all_dim", 0.0)
    own = {key: scaling[key] for key in (_LENGTH, "beta_fast", "beta_slow")}
    if is_latent:
        return args | own | {"rope_type": "yarn"}
    own["correction_range_round_to_int"] = scaling.get("truncate", True)
    return args | {f"yarn_{key}": value for key, value in own.items()} | {"position_embedding_type": "yarn"}
