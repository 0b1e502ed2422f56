"""Builds any model type of the installed transformers with a few thousand parameters."""

import copy
import re
from contextlib import suppress

import torch
import transformers

_KINDS = """IMAGE_TEXT_TO_TEXT CAUSAL_LM SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ MASKED_LM IMAGE_CLASSIFICATION
    OBJECT_DETECTION""".split()
_MOST_PARAMETERS = 28_000_000
_LAYERS = r".*(num|n)_(\w+_)?(layers?|blocks)|.*(en|de)coder_layers|depth|layers"
_SIZES = {  # the first pattern that matches a key gives its largest value
    r"first_k_dense_replace|n_group|topk_group|n_shared_experts|num_shared_experts": 1,
    r".*(top_?k|experts_per_tok(en)?|selected_experts)|moe_k": 2,
    r".*(num|n)_(\w+_)?experts?": 3,
    _LAYERS: 2,
    r".*heads?|num_query_groups": 2,
    r"(qk_rope|qk_nope)_head_dim|rotary_dim": 8,
    r".*(head_dim|head_size|d_kv|kv_channels|lora_rank|state_size)": 16,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim|d_ff|d_inner|n_inner|dim_feedforward)(_mlp)?": 24,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model|n_embd|projection_dim|_width)|dim": 32,
    r".*vocab_size(_per_layer_input)?": 128,
    r".*max_(\w+_)?(positions|position_embeddings)|n_positions": 64,
    r"image_size": 32,
}
# Other settings may depend on the number of layers, or on the size of a head.
_DEEP = {pattern: size for pattern, size in _SIZES.items() if pattern != _LAYERS}
_WIDE = {pattern: 256 if size == 32 else size for pattern, size in _SIZES.items() if "_dim" not in pattern or size > 16}
_OF_EACH_LAYER = re.compile(r".*layer_types|layers_block_type|no_rope_layers|.*_per_layer")


def _shrink(values, sizes, with_lists):
    small = {}
    for key, value in values.items():
        largest = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, str(key))), None)
        if isinstance(value, dict) and key.endswith("config"):
            value = _shrink(value, sizes, with_lists)
        elif type(value) is int and largest:
            value = min(value, largest)
        elif key == "head_dim" and value is None and not with_lists:
            value = 16
        elif type(value) is int and key.endswith(("token_id", "token_index")):
            value %= 100
        elif isinstance(value, list) and _OF_EACH_LAYER.fullmatch(key) and _LAYERS in sizes:
            value = [value[0], value[-1]] if with_lists and value else None
        elif isinstance(value, list) and key in ("depths", "hidden_sizes") and all(type(each) is int for each in value):
            value = [1 if key == "depths" else 16 * (at + 1) for at in range(len(value))]
        small[key] = value
    return {key: value for key, value in small.items() if value is not None or values[key] is None}


def find_class(model_type):
    config = transformers.CONFIG_MAPPING[model_type]
    mappings = [*(getattr(transformers, f"MODEL_FOR_{kind}_MAPPING") for kind in _KINDS), transformers.MODEL_MAPPING]
    try:
        found = next((mapping[config] for mapping in mappings if config in mapping), None)
    except ValueError:  # a mapping names a class that transformers does not have
        return None
    return found[0] if isinstance(found, (list, tuple)) else found


def configure(model_type):
    """Its class and a small configuration, or None."""
    for sizes, with_lists in ((_SIZES, True), (_SIZES, False), (_DEEP, True), (_WIDE, True), (_WIDE, False)):
        with suppress(Exception):
            kind = find_class(model_type)
            default = transformers.CONFIG_MAPPING[model_type]()
            config = type(default).from_dict(_shrink(default.to_dict(), sizes, with_lists))
            config = config.get_text_config() if kind.config_class is config.sub_configs.get("text_config") else config
            with torch.device("meta"):
                empty = kind(copy.deepcopy(config))
            if 0 < sum(each.numel() for each in (*empty.parameters(), *empty.buffers())) < _MOST_PARAMETERS:
                return kind, config
    return None


def build(kind, config, seed):
    """With no two elements alike, so that any that is misplaced shows."""
    torch.manual_seed(seed)
    model = kind(copy.deepcopy(config)).float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def compute_outputs(model):
    """The first output for some text or an image. None if the model wants other inputs."""
    tokens, image = torch.arange(5, 13)[None], torch.linspace(-1, 1, 3 * 32 * 32).view(1, 3, 32, 32)
    for inputs in ({"input_ids": tokens}, {"input_ids": tokens, "decoder_input_ids": tokens}, {"pixel_values": image}):
        with suppress(Exception), torch.no_grad():
            torch.manual_seed(0)
            return model(**inputs)[0].nan_to_num()
    return None
