"""safetensors and plain PyTorch files, in the programs that they are for."""

import json

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import unickpt
from tests.support import jobs, models
from tests.support.files import digests
from tests.support.jobs import Job
from tests.support.paths import sample
from tools import gpt
from tools.ranks import torch

TIED = sample("ds0.20-zero2-bf16-dp3-frozen-tied")


@pytest.mark.parametrize("is_tied", [False, True])
def test_transformers_gives_the_same_logits_from_a_zero3_run(is_tied, tmp_path, monkeypatch, cli):
    from transformers import AutoModelForCausalLM

    config, job, tokens = models.llama().config, Job("llama", dp=3, stage=3), torch.arange(12)[None]
    config.tie_word_embeddings = is_tied
    monkeypatch.setattr(models, "llama", lambda: AutoModelForCausalLM.from_config(config))

    def work():
        engine = jobs.start(job, seed=1)
        jobs.train(engine, job, 2)
        engine.save_checkpoint(str(tmp_path / "checkpoint-2"))
        return engine(tokens).logits.detach().numpy()

    logits = jobs.launch(3, work)[0]
    config.save_pretrained(tmp_path / "checkpoint-2")
    (tmp_path / "checkpoint-2" / "tokenizer.json").write_text("{}")
    status, output, errors = cli(
        "convert", tmp_path, tmp_path / "out", "--max_shard_size", "20KB", "--safe_serialization"
    )
    assert status == 0 and "from_pretrained" in output and "warning" not in errors
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    np.testing.assert_allclose(model(tokens).logits.detach(), logits, atol=1e-5)
    listing = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    assert ("lm_head.weight" in listing["weight_map"]) != is_tied and len(set(listing["weight_map"].values())) > 3
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"
    assert unickpt.diff(tmp_path / "checkpoint-2", tmp_path / "out", weights_only=True).differences == []


@pytest.mark.parametrize(
    ("dtype", "expected"), [(None, torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_safetensors_has_every_name_rounded_as_torch_rounds(dtype, expected, tmp_path):
    unickpt.convert(TIED, tmp_path, to="safetensors", dtype=dtype)
    source, tensors = unickpt.open(TIED), load_file(tmp_path / "model.safetensors")
    assert tensors.keys() == {*source, *source.aliases}
    for name, tensor in tensors.items():
        values = source.read(name)
        wanted = (
            torch.from_numpy(values)
            if values.dtype.kind in "iub"
            else torch.from_numpy(values.astype("f4")).to(expected)
        )
        assert tensor.dtype == wanted.dtype and torch.equal(tensor, wanted)


@pytest.mark.parametrize("flags", [["--to", "safetensors", "--exclude-frozen"], ["--exclude_frozen_parameters", "-d"]])
def test_frozen_parameters_can_be_left_out(flags, cli, tmp_path):
    source = unickpt.open(TIED)
    assert cli("convert", TIED, tmp_path, "-t", source.path.rpartition("/")[2], *flags)[0] == 0
    frozen = {name for name in source if source.info(name).role == "frozen"}
    assert frozen and load_file(tmp_path / "model.safetensors").keys() == {*source, *source.aliases} - frozen


def test_our_safetensors_carry_checksums(tmp_path):
    unickpt.convert(TIED, tmp_path, to="safetensors")
    report = unickpt.verify(tmp_path)
    assert (report.problems, report.warnings) == ([], [])
    data = bytearray((tmp_path / "model.safetensors").read_bytes())
    data[-200] ^= 1
    (tmp_path / "model.safetensors").write_bytes(data)
    assert "CRC-32" in unickpt.verify(tmp_path).problems[0]


def test_lost_shards_do_not_pass_for_a_save_of_the_weights(copy, tmp_path):
    folder = copy(TIED)
    for shard in folder.glob("*/*optim_states.pt"):
        shard.unlink()
    with pytest.raises(unickpt.DamagedCheckpointError, match="--weights-only"):
        unickpt.convert(folder, tmp_path / "out", to="safetensors")
    assert "16-bit" in " ".join(unickpt.convert(folder, tmp_path / "out", to="safetensors", weights_only=True).notes)


@pytest.mark.parametrize(
    "job",
    [Job(dp=3, stage=3, features=("frozen", "extra")), Job(dp=4, stage=2, zero={"round_robin_gradients": True})],
    ids=str,
)
def test_a_plain_model_and_optimizer_go_on_as_the_run_did(job, original, tmp_path):
    run = original(job)
    unickpt.convert(run.folder, tmp_path / "run.pt", to="torch", with_optimizer=True)
    model = models.build(job, seed=2)
    optimizer = torch.optim.AdamW(jobs.parameter_groups(model, job))
    model.load_state_dict(torch.load(tmp_path / "run.pt"))
    optimizer.load_state_dict(torch.load(tmp_path / "run_optimizer.pt"))
    for step in range(jobs.SAVED_AT, jobs.SAVED_AT + jobs.FURTHER_STEPS):
        tokens, targets = gpt.batch(gpt.Sizes(vocabulary=models.VOCABULARY), step, 4)
        gpt.loss(model(tokens), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] / (1 + 0.2 * (step + 1))
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(parameter.detach(), run.after.working[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("to", ["safetensors", "dcp", "torch"])
def test_force_replaces_only_an_export_of_the_same_kind(to, tmp_path):
    output = tmp_path / "out"
    unickpt.convert(TIED, output, to=to)
    with pytest.raises(unickpt.OutputError, match="--force"):
        unickpt.convert(TIED, output, to=to)
    unickpt.convert(TIED, output, to=to, force=True, dtype="bf16")
    assert unickpt.open(output).info("emb.weight").dtype == "bfloat16"

    other, state = tmp_path / "theirs", {"weight": torch.ones(2)}
    if to == "torch":
        torch.save(state, other)
    elif to == "dcp":
        dcp.save(state, checkpoint_id=other, no_dist=True)
    else:
        models.llama().save_pretrained(other)
    before = digests(tmp_path)
    with pytest.raises(unickpt.OutputError, match="not even --force"):
        unickpt.convert(TIED, other, to=to, force=True)
    assert digests(tmp_path) == before


def test_large_dcp_tensors_are_cut_into_chunks_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr("unickpt.formats.pytorch.write.dcp._CHUNK_BYTES", 100)
    monkeypatch.setattr("unickpt.formats.pytorch.write.dcp._FILE_BYTES", 50_000)
    output = unickpt.convert(TIED, tmp_path, to="dcp")
    expected = unickpt.open(TIED).read("emb.weight")
    state = {"model": {"emb.weight": torch.zeros(expected.shape)}}
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert len(output.files) > 3 and np.array_equal(state["model"]["emb.weight"], expected)
    assert unickpt.diff(TIED, output).differences == []


@pytest.mark.parametrize(
    "options",
    [
        {"to": "onnx"},
        {"dtype": "bf16"},
        {"to": "dcp", "with_optimizer": True},
        {"to": "torch", "dtype": "int4"},
        {"to": "safetensors", "max_shard_size": "big"},
        {"extra_state": "shrink"},
    ],
    ids=str,
)
def test_options_that_cannot_apply_are_refused(options, tmp_path):
    with pytest.raises(unickpt.UsageError):
        unickpt.convert(TIED, tmp_path / "out", **options)
