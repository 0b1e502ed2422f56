"""A DeepSpeed script. Its variant is the ZeRO stage."""

import deepspeed
import torch
from probe import BATCH, FOLDER, SAVE_EVERY, STEPS, Probe, build_model

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
probe, model = Probe(), build_model()
config = {
    "train_batch_size": BATCH,
    "train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "torch_adam": True}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": STEPS, "warmup_num_steps": 3}},
    "zero_optimization": {"stage": probe.variant, "reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4},
}
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
probe.enter("load")
engine.load_checkpoint(FOLDER)
while engine.global_steps < STEPS:
    probe.enter("step")
    for x in probe.take_batch(engine.global_steps).split(1):
        engine.backward((engine(x) - x.flip(1)).square().mean())
        engine.step()
    if engine.global_steps % SAVE_EVERY == 0:
        probe.enter("save")
        engine.save_checkpoint(FOLDER)
with deepspeed.zero.GatheredParameters(list(model.parameters())), torch.no_grad():
    probe.finish({name: each.clone() for name, each in model.named_parameters()})
