"""The real Trainer and accelerate resume under any back end what any other saved, on another number of ranks."""

import shutil

import pytest
from transformers import Trainer

from tests.support.back_ends import accelerated, train
from tools.ranks import RankError, torch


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
    with pytest.raises(RankError, match="holds no optimizer"):
        train(back_end, 1, tmp_path / "out", resume=folder)
    log = train(back_end, 1, tmp_path / "out", resume=folder, log=caplog, save_only_model=True)[1]
    assert "is reset" in log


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
    assert losses == pytest.approx(expected, abs=1e-5) and "its own load continues" in log
    with pytest.raises(RankError, match="not in the model"):
        train("ddp", 1, tmp_path / "other", resume=trained("zero3")[0], trainer_class=WithTemperature)


def test_a_best_step_that_is_gone_does_not_fail_the_run_at_its_end(trained, tmp_path):
    class WithBest(Trainer):
        def _finalize_training(self, *args):
            self.args.load_best_model_at_end, self.state.best_model_checkpoint = True, str(tmp_path / "gone")
            return super()._finalize_training(*args)

    folder, expected = trained("ddp")
    assert train("ddp", 1, tmp_path, resume=folder, trainer_class=WithBest)[0] == pytest.approx(expected, abs=1e-5)


def test_an_adapter_with_a_name_goes_to_the_trainers_own_load(trained, tmp_path):
    folder, expected = trained("ddp", "named lora")
    assert train("ddp", 1, tmp_path, "named lora", folder)[0] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(RankError, match="the adapter mine"):
        train("zero2", 1, tmp_path, "named lora", folder)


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


@pytest.mark.parametrize(("lost", "cause"), [("optimizer.bin", "no optimizer"), ("scheduler.bin", "no learning rate")])
def test_accelerate_refuses_a_partial_folder_as_it_does_alone(lost, cause, tmp_path):
    accelerated("ddp", 1, tmp_path, resumes=False)
    (tmp_path / lost).unlink()
    with pytest.raises(RankError, match=f"holds {cause}"):
        accelerated("ddp", 1, tmp_path, resumes=True)


def test_lost_weights_are_named(tmp_path):
    accelerated("fsdp", 1, tmp_path, resumes=False)
    for folder in ("pytorch_model_fsdp_0", "optimizer_0"):
        shutil.rmtree(tmp_path / folder)
    with pytest.raises(RankError, match="not its weights"):
        accelerated("zero", 1, tmp_path, resumes=True)


def test_accelerate_passes_on_the_options_of_an_engine(tmp_path):
    def state(accelerator):
        return accelerator._models[0].global_steps, accelerator._schedulers[0].state_dict()["last_epoch"]

    accelerated("ddp", 1, tmp_path, resumes=False)
    assert accelerated("zero", 1, tmp_path, True, after=state) == (3, 3)
    assert accelerated("zero", 1, tmp_path, True, after=state, load_lr_scheduler_states=False) == (3, 0)
    assert accelerated("zero", 1, tmp_path, True, after=state, load_module_only=True) == (0, 0)


def test_a_learned_prompt_resumes_as_without_the_plugin(tmp_path):
    expected = train("ddp", 1, tmp_path / "run", "prompt")[0]
    assert train("ddp", 1, tmp_path / "out", "prompt", tmp_path / "run/checkpoint-3")[0] == pytest.approx(expected)
