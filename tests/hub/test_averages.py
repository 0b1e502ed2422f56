"""`unickpt average`, and the average that a run keeps beside its model."""

import lightning
import numpy as np
import peft
import pytest
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim.swa_utils import AveragedModel

import unickpt
from tests.support import fsdp, hub, jobs
from tests.support.files import digests, flip_data_bit
from tests.support.jobs import Job
from tests.support.lightning_jobs import Model
from tools.ranks import launch, torch


def mix(states, weights):
    return {
        name: (sum(state[name].double() * w for state, w in zip(states, weights, strict=True)) / sum(weights)).float()
        for name in states[0]
    }


def test_the_masters_of_any_layouts_are_averaged_and_rounded_once(original, tmp_path, cli):
    runs = [original(Job(dtype="bf16", stage=2)), original(Job(dtype="bf16", stage=3, dp=3, optimizer="sgd"))]
    assert (
        cli("average", *(run.folder for run in runs), tmp_path / "soup", "--weights", "1,3", "--dtype", "bf16")[0] == 0
    )
    masters = [
        {name: torch.tensor(each) for (name, state), each in run.before.tensors.items() if state == "fp32"}
        for run in runs
    ]
    found = load_file(tmp_path / "soup/model.safetensors")
    assert all(found[name].equal(mean.bfloat16()) for name, mean in mix(masters, [1, 3]).items())


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "gpt2"])
@pytest.mark.parametrize("to", ["hf", "safetensors"])
def test_sources_may_have_the_names_in_memory_or_those_of_the_files(kind, to, tmp_path):
    models = [hub.build(kind, seed) for seed in (1, 2, 3)]
    models[0].save_pretrained(tmp_path / "0")
    models[2].save_pretrained(tmp_path / "2")
    dcp.save({"model": models[1].state_dict()}, checkpoint_id=tmp_path / "1")
    unickpt.average(
        [tmp_path / name for name in "012"], tmp_path / "soup", to=to, base=tmp_path / "0" if to == "hf" else None
    )
    expected = mix([model.state_dict() for model in models], [1, 1, 1])
    torch.testing.assert_close(hub.load(tmp_path / "soup").state_dict(), expected, rtol=0, atol=1e-7)


def test_a_run_of_megatrons_is_averaged_with_one_of_transformers(tmp_path):
    models = [hub.build("gpt2", seed) for seed in (1, 2)]
    for name, model in zip("ab", models, strict=True):
        model.save_pretrained(tmp_path / name)
    unickpt.reshape(tmp_path / "a", tmp_path / "megatron/global_step0", names="megatron-pipeline", qkv="blocks", tp=2)
    unickpt.average([tmp_path / "megatron", tmp_path / "b"], tmp_path / "soup", to="hf", base=tmp_path / "b")
    expected = mix([model.state_dict() for model in models], [1, 1])
    torch.testing.assert_close(hub.load(tmp_path / "soup").state_dict(), expected, rtol=0, atol=0)


def save_steps(folder, steps):
    folder.mkdir(exist_ok=True)
    for step in steps:
        model = {"weight": torch.full((3, 2), float(step)), "same": torch.full((2,), 0.1), "count": torch.tensor(step)}
        torch.save({"model": model, "global_step": step}, folder / f"step-{step}.pt")
    return folder


def test_the_last_finished_saves_are_taken_and_integers_come_from_the_newest(tmp_path):
    run = save_steps(tmp_path / "run", [1, 2, 9, 10, 11])
    (run / "step-11.pt").write_bytes((run / "step-11.pt").read_bytes()[:500])
    found = load_file(unickpt.average(run, tmp_path / "soup", last=3).destination + "/model.safetensors")
    assert (found["weight"].unique().item(), found["count"].item(), found["same"][0]) == (7, 10, np.float32(0.1))
    unickpt.average([run / "step-10.pt", run / "step-2.pt"], tmp_path / "soup", weights=[3, 1], force=True)
    found = load_file(tmp_path / "soup/model.safetensors")
    assert (found["weight"].unique().item(), found["count"].item()) == (8, 10)
    with pytest.raises(unickpt.CheckpointNotFoundError, match="holds 4 finished saves"):
        unickpt.average(run, tmp_path / "more", last=5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("step-1.pt out", "at least two"),
        ("step-1.pt step-1.pt out", "given twice"),
        ("step-1.pt step-2.pt out --weights 1", "for each of the 2"),
        ("step-1.pt step-2.pt out --weights 1,nan", "above 0"),
        ("step-1.pt step-2.pt out --last 2", "one source"),
        ("step-1.pt step-2.pt step-3.pt", "step-3.pt"),
        ("step-1.pt step-2.pt step-1.pt --to torch --force", "step-1.pt"),
        ("step-3.pt step-4.pt out", "CRC-32"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(arguments, cause, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(save_steps(tmp_path, [1, 2, 3, 4]))
    flip_data_bit(tmp_path / "step-3.pt")
    before = digests(tmp_path)
    status, _, errors = cli("average", *arguments.split())
    assert (status, digests(tmp_path)) == (2, before) and cause in errors


@pytest.mark.parametrize(
    ("changes", "cause"), [({"num_hidden_layers": 3}, "lacks model.layers.2"), ({"rms_norm_eps": 0.1}, "rms_norm_eps")]
)
def test_different_models_are_refused(changes, cause, tmp_path):
    sources = [hub.saved(tmp_path / "a", "llama"), hub.saved(tmp_path / "b", "llama", **changes)]
    with pytest.raises(unickpt.ModelMismatchError, match=cause):
        unickpt.average(sources, tmp_path / "soup")


def test_lora_factors_are_refused_and_merged_models_are_averaged(tmp_path):
    base, merged = hub.saved(tmp_path / "base", "llama"), []
    for name in "ab":
        model = peft.get_peft_model(hub.load(base), peft.LoraConfig(init_lora_weights=False))
        model.save_pretrained(tmp_path / name)
        merged.append(model.merge_and_unload().state_dict())
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="average of its factors"):
        unickpt.average([tmp_path / "a", tmp_path / "b"], tmp_path / "soup")
    unickpt.average([tmp_path / "a", tmp_path / "b"], tmp_path / "soup", to="hf", base=base)
    torch.testing.assert_close(hub.load(tmp_path / "soup").state_dict(), mix(merged, [1, 1]))


@pytest.mark.parametrize("is_given", [False, True])
def test_a_sharded_run_resumes_in_its_model_and_gets_its_average_back(is_given, tmp_path):
    def halve(run):
        return {name: each.detach() / 2 for name, each in run.model.named_parameters()}

    def work():
        run = fsdp.Run(seed=2)
        given = {"ema": halve(run)} if is_given else {}
        client_state = unickpt.load(run.model, tmp_path, optimizer=run.optimizer, lr_scheduler=run.scheduler, **given)[
            1
        ]
        found = (given or client_state)["ema"]
        assert all(found[name].to_local().equal(each.to_local()) for name, each in halve(run).items())
        return run.go_on()

    expected = fsdp.uninterrupted(
        2, tmp_path, lambda run: dcp.save(run.state() | {"ema": halve(run)}, checkpoint_id=tmp_path)
    )
    jobs.assert_goes_on(jobs.collect(fsdp.JOB, None, launch(3, work)), expected)


@pytest.mark.parametrize(
    "save", [torch.save, lambda state, path: dcp.save(state, checkpoint_id=path)], ids=["file", "dcp"]
)
def test_an_export_takes_the_model_unless_it_is_asked_for_the_average(save, tmp_path):
    model, average = hub.build("llama", 1), AveragedModel(hub.build("llama", 2))
    state = dict(zip(("model", "optim"), get_state_dict(model, torch.optim.AdamW(model.parameters())), strict=True))
    save(state | {"ema": average.state_dict()}, source := tmp_path / "run.pt")
    base = hub.saved(tmp_path / "base", "llama")
    for ema, expected in ((False, model), (True, average.module)):
        hub.assert_computes(
            unickpt.convert(source, tmp_path / str(ema), to="hf", base=base, ema=ema).destination,
            hub.logits(expected),
            0,
        )
    unickpt.load(hub.build("llama", 3), source, ema=(restored := AveragedModel(hub.build("llama", 3))))
    torch.testing.assert_close(restored.state_dict(), average.state_dict(), rtol=0, atol=0)
    with pytest.raises(unickpt.UsageError, match="holds none"):
        unickpt.convert(base, tmp_path / "none", to="hf", ema=True)


def test_lightnings_average_does_not_pass_for_its_model(tmp_path):
    def fit(steps, resume=None):
        torch.manual_seed(bool(resume))
        callbacks = [lightning.pytorch.callbacks.WeightAveraging()]
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=steps, callbacks=callbacks, enable_checkpointing=False, logger=False
        )
        trainer.callbacks.append(lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_end=save))
        trainer.fit(model := Model(width=7), torch.utils.data.DataLoader(torch.zeros(1)), ckpt_path=resume)
        return [each.tolist() for each in model.parameters()]

    def save(trainer, model):
        trainer.save_checkpoint(tmp_path / f"{trainer.global_step}.ckpt")

    launch(1, lambda: fit(3), join=False)
    saved = torch.load(source := tmp_path / "3.ckpt")
    unickpt.load(model := Model(width=7), source, ema=(average := Model(width=7)))
    for own, key in ((model, "current_model_state"), (average, "state_dict")):
        torch.testing.assert_close(own.state_dict(), saved[key], rtol=0, atol=0)
    again = torch.load(unickpt.convert(source, tmp_path / "again.ckpt", to="lightning").destination)
    torch.testing.assert_close(
        *([each[key] for key in ("current_model_state", "state_dict")] for each in (again, saved))
    )
    assert (
        launch(1, lambda: fit(5, tmp_path / "again.ckpt"), join=False)[0]
        == launch(1, lambda: fit(5, source), join=False)[0]
    )
