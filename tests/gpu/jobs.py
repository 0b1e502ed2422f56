"""Small jobs of each kind on the machine's device. Every rank gets the same batch, so any world size will do."""

import logging

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

SAVED_AT, STEPS = 3, 6


def build_model(seed, width, depth):
    """The first layer is larger than the buffers through which a load copies."""
    torch.manual_seed(seed)
    layers = [torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.LayerNorm(width)) for _ in range(depth)]
    return torch.nn.Sequential(*layers, torch.nn.Linear(width, 7))


def compute_loss(model, step, like):
    inputs = torch.randn(8, like.shape[-1], generator=torch.Generator().manual_seed(step)).to(like)
    return (model(inputs).float() - inputs[:, :7]).square().mean()


def _schedule(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)


class ZeroJob:
    """With DeepSpeed's FusedAdam on a GPU, or else torch's fused AdamW."""

    def __init__(self, machine, seed, stage, dtype=torch.float32, has_fused_adam=True, width=1200, depth=2):
        import deepspeed

        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        if not machine.gpus:
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
        model = build_model(seed, width, depth).to(machine.device)
        if machine.gpus and has_fused_adam:
            self.optimizer = deepspeed.ops.adam.FusedAdam(model.parameters(), lr=1e-3, eps=1e-5)
        else:
            self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-5, fused=True)
        zero = {"stage": stage, "reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero, "gradient_clipping": 0.0}
        config["bf16"] = {"enabled": dtype == torch.bfloat16}
        self.engine = deepspeed.initialize(
            model=model, optimizer=self.optimizer, lr_scheduler=_schedule, config=config
        )[0]
        self._like = torch.empty(width, dtype=dtype, device=machine.device)

    def step(self, number):
        self.engine.backward(loss := compute_loss(self.engine, number, self._like))
        self.engine.step()
        return loss.item()

    def save(self, folder):
        self.engine.save_checkpoint(folder)

    def load_by_itself(self, folder):
        self.engine.load_checkpoint(folder)

    def load(self, folder):
        import unickpt

        unickpt.load(self.engine, folder)


class TorchJob:
    def __init__(self, machine, seed, is_sharded, width=1200, depth=2, **adam):
        model = build_model(seed, width, depth).to(machine.device)
        if is_sharded:
            mesh = init_device_mesh(machine.device.type, (torch.distributed.get_world_size(),))
            for module in (*model, model):
                fully_shard(module, mesh=mesh)
        self.model = model if is_sharded else torch.nn.parallel.DistributedDataParallel(model)
        rate = torch.tensor(1e-3, device=machine.device) if adam.get("capturable") else 1e-3
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=rate, eps=1e-5, **adam)
        self.scheduler, self._like = _schedule(self.optimizer), torch.empty(width, device=machine.device)

    def step(self, number):
        (loss := compute_loss(self.model, number, self._like)).backward()
        for action in (self.optimizer.step, self.scheduler.step, self.optimizer.zero_grad):
            action()
        return loss.item()

    def _state(self):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, folder):
        dcp.save(self._state() | {"scheduler": self.scheduler.state_dict()}, checkpoint_id=f"{folder}/step-{SAVED_AT}")

    def load_by_itself(self, folder):
        dcp.load(state := self._state(), checkpoint_id=f"{folder}/step-{SAVED_AT}")
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])

    def load(self, folder):
        import unickpt

        unickpt.load(self.model, folder, optimizer=self.optimizer, lr_scheduler=self.scheduler)


def run(machine, make_job, folder, resumes):
    """The losses after the save. A resumed job begins from another seed."""
    job = make_job(machine, 1 + resumes)
    if resumes:
        job.load(folder)
    else:
        for number in range(SAVED_AT):
            job.step(number)
        job.save(folder)
    return [job.step(number) for number in range(SAVED_AT, STEPS)]


def run_trainer(machine, _, folder, resumes):
    """As `run`, for the transformers Trainer under the plugin."""
    import transformers

    import unickpt

    unickpt.install()
    torch.manual_seed(1 + resumes)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=31, **sizes))
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=not machine.gpus,
        ddp_backend=machine.back_end,
        max_steps=STEPS,
        save_steps=SAVED_AT,
        save_strategy="no" if resumes else "steps",
        logging_steps=1,
        per_device_train_batch_size=12 // torch.distributed.get_world_size(),
        learning_rate=1e-2,
        optim="adamw_torch_fused",
        report_to=[],
        disable_tqdm=True,
    )
    rows = [(torch.arange(12) * (1 + start % 3) + start) % 31 for start in range(12 * STEPS)]
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-{SAVED_AT}" if resumes else None)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][SAVED_AT:]
