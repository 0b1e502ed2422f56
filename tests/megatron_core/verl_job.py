"""Saves a job through Megatron-Core's library into the folders that verl 0.9 makes."""

import json
from pathlib import Path

import torch


def save(options, args, model, optimizer, scheduler, progress):
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.utils import get_model_config

    actor, metadata = Path(options["folder"]), {"distrib_optim_sharding_type": options["sharding"]}
    metadata |= {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    live = metadata | {"dp_cp_group": parallel_state.get_data_parallel_group(True)}
    weights = {"model": model[0].module.sharded_state_dict(metadata=live)}
    parts = {"optimizer": {"optimizer": optimizer.sharded_state_dict(weights, metadata=live)}}
    parts["optimizer"]["lr_scheduler"] = scheduler.state_dict()
    for name, state in (parts | {"model": weights}).items():
        (actor / name / "dist_ckpt").mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(state, str(actor / name / "dist_ckpt"), content_metadata=metadata)
    if torch.distributed.get_rank() == 0:
        config = {key: value for key, value in vars(get_model_config(model[0])).items() if not callable(value)}
        (actor / "transformer_config.json").write_text(json.dumps(config, default=str))
        manifest = {"global_step": progress.iteration, "save_contents": ["model", "optimizer"]}
        (actor / "ckpt_contents.json").write_text(json.dumps(manifest))
