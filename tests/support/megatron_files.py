"""Changes to Megatron-DeepSpeed's files, for settings that no sample has."""

import pickle
import types

from tools.ranks import torch

ENGINE_NAMES = {
    "input_layernorm.": "self_attention.layernorm_qkv.layer_norm_",
    "self_attention.query_key_value.": "self_attention.layernorm_qkv.",
    "self_attention.dense.": "self_attention.proj.",
    "post_attention_layernorm.": "layernorm_mlp.layer_norm_",
    "mlp.dense_h_to_4h.": "layernorm_mlp.fc1_",
    "mlp.dense_4h_to_h.": "layernorm_mlp.fc2_",
}


class _WithoutMegatron(pickle.Unpickler):
    def find_class(self, module, name):
        return str if module.startswith("megatron.") else super().find_class(module, name)


def load(path):
    loader = types.SimpleNamespace(Unpickler=_WithoutMegatron, __name__="pickle")
    return torch.load(path, pickle_module=loader, weights_only=False)


def _edit(folder, change):
    for path in folder.glob("*/mp_rank_*_model_states.pt"):
        change(contents := load(path))
        torch.save(contents, path)


def edit_args(folder, **changes):
    _edit(folder, lambda contents: vars(contents["args"]).update(changes))


def with_engine_layers(folder):
    """A model without a pipeline or an optimizer, under the names of Transformer Engine's `TransformerLayer`."""

    def rename(contents):
        encoder = contents["module"]["language_model"]["encoder"]
        for name in list(encoder):
            new = next((name.replace(old, new) for old, new in ENGINE_NAMES.items() if old in name), name)
            encoder[new] = encoder.pop(name)
        encoder["layers.0.layernorm_mlp._extra_state"] = torch.ones(3, dtype=torch.uint8)

    _edit(folder, rename)
