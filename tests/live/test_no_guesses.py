"""A load that would guess, or leave something as it was built, is refused before the job changes."""

import pytest
from torch.distributed.checkpoint.state_dict import get_state_dict

import unickpt
from tests.support import jobs
from tests.support.jobs import Job
from tests.support.loading import loaded, refused
from tools.ranks import launch, torch

nn = torch.nn


def language_model(is_tied):
    model = nn.Sequential(nn.Embedding(300, 8), nn.Linear(8, 300, bias=False))
    if is_tied:
        model[1].weight = model[0].weight
    return model


def save_after_a_step(model, path, groups=None):
    optimizer = torch.optim.AdamW(groups or model.parameters())
    model(torch.arange(300)).square().sum().backward()
    optimizer.step()
    torch.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), path)


@pytest.mark.parametrize("element", [(0, 0), (299, 7)])
def test_a_head_that_differs_in_one_element_is_not_tied(element, tmp_path):
    saved = {name: value.clone() for name, value in language_model(is_tied=True).state_dict().items()}
    torch.save(saved, path := tmp_path / "model.pt")
    unickpt.load(model := language_model(is_tied=True), path)
    assert torch.equal(model[1].weight, saved["1.weight"])
    saved["1.weight"][element] += 1
    torch.save(saved, path)
    with pytest.raises(unickpt.ModelMismatchError, match="ties 1 pairs that differ"):
        unickpt.load(language_model(is_tied=True), path)


def test_a_job_may_not_train_apart_what_the_run_tied(tmp_path):
    save_after_a_step(language_model(is_tied=True), path := tmp_path / "run.pt")
    model = language_model(is_tied=False)
    with pytest.raises(unickpt.ModelMismatchError, match="Tie the parameters again"):
        unickpt.load(model, path, optimizer=torch.optim.AdamW(model.parameters()))
    unickpt.load(model, path)
    assert torch.equal(model[0].weight, model[1].weight)


def test_a_group_may_not_mix_saved_rates(tmp_path):
    model = language_model(is_tied=False)
    groups = [{"params": layer.parameters(), "lr": rate} for layer, rate in zip(model, (0.1, 0.2), strict=True)]
    save_after_a_step(model, path := tmp_path / "run.pt", groups)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.3)
    with pytest.raises(unickpt.ModelMismatchError, match="saved with different lr"):
        unickpt.load(model, path, optimizer=optimizer)
    assert not optimizer.state
    unickpt.load(model, path, optimizer=optimizer, strict=False)
    assert optimizer.param_groups[0]["lr"] == 0.3 and len(optimizer.state) == 2


@pytest.mark.parametrize("how", ["files", "dcp"])
def test_a_pipeline_stage_whose_rate_is_not_read_is_refused(how, tmp_path):
    """All stages save their groups under one key."""

    def build(rate):
        stage = nn.ModuleDict({f"layer{torch.distributed.get_rank()}": nn.Linear(2, 2)})
        return stage, torch.optim.AdamW(stage.parameters(), lr=rate)

    def save():
        rank = torch.distributed.get_rank()
        stage, optimizer = build(0.1 * (rank + 1))
        state = dict(zip(("model", "optim"), get_state_dict(stage, optimizer), strict=True))
        if how == "dcp":
            torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path)
        else:
            torch.save(state, tmp_path / f"rank{rank}.pt")

    def resume():
        stage, optimizer = build(0.5)
        try:
            unickpt.load(stage, tmp_path, optimizer=optimizer)
        except unickpt.ModelMismatchError as error:
            return "flatten_optimizer_state_dict" in str(error)
        return optimizer.param_groups[0]["lr"]

    launch(2, save)
    assert launch(2, resume) == [True, True]


class BlockScaled(torch.Tensor):
    """As Transformer Engine's MXFP8 weights: a view is a dequantised copy, and only `copy_` into the whole writes."""

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.detach.default:
            return cls(args[0].held)
        values = [each.held.clone() if isinstance(each, cls) else each for each in args]
        if operation is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            args[0].held.copy_(values[1])
            return args[0]
        return operation(*values, **kwargs or {})


def test_a_quantised_weight_is_really_written(tmp_path):
    torch.save(saved := nn.Linear(32, 32).state_dict(), path := tmp_path / "model.pt")
    model = nn.Linear(32, 32)
    model.weight = nn.Parameter(BlockScaled(torch.zeros(32, 32)))
    unickpt.load(model, path)
    assert torch.equal(model.weight.held, saved["weight"])
    model.weight = nn.Parameter(torch.zeros(32, 32, dtype=torch.int8), requires_grad=False)
    with pytest.raises(unickpt.ModelMismatchError, match="the model has torch.int8"):
        unickpt.load(model, path)


def test_partition_dim_alone_does_not_cut_a_weight(original):
    run = original(Job("gpt", dp=1))
    assert "whether it is fused" in refused(run.job.but(tp=2), run.folder, unickpt.PlacementError)


def test_a_rule_without_effect_is_refused(original, tmp_path):
    run, rule = original(Job()), "[[rule]]\nmatch = 'frist.weight'\nplacement = 'replicated'\n"
    (rules := tmp_path / "rules.toml").write_text(rule)
    assert "'frist.weight' matches no tensor" in refused(run.job, run.folder, unickpt.PlacementError, rules=rules)
    rules.write_text(f"{rule}optional = true")
    assert loaded(run.job, run.folder, rules=rules).after.state["steps"] == run.before.state["steps"]


def put(folder, name, contents):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)


def test_logs_and_configuration_are_a_first_launch(tmp_path):
    for name in ("config.yaml", "runs/events.out.tfevents.1.node", "slurm-7", "training_args.bin", "wandb/run.wandb"):
        put(tmp_path, name, b"text")
    for name in ("core.1234", "mlflow.db-wal", "samples/1.wav", "tokenizer/source.spm", "logs/latest/0", "args.pkl"):
        put(tmp_path, name, b"\x7fELF\x02\x01\x00\x00\x00")
    (tmp_path / "debug.log").symlink_to("gone")
    for folder in (tmp_path, tmp_path / "yet to be made"):
        assert unickpt.load(nn.Linear(2, 2), folder) == (None, None)


@pytest.mark.parametrize("name", ["last.pt.tmp", "a/b/c/d/model.pth", "state", "step-5/trainer_state.json"])
def test_what_may_be_a_save_is_no_first_launch(name, tmp_path):
    put(tmp_path, name, b"PK\x03\x04\x00")
    with pytest.raises(unickpt.CheckpointNotFoundError, match=name):
        unickpt.load(nn.Linear(2, 2), tmp_path)


def test_a_load_that_fills_nothing_is_no_success(tmp_path):
    torch.save({"tokens": torch.arange(9)}, tmp_path / "train_cache.pt")
    with pytest.raises(unickpt.ModelMismatchError, match="tokens"):
        unickpt.load(nn.Linear(2, 2), tmp_path, load_module_strict=False)


def test_a_step_that_does_not_exist_is_no_first_launch(tmp_path):
    with pytest.raises(unickpt.CheckpointNotFoundError, match="has the name of one step"):
        unickpt.load(nn.Linear(2, 2), tmp_path / "checkpoint-500")


def test_an_engine_loads_the_one_file_in_its_folder(tmp_path):
    def save():
        model = jobs.models.build(Job(), seed=1)
        torch.save(model.state_dict(), tmp_path / "model.pt")
        return model.first.weight.tolist()

    expected = launch(1, save, join=False)[0]
    assert loaded(Job(), tmp_path, load_module_only=True).after.working["first.weight"].tolist() == expected
