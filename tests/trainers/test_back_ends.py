"""The real Trainer and accelerate resume under any back end what any other saved, on another number of ranks."""

import os
import shutil

import peft
import pytest
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from transformers import Trainer, TrainingArguments

import unickpt
from tests.support import models
from tests.support.fsdp import allow_fsdp_on_cpu
from tools.ranks import RankError, launch, torch

ZERO = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}


def build(kind, seed):
    torch.manual_seed(0 if "lora" in kind else seed)
    model = models.mixtral() if kind == "mixtral" else models.llama()
    torch.manual_seed(seed)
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


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    runs = {}

    def run(back_end, kind="llama"):
        if (back_end, kind) not in runs:
            output = tmp_path_factory.mktemp("trained")
            runs[back_end, kind] = output / "checkpoint-3", train(back_end, 2, output, kind)[0]
        return runs[back_end, kind]

    return run


@pytest.mark.parametrize(
    ("kind", "old", "new", "world"),
    [
        ("llama", "zero3", "sharded", 3),
        ("llama", "zero3", "ddp", 1),
        ("llama", "sharded", "zero2", 3),
        ("llama", "sharded", "full", 3),
        ("llama", "full", "ddp", 3),
        ("llama", "ddp", "zero3", 3),
        ("llama", "ddp", "sharded", 3),
        ("llama", "ddp", "ddp", 3),
        ("lora", "zero2", "sharded", 3),
        ("lora", "zero2", "ddp", 3),
        ("lora", "sharded", "zero3", 3),
        ("lora", "full", "ddp", 1),
        ("lora", "ddp", "zero2", 3),
        ("lora", "ddp", "full", 3),
        ("mixtral", "ddp", "ddp", 3),
        ("mixtral", "ddp", "sharded", 3),
    ],
)
def test_the_trainer_goes_on_as_the_uninterrupted_run(kind, old, new, world, trained, tmp_path, caplog):
    folder, expected = trained(old, kind)
    losses, log = train(new, world, tmp_path, kind, folder, caplog)
    assert losses == pytest.approx(expected, abs=1e-5) and len(losses) == 6
    assert "loaded step 3" in log and "not carried" not in log and "AFRESH" not in log


def test_a_subclass_that_loads_the_model_itself_still_gets_the_optimizer(trained, tmp_path):
    class Own(Trainer):
        def _load_from_checkpoint(self, *args):
            pass

    folder, expected = trained("zero3")
    assert train("ddp", 1, tmp_path, resume=folder, trainer_class=Own)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("back_end", ["ddp", "zero2"])
def test_an_optimizer_is_not_restarted_in_silence(back_end, trained, copy, tmp_path, caplog):
    (folder := copy(trained("ddp")[0])).joinpath("optimizer.pt").unlink()
    assert "STARTS AFRESH" in train(back_end, 1, tmp_path / "out", resume=folder, log=caplog)[1]


def test_a_lost_zero_folder_does_not_pass_for_a_save_of_the_weights(trained, copy, tmp_path):
    shutil.rmtree((folder := copy(trained("zero2", "lora")[0])) / "global_step3")
    with pytest.raises(RankError, match="DamagedCheckpointError.*global_step3"):
        train("ddp", 1, tmp_path / "out", "lora", folder)


def test_what_unickpt_cannot_load_goes_to_the_back_end_that_saved_it(trained, tmp_path, caplog):
    class WithTemperature(Trainer):
        def create_optimizer(self, *args):
            outside = torch.nn.Parameter(torch.ones(1))
            self.optimizer = torch.optim.AdamW([*self.model.parameters(), outside], lr=0.01)
            return self.optimizer

    expected = train("ddp", 1, tmp_path / "old", trainer_class=WithTemperature)[0]
    losses, log = train("ddp", 1, tmp_path / "new", "llama", tmp_path / "old/checkpoint-3", caplog, WithTemperature)
    assert losses == pytest.approx(expected, abs=1e-5) and "its own load goes on" in log
    with pytest.raises(RankError, match="not in the model"):
        train("ddp", 1, tmp_path / "other", resume=trained("zero3")[0], trainer_class=WithTemperature)


def test_an_adapter_with_a_name_goes_to_the_trainers_own_load(trained, tmp_path):
    folder, expected = trained("ddp", "named lora")
    assert train("ddp", 1, tmp_path, "named lora", folder)[0] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(RankError, match="the adapter mine"):
        train("zero2", 1, tmp_path, "named lora", folder)


def accelerated(back_end, world, folder, resumes):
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
        accelerator = Accelerator(step_scheduler_with_optimizer=False, **plugins)
        torch.manual_seed(1 + resumes)
        model = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Tanh(), torch.nn.Linear(5, 5))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        accelerator.register_for_checkpointing(counter := torch.nn.BatchNorm1d(1))
        if resumes:
            accelerator.load_state(folder)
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


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("zero", "fsdp"),
        ("zero", "ddp"),
        ("fsdp", "zero"),
        ("fsdp", "ddp"),
        ("ddp", "zero"),
        ("ddp", "fsdp"),
        ("ddp", "ddp"),
    ],
)
def test_accelerate_goes_on_as_the_uninterrupted_run(old, new, tmp_path):
    expected = accelerated(old, 2, tmp_path, resumes=False)
    assert accelerated(new, 3, tmp_path, resumes=True) == pytest.approx(expected[3:], abs=1e-5)
