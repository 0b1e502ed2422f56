"""A Trainer script, written for two ranks. Its variant is the ZeRO stage, or 0 for DDP."""

import os

import deepspeed
import torch
from probe import BATCH, EPOCH, FOLDER, SAVE_EVERY, STEPS, Probe
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class Phases(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        probe.enter("step")

    def on_step_end(self, args, state, control, **kwargs):
        if control.should_save:
            probe.enter("save")


def log_samples(module, args):
    probe.log(step=trainer.state.global_step, samples=(args[0][:, 0] * 16 + args[0][:, 1]).tolist())


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
probe = Probe()
os.environ["ACCELERATE_USE_CPU"] = str(not probe.variant).lower()
zero = {"stage": probe.variant, "reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4}
sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
arguments = TrainingArguments(
    FOLDER,
    num_train_epochs=STEPS // EPOCH,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=BATCH // 2,
    save_steps=SAVE_EVERY,
    save_total_limit=1,
    learning_rate=0.003,
    adam_epsilon=1e-4,
    warmup_steps=2,
    optim="adamw_torch",
    deepspeed=sizes | {"zero_optimization": zero} if probe.variant else None,
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
    disable_tqdm=True,
)
torch.manual_seed(0)
config = LlamaConfig(vocab_size=16, hidden_size=8, intermediate_size=12, num_hidden_layers=1, num_attention_heads=2)
model = LlamaForCausalLM(config)
model.get_input_embeddings().register_forward_pre_hook(log_samples)
rows = [torch.tensor([at // 16, *(at * factor % 16 for factor in (1, 3, 5, 7))]) for at in range(BATCH * EPOCH)]
data = [{"input_ids": row, "labels": row} for row in rows]
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Phases()])
probe.enter("load")
trainer.train(resume_from_checkpoint=True)
probe.finish({name: each.detach().clone() for name, each in model.named_parameters()})
