"""An output means what its source meant."""

import json

import pytest
from safetensors.torch import load_file, save_file

import unickpt
from tests.differential import cases
from tests.support import jobs, models
from tests.support.jobs import Job
from tools.ranks import launch, torch

FEATURES = ("tied", "frozen", "checkpointed", "second name")


def saved_with(features, stage, folder):
    """The keys of the job's own state dict."""

    def work():
        engine = cases.start(cases.Case(features, "adamw", 2, "step", "bf16", stage, 1, (), 3, (), 1, 1), seed=1)
        cases.train(engine, 2)
        engine.save_checkpoint(str(folder))
        return set(engine.module.state_dict())

    return launch(1, work)[0]


@pytest.mark.parametrize(("features", "stage"), [((*FEATURES, "compiled"), 1), (FEATURES, 2), (FEATURES, 3)], ids=str)
def test_wrappers_are_in_a_reshape_as_in_the_job_and_in_no_export(features, stage, tmp_path):
    saved, plain = tmp_path / "saved", set(cases.Model(("second name",)).state_dict())
    own_keys = saved_with(features, stage, saved)
    for to, options in {"safetensors": {}, "dcp": {}, "torch": {"with_optimizer": True}}.items():
        export = unickpt.convert(saved, tmp_path / to, to=to, **options)
        checkpoint = unickpt.open(export)
        assert {*checkpoint, *checkpoint.aliases} == plain
        assert checkpoint.aliases == {"head.weight": "embed.weight", "first.kernel": "first.weight"}
        assert unickpt.diff(saved, export, weights_only=to == "safetensors").same
    for source in (saved, tmp_path / "dcp", tmp_path / "torch"):
        unickpt.reshape(source, tmp_path / "new/step", zero_stage=2, force=True)
        model_file = torch.load(tmp_path / "new/step/mp_rank_00_model_states.pt", weights_only=False)
        assert set(model_file["module"]) == own_keys
    assert unickpt.open(saved).read("last.1.weight").shape == (7, 11)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("options", [{"to": "dcp"}, {"to": "torch", "with_optimizer": True}], ids=str)
def test_precision_and_loss_scale_come_through_an_export(dtype, options, original, tmp_path):
    job = Job(stage=2, dtype=dtype)
    run = original(job)
    export = unickpt.convert(run.folder, tmp_path / "export", **options)
    unickpt.reshape(export, tmp_path / "new/step", dp=1, zero_stage=2)
    resumed = jobs.resumed(job.but(dp=1), lambda engine: engine.load_checkpoint(str(tmp_path / "new"))[0])
    jobs.assert_goes_on(resumed, run)


def test_the_optimizer_file_still_loads_with_weights_only(original, tmp_path):
    unickpt.convert(original(Job(stage=2, dtype="fp16")).folder, tmp_path / "a.pt", to="torch", with_optimizer=True)
    assert torch.load(tmp_path / "a_optimizer.pt", weights_only=True)["state"]


@pytest.fixture
def hub(tmp_path):
    models.llama().save_pretrained(tmp_path / "hub")
    return tmp_path / "hub"


def test_every_tokenizer_file_is_kept(hub, tmp_path):
    names = "tokenizer.json tekken.json spiece.model source.spm vocab-src.json additional_chat_templates/tools.jinja"
    (hub / "additional_chat_templates").mkdir()
    for name in names.split():
        (hub / name).write_text(name)
    for _ in range(2):
        unickpt.convert(hub, tmp_path / "out", to="safetensors", force=True)
    assert [(tmp_path / "out" / name).read_text() for name in names.split()] == names.split()


def test_the_configuration_agrees_with_the_tensors(hub, tmp_path):
    from transformers import AutoModelForCausalLM

    config = json.loads((hub / "config.json").read_text())
    (hub / "config.json").write_text(json.dumps(config | {"vocab_size": 50, "tie_word_embeddings": True}))
    result = unickpt.convert(hub, tmp_path / "out", to="safetensors", dtype="bf16")
    assert sum("config.json" in note for note in result.notes) == 2
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="auto")
    assert model.dtype == torch.bfloat16
    for name, expected in load_file(hub / "model.safetensors").items():
        assert torch.equal(model.state_dict()[name], expected.bfloat16())


@pytest.mark.parametrize("to", ["safetensors", "torch", "dcp"])
@pytest.mark.parametrize(("codes", "kind"), [("weight", torch.float8_e4m3fn), ("qweight", torch.int32)])
def test_scales_of_quantised_weights_are_never_rounded(to, codes, kind, tmp_path):
    scales = {name: torch.rand(2) for name in ("up.weight_scale", "up.scales", "attention.k_scale")}
    others = {f"up.{codes}": torch.ones(4, 4).to(kind), "up.bias": torch.rand(4)}
    save_file(scales | others, tmp_path / "model.safetensors")
    export = unickpt.open(unickpt.convert(tmp_path / "model.safetensors", tmp_path / "out", to=to, dtype="bf16"))
    assert all(export.read(name).tolist() == values.tolist() for name, values in scales.items())
    assert export.info("up.bias").dtype == "bfloat16"


@pytest.mark.parametrize(
    ("codes", "scales"),
    [
        ("weight._data", ["weight._scale", "input_scale"]),
        ("W_q", ["scale", "zero"]),
        ("codes", ["codebooks"]),
        ("B", ["s"]),
    ],
)
def test_whatever_a_scheme_calls_them(codes, scales, tmp_path):
    tensors = {f"up.{name}": torch.rand(2) for name in (*scales, "bias")} | {"norm.weight": torch.rand(2)}
    save_file(tensors | {f"up.{codes}": torch.ones(4, 4, dtype=torch.int8)}, tmp_path / "model.safetensors")
    export = unickpt.open(unickpt.convert(tmp_path / "model.safetensors", tmp_path / "out", to="dcp", dtype="bf16"))
    assert {name for name in tensors if export.info(name).dtype == "float32"} == {f"up.{name}" for name in scales}
