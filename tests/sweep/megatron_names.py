"""Megatron's tensors as a transformers class has them, with numpy alone. Live logits check it on both sides."""

import re

import numpy as np

_SPELLINGS = {
    r"^(language_model\.)?(encoder|decoder)\.": "",
    r".*word_embeddings": "embed",
    r".*position_embeddings": "positions",
    r".*(lm_head|output_layer)": "head",
    r"^(\d+|final_layernorm)(?=\.(weight|bias)$)": "norm",
    r"^(\d+)\.": lambda match: f"layers.{int(match[1]) - 2}.",  # a pipeline has two layers before the first block
    r"self_attention\.linear_qkv\.layer_norm_|input_layernorm\.": "norm1.",
    r"mlp\.linear_fc1\.layer_norm_|(pre_mlp|post_attention)_layernorm\.": "norm2.",
    r"self_attention\.(linear_qkv|query_key_value)": "qkv",
    r"self_attention\.(linear_proj|dense)": "out",
    r"self_attention\.([qk])_layernorm": r"\1_norm",
    r"mlp\.(linear_fc1|dense_h_to_4h)": "up",
    r"mlp\.(linear_fc2|dense_4h_to_h)": "down",
    r"mlp\.experts\.experts\.linear_(fc\d)": r"\1",
    r"mlp\.router": "router",
}
_GPT2 = {"embed": "transformer.wte", "positions": "transformer.wpe", "norm": "transformer.ln_f", "head": "lm_head"}
_GPT2 |= {"norm1": "ln_1", "norm2": "ln_2", "qkv": "attn.c_attn", "out": "attn.c_proj"}
_GPT2 |= {"up": "mlp.c_fc", "down": "mlp.c_proj"}
_LLAMA = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head", "router": "mlp.gate"}
_LLAMA |= {"norm1": "input_layernorm", "norm2": "post_attention_layernorm", "out": "self_attn.o_proj"}
_LLAMA |= {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm", "down": "mlp.down_proj"}
_EXPERTS = {"fc1": "mlp.experts.gate_up_proj", "fc2": "mlp.experts.down_proj"}


def _parts(name, values):
    """Yields (layer, part, weight or bias, values), with stacked layers taken apart."""
    for old, new in _SPELLINGS.items():
        name = re.sub(old, new, name)
    *place, part, kind = name.split(".")
    if place == ["layers"]:
        yield from ((layer, part, kind, each) for layer, each in enumerate(values))
    else:
        yield int(place[1]) if place else None, part, kind, values


def _split_qkv(rows, config, order):
    heads = config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", heads)
    runs = groups if order == "interleaved" else 1
    width = len(rows) // (heads + 2 * groups)
    cuts = [width * heads // runs, width * (heads + groups) // runs]
    parts = np.split(rows.reshape(runs, -1, *rows.shape[1:]), cuts, axis=1)
    return [part.reshape(-1, *rows.shape[1:]) for part in parts]


def _gpt2(layer, part, kind, values, config, order):
    if part == "qkv":
        values = np.concatenate(_split_qkv(values, config, order))
    return {f"transformer.h.{layer}.{_GPT2[part]}.{kind}": values.T}


def _llama(layer, part, kind, values, config, order):
    if part == "qkv":
        names, pieces = [f"self_attn.{each}_proj.{kind}" for each in "qkv"], _split_qkv(values, config, order)
    elif part == "up":
        names, pieces = [f"mlp.{each}_proj.{kind}" for each in ("gate", "up")], np.split(values, 2)
    else:
        names, pieces = [_EXPERTS.get(part) or f"{_LLAMA[part]}.{kind}"], [values]
    return {f"model.layers.{layer}.{name}": piece for name, piece in zip(names, pieces, strict=True)}


def in_transformers(tensors, config, order="interleaved"):
    """Both are by (name, state). The vocabulary loses its padding."""
    found, (table, block) = {}, (_GPT2, _gpt2) if config.model_type == "gpt2" else (_LLAMA, _llama)
    for (name, state), whole in tensors.items():
        for layer, part, kind, values in _parts(name, whole):
            if layer is None:
                rows = config.vocab_size if part in ("embed", "head") else None
                found[f"{table[part]}.{kind}", state] = values[:rows]
            else:
                found |= {(new, state): each for new, each in block(layer, part, kind, values, config, order).items()}
    return found
