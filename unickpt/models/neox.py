"""GPT-NeoX's model: how TP shards it, and its names and settings in transformers."""

from dataclasses import replace
from typing import Any

from unickpt.core import limits
from unickpt.core.edits import apply_transforms, rename_tensors, without
from unickpt.core.geometry import round_up
from unickpt.core.index import Index
from unickpt.core.placement import Placement
from unickpt.core.report import Report
from unickpt.errors import Malformed, ModelMismatchError, UnsupportedCheckpointError, listed
from unickpt.frameworks.huggingface.config import Config, flatten_config
from unickpt.frameworks.neox.settings import CONFIGS, FIRST_LAYER, FOLDER, SEQUENTIAL, NeoxInfo, parse_neox
from unickpt.models import tables
from unickpt.models.canonical import StatedConfig, make_translation_error, without_constants
from unickpt.models.tables import Row
from unickpt.sharding.patterns import Pattern
from unickpt.sharding.rules import Rule, Rules, reduce_ratios
from unickpt.training.scheduler import make_position_state

SCHEME = "GPT-NeoX"
_ORIGIN = "the GPT-NeoX preset"
_GATED = ("geglu", "reglu", "bilinear", "swiglu", "glu")
_TIED, _EMBEDDING = "tied_modules.embed.", "0.word_embeddings.weight"
# Each setting that the class fixes: NeoX's default, and the values with which it computes the same.
_FIXED: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "pos_emb": ("learned", ("rotary",)),
    "norm": ("layernorm", ("layernorm",)),
    "activation": ("gelu", ("gelu", "relu", "silu", "swish")),
    "sliding_window_width": (None, (None,)),
    "moe_num_experts": (1, (1,)),
    **dict.fromkeys(("use_bias_in_norms", "use_bias_in_mlp"), (True, (True,))),
    **dict.fromkeys(("gpt_j_tied", "use_qk_layernorm", "use_mup", "te_mha", "te_fp8_mha"), (False, (False,))),
}
_MLP = {"linear1": "dense_h_to_4h", "linear2": "dense_4h_to_h"}
# Keys in which a configuration may differ from the run without a change to the logits.
_FREE = ("max_position_embeddings", "attention_dropout", "hidden_dropout", "architectures")
_OLD_KEYS = {"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"}
_CLASS_DEFAULTS = {
    "partial_rotary_factor": 0.25,
    "rope_theta": 1e4,
    "use_parallel_residual": True,
    "hidden_act": "gelu",
}
_CLASS_DEFAULTS |= {"layer_norm_eps": 1e-5, "attention_bias": True, "tie_word_embeddings": False}


def get_neox(index: Index) -> NeoxInfo | None:
    """None once it has been translated."""
    info = parse_neox(index.training.client_state)
    return info if info and any(name.endswith("word_embeddings.weight") for name in index.tensors) else None


def make_preset_rules(info: NeoxInfo) -> Rules:
    """Without the run's files, nothing places what depends on them."""
    args, split = info.args, Placement("split")
    if not 0 < info.vocab_multiple <= limits.VOCABULARY_MULTIPLE:
        raise Malformed("the vocabulary's padding is out of range")
    vocabulary = replace(split, vocab_size=args["padded_vocab_size"], vocab_multiple=info.vocab_multiple)
    by_suffix = {
        r"(word_embeddings|final_linear)\.weight": vocabulary,
        r"(attention\.dense|mlp\.(linear2|dense_4h_to_h)|rm_linear)\.weight": Placement("split", dim=1),
        r"qk_layernorm\.\w+": split,
        r"(input_layernorm|post_attention_layernorm|norm)\.\w+|position_embeddings\.weight|inv_freq": Placement(
            "replicated"
        ),
    }
    if info.has_files:
        heads = args["num_attention_heads"]
        kv_heads = args.get("num_kv_heads") or heads
        by_suffix |= {
            r"query_key_value\.\w+": replace(
                split, blocks=reduce_ratios([heads, kv_heads, kv_heads]) if kv_heads != heads else (1,)
            ),
            r"mlp\.linear1\.\w+": replace(split, blocks=(1, 1) if args.get("activation") in _GATED else (1,)),
            # With parallel residuals each rank adds its bias before the all-reduce.
            r"(attention\.dense|mlp\.(linear2|dense_4h_to_h))\.bias": Placement(
                "sum" if args.get("gpt_j_residual") else "replicated"
            ),
        }
        by_suffix |= {r"mlp\.dense_h_to_4h\.\w+": split} if args.get("activation") not in _GATED else {}
    return Rules(_ORIGIN, tuple(Rule(Pattern(rf".*\.({suffix})", _ORIGIN), each) for suffix, each in by_suffix.items()))


def with_vocabulary(index: Index, size: int | None) -> Index:
    """With what the user or a running job knows of the vocabulary, if that is what the run has padded."""
    info = get_neox(index)
    if not (info and size and info.least_vocab_size <= size < info.args["padded_vocab_size"]):
        return index
    tensors = {
        name: replace(tensor, placement=replace(tensor.placement, vocab_size=size))
        for name, tensor in index.tensors.items()
        if tensor.placement.vocab_size == info.args["padded_vocab_size"]
    }
    return index.with_model(tensors={**index.tensors, **tensors})


def check_tp(index: Index, tp: int) -> list[str]:
    """Raises if the model would be another on this TP. Returns notes."""
    if not (info := get_neox(index)) or tp == (saved := info.args["model_parallel_size"]):
        return []
    if any(".qk_layernorm." in name for name in index.tensors):
        raise UnsupportedCheckpointError(
            f"{index.path}: has use_qk_layernorm, with which GPT-NeoX normalises all of a TP rank's heads together. So "
            f"it is another model on any other TP. Keep model_parallel_size at {saved}."
        )
    if not info.args.get("gpt_j_residual") or not index.state_names:
        return []
    return [
        f"With gpt_j_residual each TP rank steps a bias of its own, and they add up. The model is the same now, but "
        f"those biases move {tp / saved:g} times as far in each further step, as in any run at TP{tp}."
    ]


def describe_open_padding(index: Index, tp: int, rows: int) -> list[str]:
    """A note if a smaller tokenizer would have the new job pad to fewer rows."""
    if not (info := get_neox(index)):
        return []
    sizes = {tensor.placement.vocab_size for tensor in index.tensors.values()}
    least = round_up(info.least_vocab_size, info.vocab_multiple * tp)
    if least >= rows or info.args["padded_vocab_size"] not in sizes:
        return []
    return [
        f"GPT-NeoX does not record its tokenizer's size, so all {rows} rows of the vocabulary are kept. If the new job "
        "says that its padded_vocab_size is smaller, reshape again with that as --padded-vocab-size."
    ]


def for_job(index: Index, is_sequential: bool) -> Index:
    """Under the names that a job with or without a pipeline has."""
    if any(name.startswith(SEQUENTIAL) for name in index.tensors) == is_sequential:
        return index
    is_tied = not any(name.endswith("final_linear.weight") for name in index.tensors)

    def rename(name: str) -> str:
        if is_sequential:
            return SEQUENTIAL + name
        return _TIED + name[2:] if is_tied and name.startswith("0.") else name

    return apply_transforms(index, [_without_owners, lambda plain: rename_tensors(plain, rename)])


def _without_owners(index: Index) -> Index:
    """Each name begins with the number of its layer."""
    index = without(index, index.model.aliases)
    return rename_tensors(index, lambda name: name.removeprefix(SEQUENTIAL).replace(_TIED, "0."))


def to_hub(index: Index, given: StatedConfig | None, report: Report) -> tuple[Index, Config]:
    """Under the names in the files of transformers' GPTNeoXForCausalLM, with its configuration."""
    info = get_neox(index)
    if not info or not info.has_files:
        cause = f"only the files in its `{FOLDER}` folder tell its rotary embeddings and its residuals"
        raise make_translation_error(index, f"{cause}. Copy the run's .yml files there")
    if causes := _list_misfits(info.args):
        raise make_translation_error(index, f"a GPTNeoXForCausalLM does not compute it, since {listed(causes, 8)}")
    index = without_constants(_without_owners(index), ("{path}.inv_freq",), report)
    rows = _list_rows(info.args["num_layers"])
    if strays := [name for name in index.tensors if not tables.find_first_match([row.whole for row in rows], name)]:
        raise make_translation_error(index, f"a GPTNeoXForCausalLM has no place for {listed(strays, 3)}")
    index = tables.split(index, rows)
    config = _make_config(index, info.args)
    if given:
        config = _merge_config(index, config, given, report)
    else:
        report.note("GPT-NeoX records no token ids, so config.json has none. --base supplies them, and the tokenizer.")
        config |= dict.fromkeys(("bos_token_id", "eos_token_id"))
    return _with_position(index, report), config


def _list_misfits(args: dict[str, Any]) -> list[str]:
    values = {key: args.get(key, default) for key, (default, _) in _FIXED.items()}
    causes = [f"{key} is {value!r}" for key, value in values.items() if value not in _FIXED[key][1]]
    if args.get("num_kv_heads") not in (None, args["num_attention_heads"]):
        causes.append("it has grouped queries")
    kinds = {kind for names, _ in args.get("attention_config") or () for kind in names}
    return causes + [f"attention_config has {kind!r}" for kind in sorted(kinds - {"global", "flash"})]


def _list_rows(depth: int) -> list[Row]:
    names = {_EMBEDDING: "gpt_neox.embed_in.weight"}
    for layer in range(depth):
        own, theirs = f"{FIRST_LAYER + layer}.", f"gpt_neox.layers.{layer}."
        names |= {f"{own}mlp.{new}.{{kind}}": f"{theirs}mlp.{old}.{{kind}}" for new, old in _MLP.items()}
        modules = ("input_layernorm", "post_attention_layernorm", "attention.query_key_value", "attention.dense")
        modules_of_any_age = (*modules, *(f"mlp.{old}" for old in _MLP.values()))
        names |= {f"{own}{name}.{{kind}}": f"{theirs}{name}.{{kind}}" for name in modules_of_any_age}
    names[f"{FIRST_LAYER + depth + 1}.norm.{{kind}}"] = "gpt_neox.final_layer_norm.{kind}"
    names[f"{FIRST_LAYER + depth + 2}.final_linear.weight"] = "embed_out.weight"
    return [Row(own, (theirs,)) for own, theirs in names.items()]


def _make_config(index: Index, args: dict[str, Any]) -> Config:
    activation, share = args.get("activation", "gelu"), float(args.get("rotary_pct", 1))
    base = float(args.get("rotary_emb_base", 10000))
    return {
        "architectures": ["GPTNeoXForCausalLM"],
        "model_type": "gpt_neox",
        "vocab_size": index.tensors["gpt_neox.embed_in.weight"].shape[0],
        "hidden_size": args["hidden_size"],
        "intermediate_size": index.tensors["gpt_neox.layers.0.mlp.dense_h_to_4h.weight"].shape[0],
        "num_hidden_layers": args["num_layers"],
        "num_attention_heads": args["num_attention_heads"],
        "max_position_embeddings": args["max_position_embeddings"],
        "hidden_act": "gelu_fast" if activation == "gelu" and args.get("bias_gelu_fusion") else activation,
        "layer_norm_eps": float(args.get("layernorm_epsilon", 1e-5)),
        "use_parallel_residual": bool(args.get("gpt_j_residual")),
        "attention_bias": bool(args.get("use_bias_in_attn_linear", True)),
        "tie_word_embeddings": "embed_out.weight" not in index.tensors,
        "attention_dropout": float(args.get("attention_dropout", 0)),
        "hidden_dropout": float(args.get("hidden_dropout", 0)),
        "rotary_pct": share,
        "rotary_emb_base": base,
        "partial_rotary_factor": share,
        "rope_theta": base,
    }


def _merge_config(index: Index, own: Config, given: StatedConfig, report: Report) -> Config:
    """The run's settings, with the rest from a configuration that agrees with them."""
    flat = flatten_config(given.values)
    stated = _CLASS_DEFAULTS | {new: flat[old] for old, new in _OLD_KEYS.items() if old in flat} | flat
    compared = {key: value for key, value in own.items() if key not in (*_FREE, *_OLD_KEYS)} | {"rope_scaling": None}
    if (own["hidden_act"], stated["hidden_act"]) == ("gelu_fast", "gelu"):
        problem = f"{given.origin} has the exact GELU, and the run's bias_gelu_fusion computed the tanh approximation."
        report.refuse_if_strict(ModelMismatchError, problem, "you accept that")
        del compared["hidden_act"]
    if causes := [
        f"{key} is {stated[key]!r}, and the run's {value!r}"
        for key, value in compared.items()
        if stated.get(key, value) != value
    ]:
        raise ModelMismatchError(
            f"{index.path}: is not the model that {given.origin} describes: {listed(causes, 8)}. Give it the "
            "run's values."
        )
    return own | given.values | {"architectures": own["architectures"]}


def _with_position(index: Index, report: Report) -> Index:
    """No other trainer has NeoX's scheduler or its `args`."""
    rank, step, groups = index.training.rank(), index.progress.step, index.training.groups
    engine = rank.engine | {"lr_scheduler": make_position_state(step, len(groups))}
    client = {key: value for key, value in rank.client.items() if key not in ("args", CONFIGS)}
    report.omit("schedule", "no place", f"the job's own scheduler continues from step {step}")
    report.omit("client state", "no place", "it is GPT-NeoX's own", [key for key in rank.client if key not in client])
    index = index.with_origin(layout=replace(index.layout, tp=1, pp=1))
    return index.with_training(
        ranks=[replace(rank, engine=engine, client=client)], stage_groups=[groups], dp_clients={}
    )
