"""`unickpt.load` into a module, and `unickpt.storage_reader`."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import unickpt
from tests.differential import cases
from tests.support import fsdp, jobs, models, torch_jobs
from tests.support.files import flip_data_bit, tag_of
from tests.support.paths import sample
from tests.support.torch_jobs import PLAIN, Run, assert_goes_on, by_deepspeed, on_ranks, resumed, uninterrupted
from tools.ranks import launch, torch
from unickpt import ModelMismatchError, UnsupportedCheckpointError

nn = torch.nn


@pytest.fixture(scope="module")
def zero(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    return folder, by_deepspeed(PLAIN, folder)


def alone(work):
    return launch(1, work, join=False)[0]


def test_fsdp_gets_every_bit_and_its_client_state(original):
    run = original(fsdp.JOB)

    def work():
        job = fsdp.Run(seed=2)
        job.model(torch.zeros(1, 2).long())  # leaves the root's parameters gathered
        _, client = unickpt.load(job.model, run.folder, optimizer=job.optimizer, lr_scheduler=job.scheduler)
        assert client == jobs.CLIENT_STATE | {"global_steps": 3, "global_samples": 24}
        return job.go_on()

    jobs.assert_goes_on(jobs.collect(fsdp.JOB, None, launch(3, work)), run)


def test_extra_state_and_ties_in_a_plain_module(original):
    job = jobs.Job(features=("frozen", "extra"))
    run = original(job)

    def work():
        model = models.build(job, seed=2)
        unickpt.load(model, run.folder)
        assert model.head.weight is model.embed.weight and model.first.calls == jobs.SAVED_AT
        return {name: value.detach().numpy() for name, value in model.named_parameters()}

    for name, found in alone(work).items():
        np.testing.assert_array_equal(found, run.before.working[name])


def test_deepspeed_need_not_be_installed():
    script = """if True:
        import sys; sys.modules["deepspeed"] = None
        import torch, unickpt
        unickpt.install()
        saved, model = unickpt.open(sys.argv[1]), torch.nn.Module()
        name = saved.param_groups[0]["params"][0]
        model.w = torch.nn.Parameter(torch.zeros(saved.info(name).shape))
        optimizer = torch.optim.AdamW(model.parameters())
        unickpt.load(model, sys.argv[1], load_module_strict=False, optimizer=optimizer, rename={name: "w"})
        assert (optimizer.state[model.w]["exp_avg"].numpy() == saved.read(name, "exp_avg")).all()
    """
    subprocess.run([sys.executable, "-c", script, sample("ds0.20-zero1-bf16-dp11")], check=True)


def test_zero_redundancy_optimizer(zero):
    assert_goes_on(resumed(PLAIN, "spread", zero[0]), zero[1])


@pytest.mark.parametrize(("saved", "target"), [("ddp file", "fsdp3"), ("fsdp3 dcp", "ddp"), ("fsdp ranks", "plain")])
def test_torchs_muon_beside_adamw(saved, target, tmp_path):
    case, (kind, how) = replace(PLAIN, optimizer="torch muon", scheduler="step"), saved.split()
    expected = uninterrupted(case, kind, tmp_path, how)
    assert_goes_on(resumed(case, target, tmp_path), expected, tolerance=0.05)  # it orthogonalises in bf16


@pytest.mark.parametrize(
    ("optimizer", "saved", "target"),
    [
        ("adafactor", "ddp dcp", "plain"),
        ("adafactor", "zero0", "ddp"),
        ("hf adafactor", "plain file", "ddp"),
        ("8-bit", "ddp file", "plain"),
        ("8-bit", "zero0", "ddp"),
        ("prodigy", "plain file", "ddp"),
        ("norms", "plain file", "ddp"),
        ("own key", "plain file", "ddp"),
    ],
)
def test_state_that_cannot_be_cut_moves_with_whole_parameters(optimizer, saved, target, tmp_path):
    case = replace(PLAIN, optimizer=optimizer, stage=0)
    expected = (
        by_deepspeed(case, tmp_path)
        if saved == "zero0"
        else uninterrupted(case, saved.split()[0], tmp_path, saved.split()[1])
    )
    assert_goes_on(resumed(case, target, tmp_path), expected)


@pytest.mark.parametrize(
    ("saved", "live", "kind"),
    [("8-bit", "8-bit", "fsdp"), ("adafactor", "adafactor", "fsdp"), ("adafactor", "adamw", "ddp")],
)
def test_state_that_would_be_cut_or_misread_is_refused(saved, live, kind, tmp_path):
    uninterrupted(replace(PLAIN, optimizer=saved), "plain", tmp_path, "file")
    error = resumed(replace(PLAIN, optimizer=live), kind, tmp_path)
    assert type(error) is (UnsupportedCheckpointError if saved == live else ModelMismatchError)
    assert "load_optimizer_states=False" in str(error)


def test_factored_state_of_stacked_matrices_is_cut_between_them(tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        return nn.ParameterDict({"experts": torch.randn(4, 3, 5)})

    def save():
        optimizer = torch.optim.Adafactor((model := start(1)).parameters())
        model["experts"].grad = torch.randn(4, 3, 5)
        optimizer.step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "saved.pt")
        return {key: value.numpy() for key, value in optimizer.state[model["experts"]].items()}

    def load():
        mesh, model = init_device_mesh("cpu", (2,)), start(2)
        model["experts"] = nn.Parameter(distribute_tensor(model["experts"], mesh, [Shard(0)]))
        unickpt.load(model, tmp_path, optimizer=(optimizer := torch.optim.Adafactor(model.parameters())))
        return {key: torch_jobs.whole(value).numpy() for key, value in optimizer.state[model["experts"]].items()}

    expected = alone(save)
    np.testing.assert_equal(launch(2, load), [expected] * 2)


def test_a_mismatch_on_one_rank_stops_all_before_any_change(zero):
    def build(features):
        model = cases.Model(features)
        model.extra = nn.Linear(2, 2)
        return model

    error = resumed(PLAIN, "fsdp", zero[0], build=build)
    assert type(error) is ModelMismatchError and "extra.weight" in str(error)


def test_damage_is_found_by_the_ranks_together(zero, copy):
    flip_data_bit(next(tag_of(folder := copy(zero[0])).glob("*rank_1*optim_states.pt")))

    def work():
        with pytest.raises(unickpt.DamagedCheckpointError, match="CRC-32"):
            Run(PLAIN, "fsdp3", seed=2).load(folder)
        model, optimizer = get_state_dict((run := Run(PLAIN, "fsdp3", seed=2)).model, run.optimizers)
        with pytest.raises(dcp.CheckpointException, match="CRC-32"):
            dcp.load({"model": model, "optim": optimizer}, storage_reader=unickpt.storage_reader(folder))

    on_ranks("fsdp3", work)


def test_mistakes_in_the_call_are_named(zero, tmp_path):
    def work():
        model = cases.Model(())
        stale = torch.optim.AdamW(cases.Model(()).parameters())
        with pytest.raises(unickpt.UnsupportedEngineError, match="not in the model"):
            unickpt.load(model, zero[0], optimizer=stale)
        with pytest.raises(unickpt.UsageError, match="not a dict"):
            unickpt.load(model, zero[0], optimizer=stale.state_dict())
        assert unickpt.load(model, tmp_path) == (None, None)
        for name in ("a.pt", "b.pt"):
            torch.save(model.state_dict(), tmp_path / name)
        with pytest.raises(unickpt.AmbiguousCheckpointError, match="a.pt, b.pt"):
            unickpt.load(model, tmp_path)
        with pytest.raises(ModelMismatchError, match="no optimizer state"):
            unickpt.load(model, tmp_path / "a.pt", optimizer=torch.optim.AdamW(model.parameters()))

    alone(work)


def test_rounded_masters_are_named(zero, caplog):
    model = cases.Model(()).bfloat16()
    optimizer = torch.optim.AdamW(cases._groups(model, PLAIN))
    assert "are rounded" in alone(lambda: unickpt.load(model, zero[0], optimizer=optimizer) and caplog.text)


@pytest.mark.parametrize(("saved", "live"), [("warmup", "lambda"), ("lambda", "warmup"), ("step", "sequential")])
def test_another_kind_of_scheduler_goes_on_from_the_same_step(saved, live, tmp_path):
    uninterrupted(replace(PLAIN, scheduler=saved), "plain", tmp_path, "file")

    def rates(load):
        run = Run(replace(PLAIN, scheduler=live), "plain", seed=2)
        run.load(tmp_path, load_optimizer_states=False) if load else run.train(3)
        run.train(1)
        return [group["lr"] for group in run.optimizers[0].param_groups]

    assert alone(lambda: rates(True)) == pytest.approx(alone(lambda: rates(False)))


class Halving:
    """Its state has none of the keys of torch's schedulers."""

    def __init__(self, optimizer):
        self.groups, self.taken = optimizer.param_groups, 0

    def step(self):
        self.taken += 1
        for group in self.groups:
            group["lr"] = 0.05 / 2**self.taken

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


@pytest.mark.parametrize("how", ["file", "dcp"])
def test_a_scheduler_of_the_jobs_own_class_goes_on(how, tmp_path, monkeypatch):
    monkeypatch.setitem(cases.SCHEDULERS, "halving", Halving)
    case = replace(PLAIN, scheduler="halving")
    expected = uninterrupted(case, "plain", tmp_path, how)
    assert_goes_on(resumed(case, "plain", tmp_path), expected)


def test_milestones_survive_dcp(tmp_path, monkeypatch):
    monkeypatch.setitem(cases.SCHEDULERS, "milestones", lambda optimizer: cases.schedulers.MultiStepLR(optimizer, [4]))
    case = replace(PLAIN, scheduler="milestones")
    expected = uninterrupted(case, "fsdp", tmp_path, "dcp")
    assert_goes_on(resumed(case, "plain", tmp_path), expected)


@pytest.mark.parametrize("kind", ["plain", "fsdp3", "fsdp+tp"])
def test_dcp_load_reads_a_zero_checkpoint(kind, zero):
    def work():
        run = Run(PLAIN, kind, seed=2)
        model, optimizer = get_state_dict(run.model, run.optimizers)
        state = {"model": model, "optim": optimizer, "lr_scheduler": run.schedulers[0].state_dict()}
        dcp.load(state, storage_reader=unickpt.storage_reader(zero[0]))
        set_state_dict(run.model, run.optimizers, model_state_dict=state["model"], optim_state_dict=state["optim"])
        run.schedulers[0].load_state_dict(state["lr_scheduler"])
        run.steps = 3
        return run.train(0), run.train(2)

    assert_goes_on(on_ranks(kind, work)[0], zero[1])


class Secret:
    pass


def test_dcp_load_builds_only_trusted_classes(tmp_path):
    torch.save({"model": {"w": torch.ones(3)}, "secret": Secret()}, path := tmp_path / "saved.pt")

    def work():
        dcp.load(state := {"model": {"w": torch.zeros(3)}}, storage_reader=unickpt.storage_reader(path))
        assert state["model"]["w"].sum() == 3
        with pytest.raises(dcp.CheckpointException, match="Secret"):
            dcp.load({"unickpt": None}, storage_reader=unickpt.storage_reader(path))

    alone(work)


def longer(features):
    """With two more tokens, which the batches do not use, and which take no part in the softmax."""
    model = cases.Model(features)
    model.embed, model.head = nn.Embedding(15, 7), nn.Linear(7, 15)
    model.head.register_forward_hook(lambda module, inputs, logits: logits[..., :13])
    return model


@pytest.mark.parametrize("kind", ["plain", "fsdp3", "fsdp+tp"])
def test_new_rows_keep_the_jobs_values_and_old_ones_go_on(kind, zero, caplog):
    def rows(run):
        parts = [(torch_jobs.whole(p), name.startswith(("embed", "head"))) for name, p in run.module.named_parameters()]
        old = torch.cat([(values[:13] if is_longer else values).flatten() for values, is_longer in parts])
        return old.numpy(), torch.cat([values[13:].flatten() for values, is_longer in parts if is_longer])

    def work():
        run = Run(PLAIN, kind, seed=2, build=longer)
        own = rows(run)[1]
        run.load(zero[0], grow=True)
        loaded, new = rows(run)
        moments = torch_jobs.whole(run.optimizers[0].state[run.module.embed.weight]["exp_avg_sq"])
        assert torch.equal(new, own) and moments[:13].any() and not moments[13:].any()
        run.train(2)
        return (loaded, rows(run)[0]), caplog.text

    found, log = on_ranks(kind, work)[0]
    assert_goes_on(found, zero[1])
    assert "embed.weight (from [13, 7] to [15, 7])" in log
    assert "grow=True (--grow)" in str(resumed(PLAIN, kind, zero[0], build=longer))


@pytest.mark.parametrize("stage", [1, 3])
def test_an_engine_grows_in_any_dimension_but_does_not_shrink(stage, zero, monkeypatch):
    def wider(model, features, real=cases.Model.__init__):
        real(model, features)
        model.first = nn.Linear(9, 11)

    def work():
        engine = cases.start(replace(PLAIN, stage=stage), seed=2)
        read = cases.deepspeed.utils.safe_get_full_fp32_param
        before = read(engine.module.first.weight).clone()
        unickpt.load(engine, zero[0], grow=True)
        engine.save_checkpoint(str(zero[0].with_name(f"wider{stage}")))
        with pytest.raises(ModelMismatchError, match="shapes differ"):
            unickpt.load(
                nn.ModuleDict({"first": nn.Linear(7, 11)}), zero[0].with_name(f"wider{stage}"), None, False, grow=True
            )
        return before.numpy()

    monkeypatch.setattr(cases.Model, "__init__", wider)
    before = launch(3, work)[0]
    old, new = unickpt.open(zero[0]), unickpt.open(zero[0].with_name(f"wider{stage}"))
    for state, added in (("fp32", before[:, 7:]), ("exp_avg", np.zeros((11, 2)))):
        np.testing.assert_array_equal(
            new.read("first.weight", state), np.hstack([old.read("first.weight", state), added])
        )
