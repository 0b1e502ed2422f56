"""A layer with a norm after its attention and after its MLP, for `--spec`."""

from functools import partial

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import RowParallelLinear

from tests.megatron_core.stand_ins import RmsNorm


class LinearAndNorm(RowParallelLinear):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.post_layernorm = RmsNorm(self.config, self.output_size)

    def forward(self, values):
        return self.post_layernorm(super().forward(values)[0]), None


spec = get_gpt_layer_local_spec(normalization="RMSNorm")
spec.submodules.self_attention.submodules.linear_proj = LinearAndNorm
mlp = spec.submodules.mlp
(mlp.keywords["submodules"] if isinstance(mlp, partial) else mlp.submodules).linear_fc2 = LinearAndNorm
