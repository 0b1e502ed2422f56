"""Runs of the real Trainer and accelerate, under any back end."""

import os

import peft
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.utils import ProjectConfiguration
from transformers import Trainer, TrainingArguments

import unickpt
from tests.support import models
from tests.support.fsdp import allow_fsdp_on_cpu
from tools.ranks import launch, torch

ZERO = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}


def build(kind, seed):
    torch.manual_seed(0 if "lora" in kind or kind == "prompt" else seed)
    model = models.mixtral() if kind == "mixtral" else models.llama()
    torch.manual_seed(seed)
    if kind == "prompt":
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    if "lora" in kind:
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
        return peft.get_peft_model(model, config, "mine" if kind == "named lora" else "default")
    return model


def settings(back_end):
    os.environ.update(ACCELERATE_USE_CPU=str("zero" not in back_end).lower(), HF_HUB_OFFLINE="1")
    if back_end.startswith("zero"):
        sizes = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
        return {"deepspeed": sizes | {"zero_optimization": ZERO | {"stage": int(back_end[-1])}}}
    if back_end == "ddp":
        return {}
    allow_fsdp_on_cpu()
    return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": f"{back_end.upper()}_STATE_DICT"}}


def train(back_end, world, output, kind="llama", resume=None, log=None, trainer_class=Trainer, **more):
    """The losses, and what `log` holds afterwards."""

    def work():
        unickpt.install()
        steps = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "warmup_steps": 1, "learning_rate": 0.01}
        plain = {"use_cpu": True, "ddp_backend": "gloo", "optim": "adamw_torch", "report_to": [], "disable_tqdm": True}
        given = steps | plain | settings(back_end) | more
        arguments = TrainingArguments(output, per_device_train_batch_size=6 // world, weight_decay=0.1, **given)
        rows = [(torch.arange(12) * (1 + start % 3) + start) % 31 for start in range(36)]
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = trainer_class(build(kind, seed=2 if resume else 1), arguments, train_dataset=data)
        trainer.train(resume_from_checkpoint=resume and str(resume))
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], log and log.text

    build(kind, seed=0)
    return launch(world, work, join=False)[0]


def accelerated(back_end, world, folder, resumes, is_project=False, after=None, **options):
    """The losses, or what `after` makes of the accelerator once it has loaded with `options`."""

    def work():
        os.environ.update(ACCELERATE_USE_DEEPSPEED=str(back_end == "zero").lower())
        unickpt.install()
        plugins = {"cpu": back_end == "ddp"}
        if back_end == "zero":
            config = {
                "train_micro_batch_size_per_gpu": 4,
                "gradient_clipping": 0.0,
                "zero_optimization": ZERO | {"stage": 2},
            }
            plugins["deepspeed_plugin"] = DeepSpeedPlugin(config)
        elif back_end == "fsdp":
            allow_fsdp_on_cpu()
            plugins["fsdp_plugin"] = FullyShardedDataParallelPlugin(
                fsdp_version=2, state_dict_type="SHARDED_STATE_DICT"
            )
        if is_project:
            plugins["project_config"] = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True)
        accelerator = Accelerator(step_scheduler_with_optimizer=False, **plugins)
        torch.manual_seed(1 + resumes)
        model = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Tanh(), torch.nn.Linear(5, 5))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        accelerator.register_for_checkpointing(counter := torch.nn.BatchNorm1d(1))
        if resumes:
            accelerator.load_state(None if is_project else folder, **options)
        if after:
            return after(accelerator)
        losses = []
        while (step := int(counter.num_batches_tracked)) < 7:
            x = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
            losses.append(loss := (model(x) - x.flip(1)).square().mean())
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            counter.num_batches_tracked += 1
            if step == 2:
                accelerator.save_state(folder)
        return [loss.item() for loss in losses]

    return launch(world, work, join=back_end == "zero")[0]
