"""Which keys of a model file and of a shard are the engine's own."""

from typing import Any

from unickpt.core.training import RankState

OPTIMIZER_KEYS = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")
TENSOR_KEYS = frozenset(
    "module buffer_names param_shapes frozen_param_shapes frozen_param_fragments shared_params".split()
)
_ENGINE_KEYS = frozenset(
    """lr_scheduler data_sampler random_ltd skipped_steps global_steps global_samples dp_world_size mp_world_size
    checkpoint_parallel_dimensions ds_config ds_version universal_checkpoint_info num_experts ds_autoep_layers
    autoep_layers folding sparse_tensor_module_names csr_tensor_module_names""".split()
)


def split_rank_state(root: dict[Any, Any]) -> RankState:
    """Sorts a model file's entries. DeepSpeed merges the client's into its own."""
    engine = {key: value for key, value in root.items() if key in _ENGINE_KEYS}
    client = {key: value for key, value in root.items() if key not in _ENGINE_KEYS and key not in TENSOR_KEYS}
    # Under ZeRO, DeepSpeed leaves this key None, and a client may have put its own value there.
    if client.get("optimizer") is None or root.get("param_shapes") is None:
        client.pop("optimizer", None)
    return RankState(engine, client)
