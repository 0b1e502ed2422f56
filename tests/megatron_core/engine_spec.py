"""A layer whose parameters have the names and the order of Transformer Engine's spec, for `--spec`."""

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint


class LayerNormLinear(ColumnParallelLinear):
    def __init__(self, input_size, *args, config, **options):
        super().__init__(input_size, *args, config=config, **options)
        self.layer_norm_weight = torch.nn.Parameter(torch.ones(input_size, dtype=config.params_dtype))
        self._parameters["weight"] = self._parameters.pop("weight")

    def forward(self, hidden):
        return super().forward(torch.nn.functional.rms_norm(hidden, hidden.shape[-1:], self.layer_norm_weight))

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        own = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(own, prefix, {"weight": 0}, sharded_offsets)


spec = get_gpt_layer_local_spec(normalization="RMSNorm")
spec.submodules.input_layernorm = IdentityOp
spec.submodules.self_attention.submodules.linear_qkv = LayerNormLinear
