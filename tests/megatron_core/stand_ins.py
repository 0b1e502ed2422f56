"""Layers that Megatron-Core has only with Transformer Engine, in plain torch. They keep its names and their order."""

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.dot_product_attention import DotProductAttention


def _make_gain(config, size):
    gain = torch.nn.Parameter(
        torch.full([size], float(not config.layernorm_zero_centered_gamma)).to(config.params_dtype)
    )
    gain.sequence_parallel = config.sequence_parallel
    return gain


def _normalise(values, gain, config):
    rms = (values.float().square().mean(-1, keepdim=True) + config.layernorm_epsilon).sqrt()
    return (values / rms * (gain.float() + float(config.layernorm_zero_centered_gamma))).to(values.dtype)


class RmsNorm(torch.nn.Module):
    """Megatron's wrapper of torch's refuses a zero-centred gain, and sequence parallelism."""

    returns_residual = False

    def __init__(self, config, hidden_size, **_):
        super().__init__()
        self.config, self.weight = config, _make_gain(config, hidden_size)

    def forward(self, values):
        return _normalise(values, self.weight, self.config)


class NormAndLinear(ColumnParallelLinear):
    def __init__(self, input_size, *args, **options):
        super().__init__(input_size, *args, **options)
        self.layer_norm_weight = _make_gain(self.config, input_size)
        for name in ("weight", "bias"):
            self._parameters[name] = self._parameters.pop(name)

    def forward(self, values):
        return super().forward(_normalise(values, self.layer_norm_weight, self.config))


class ReplicatedLinear(torch.nn.Linear):
    def __init__(self, input_size, output_size, config, bias, **_):
        super().__init__(input_size, output_size, bias, dtype=config.params_dtype)

    def forward(self, values):
        return super().forward(values), None


class AnyHeadsAttention(DotProductAttention):
    """Latent attention has values of another size than its keys."""

    def __init__(self, *args, k_channels=None, v_channels=None, **options):
        super().__init__(*args, **options)
        heads = self.num_attention_heads_per_partition
        self.hidden_size_per_partition = heads * v_channels if v_channels else self.hidden_size_per_partition


class EngineLayers(LocalSpecProvider):
    def __init__(self, **_):
        super().__init__()

    def linear(self):
        return ReplicatedLinear

    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return NormAndLinear


def install():
    from megatron.core.extensions import transformer_engine_spec_provider
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
    from megatron.core.ssm.gated_delta_net import common
    from megatron.core.tensor_parallel import layers
    from megatron.core.transformer import attention, multi_latent_attention, multi_token_prediction

    LocalSpecProvider.core_attention = lambda _: AnyHeadsAttention
    LocalSpecProvider.layer_norm = lambda *_, **__: RmsNorm
    transformer_engine_spec_provider.TESpecProvider = EngineLayers
    multi_latent_attention.TELinear, attention.TENorm = ReplicatedLinear, RmsNorm
    reduce = layers.reduce_from_tensor_model_parallel_region  # an expert adds its bias to the result in place
    layers.reduce_from_tensor_model_parallel_region = lambda *args, **options: reduce(*args, **options).clone()
    common.HAVE_FLA = True  # the jobs choose Megatron's own torch kernel
    multi_latent_attention.QuantizedTensor = type("Unused", (), {})
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    dense, hybrid = gpt_layer_specs.get_gpt_layer_with_transformer_engine_submodules(), hybrid_stack_spec.submodules
    sparse = gpt_layer_specs.get_gpt_layer_with_transformer_engine_submodules(num_experts=1)
    hybrid.attention_layer.submodules.self_attention = dense.self_attention
    dense.self_attention.submodules.q_layernorm = dense.self_attention.submodules.k_layernorm = None
    prediction = hybrid.mtp_block_spec.submodules.layer_specs[0].submodules
    prediction.enorm = prediction.hnorm = prediction.layer_norm = RmsNorm
    prediction.eh_proj = ColumnParallelLinear
    hybrid.mlp_layer.submodules.mlp, hybrid.final_norm = dense.mlp, RmsNorm
    hybrid.moe_layer.submodules.mlp, hybrid.moe_layer.submodules.pre_mlp_layernorm = sparse.mlp, RmsNorm


def reorder_experts(order):
    """Transformer Engine's GroupedLinear lists weight0, bias0, weight1 and bias1, for one layer and then the other."""
    from megatron.core.transformer.moe.experts import SequentialMLP

    own = SequentialMLP.named_modules

    def named_modules(self, *args, **options):
        modules = sorted(own(self, *args, **options), key=lambda pair: pair[0].endswith("linear_fc2"))
        return iter(modules if order == "grouped" else modules[::-1])

    SequentialMLP.named_modules = named_modules
