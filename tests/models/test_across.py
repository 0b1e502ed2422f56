"""Runs that continue in a transformers model under DeepSpeed, with their optimizer."""

import logging
from functools import partial

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import unickpt
from tests.support import hub, snapshot
from tests.support.hub import CORE, DEEPSPEED_CASES, GPT_PLAIN, LLAMA
from tests.support.jobs import Job
from tests.support.optimizers import ELEMENT_WISE as OPTIMIZERS
from tools.ranks import deepspeed, launch, torch

STOCK = deepspeed.DeepSpeedEngine.load_checkpoint
FP32 = {"fp16": {"enabled": False}, "bf16": {"enabled": False}}


def state_of(engine):
    return snapshot.take(engine, Job("llama", stage=engine.zero_optimization_stage()))


def fused_moment(case, state):
    """Layer 1's QKV state as the transformers class has it, worked out with numpy alone."""
    layer = "3." if case.facts["layout"]["pipeline"] else "language_model.encoder.layers.1."
    rows = unickpt.open(case.checkpoint).read(f"{layer}self_attention.query_key_value.weight", state)
    if case is LLAMA:
        return "model.layers.1.self_attn.k_proj.weight", rows.reshape(4, 4, 4, 32)[:, 2].reshape(16, 32)
    return "transformer.h.1.attn.c_attn.weight", rows.T


@pytest.mark.parametrize(
    ("route", "stage"), [("plugin", 1), ("plugin", 3), ("reshape", 2), ("reshape", 3), ("convert", 1)]
)
@pytest.mark.parametrize("case", DEEPSPEED_CASES, ids=lambda case: case.name)
def test_a_megatron_run_goes_on(case, route, stage, tmp_path):
    case.model()
    if route == "reshape":
        unickpt.reshape(case.checkpoint, tmp_path / "step", names="hf", dp=3, zero_stage=stage, ds_config=FP32)
    elif route == "convert":
        unickpt.convert(case.checkpoint, tmp_path / "step", names="hf", for_deepspeed=deepspeed.__version__)

    def work():
        engine = hub.engine(case.model(), stage)
        engine._config.load_universal_checkpoint = route == "convert"
        unickpt.load(engine, case.checkpoint) if route == "plugin" else STOCK(engine, tmp_path)
        found = state_of(engine), hub.logits(engine, case.truth["tokens"]).numpy(), engine.lr_scheduler.last_epoch
        counters = engine.global_steps, engine.global_samples
        return *found, counters, hub.train(engine), engine.optimizer.param_groups[0]["lr"]

    state, logits, position, counters, losses, rate = launch(3, work)[0]
    case.assert_logits(torch.from_numpy(logits))
    for kind in ("fp32", "exp_avg", "exp_avg_sq"):
        name, expected = fused_moment(case, kind)
        np.testing.assert_array_equal(state.tensors[name, kind], expected)
    saved = unickpt.open(case.checkpoint).param_groups[0]
    assert (state.options[name]["lr"], state.state["steps"], position, counters) == (saved["lr"], [4], 4, (4, 32))
    assert np.isfinite(losses).all() and rate == pytest.approx(3e-3 / 7)


@pytest.mark.parametrize("scheme", ["megatron", "megatron-pipeline", "megatron-core"])
@pytest.mark.parametrize(("kind", "zero"), [("gpt2", {"round_robin_gradients": True}), ("llama", {})])
def test_a_run_that_was_there_and_back_is_the_uninterrupted_one(kind, zero, scheme, tmp_path):
    def first():
        engine = hub.engine(hub.build(kind), 2, **zero)
        hub.train(engine)
        engine.save_checkpoint(tmp_path / "run", client_state={"epoch": 7})
        return hub.train(engine, 3)

    def resumed(load):
        engine = hub.engine(hub.build(kind, seed=2), 2, **zero)
        return load(engine)[1]["epoch"], hub.train(engine, 3)

    base = hub.saved(tmp_path / "base", kind)
    expected = 7, launch(2, first)[0]
    with pytest.raises(unickpt.UsageError, match="no config.json.*--base"):
        unickpt.convert(tmp_path / "run", tmp_path / "there/step", names=scheme)
    if scheme == "megatron-core":
        there = unickpt.convert(tmp_path / "run", tmp_path / "there/step", to="universal", names=scheme, base=base)
    else:
        layout = {"tp": 2, "pp": 2 if "pipeline" in scheme else 1, "dp": 3, "zero_stage": 1, "qkv": "interleaved"}
        there = unickpt.reshape(tmp_path / "run", tmp_path / "there/step", names=scheme, base=base, **layout)
    assert unickpt.verify(there).problems == [] and unickpt.diff(tmp_path / "run", there).differences == []
    back = unickpt.reshape(there, tmp_path / "back/step", names="hf", dp=2, zero_stage=2)
    assert unickpt.diff(tmp_path / "run", back).differences == []
    for load in (partial(STOCK, load_dir=tmp_path / "back"), partial(unickpt.load, load_dir=tmp_path / "there")):
        assert launch(2, partial(resumed, load))[0] == expected


@pytest.mark.parametrize("saved_by", ["adamw", "apex"])
def test_a_stock_job_of_the_other_trainer_finds_the_step(saved_by, tmp_path):
    """Megatron's optimizer on a GPU is apex's, which counts in its groups, and transformers' is torch's."""

    def engine(kind, seed):
        model, settings = hub.build("llama", seed=seed), {"zero_allow_untested_optimizer": True}
        return hub.engine(model, 1, kind=lambda groups, lr: OPTIMIZERS[kind](groups), settings=settings)

    def first():
        hub.train(saving := engine(saved_by, 1))
        saving.save_checkpoint(tmp_path / "run")

    def resumed():
        STOCK(going_on := engine("adamw", 2), tmp_path / "back")
        hub.train(going_on, 1)
        return [int(state["step"]) for state in going_on.optimizer.state.values()]

    base = hub.saved(tmp_path / "base", "llama")
    launch(1, first)
    there = unickpt.reshape(
        tmp_path / "run", tmp_path / "there/step", names="megatron", qkv="interleaved", base=base, tp=1
    )
    (shard,) = (tmp_path / "there/step").glob("*optim_states.pt")
    groups = torch.load(shard, weights_only=False)["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]
    assert [(group["step"], group["bias_correction"]) for group in groups] == [(2, True)] * 2
    back = unickpt.reshape(there, tmp_path / "back/step", names="hf")
    assert unickpt.open(back).param_groups == unickpt.open(tmp_path / "run").param_groups
    assert launch(1, resumed) == [[3, 3]]


def test_megatron_core_is_given_the_peak_of_the_schedule(tmp_path):
    def first():
        hub.train(engine := hub.engine(hub.build("llama"), 1))
        engine.save_checkpoint(tmp_path / "run")
        return engine.get_lr()[0]

    base = hub.saved(tmp_path / "base", "llama")
    assert launch(1, first)[0] < 0.003
    result = unickpt.convert(tmp_path / "run", tmp_path / "new", to="megatron-core", base=base)
    assert "--lr 0.003 --min-lr 0.0 " in result.advice[-1] and "warm-up and decay" in str(result.notes)


def outcome(build, folder, stage=1, **options):
    """The error of a load, or else what it logs."""

    def work():
        lines = []
        (handler := logging.Handler()).emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("unickpt").addHandler(handler)
        engine = hub.engine(build(), stage)
        try:
            unickpt.load(engine, folder, **options)
        except unickpt.UnickptError as error:
            return error, None
        return "\n".join(lines), hub.logits(engine).numpy()

    build()
    return launch(2, work)[0]


def test_the_summary_says_so_and_a_rename_wins():
    summary, _ = outcome(LLAMA.model, LLAMA.checkpoint)
    assert "(TP2 x PP2 x DP1, ZeRO-1)" in summary and "translated from megatron-pipeline to hf" in summary
    assert "Left out: schedule: the job's own scheduler continues from step 4" in summary
    error, _ = outcome(LLAMA.model, LLAMA.checkpoint, rename={"1.word_embeddings": "model.embed_tokens"})
    assert isinstance(error, unickpt.ModelMismatchError) and "2.input_layernorm" in str(error)


def test_the_job_has_to_be_the_same_model():
    error, _ = outcome(partial(LLAMA.model, rope_theta=7000.0), LLAMA.checkpoint)
    assert "rope_theta is 7000.0, and the run's 500" in str(error) and "--no-strict" in str(error)
    summary, logits = outcome(partial(LLAMA.model, rope_theta=7000.0), LLAMA.checkpoint, strict=False)
    assert "rope_theta is 7000.0" in summary and logits is not None
    error, _ = outcome(partial(GPT_PLAIN.model, n_head=2), GPT_PLAIN.checkpoint, strict=False)
    assert isinstance(error, unickpt.ModelMismatchError) and "n_head is 2" in str(error)


def test_the_job_gives_what_core_does_not_record():
    _, logits = outcome(partial(CORE.model, vocab_size=101), CORE.checkpoint, load_module_only=True)
    assert logits.shape[-1] == 101


@pytest.mark.parametrize("kind", ["mixtral", "gpt_neox", "gpt2"])
def test_a_folder_from_the_hub_loads_under_the_names_in_memory(kind, tmp_path):
    tensors = load_file(hub.saved(tmp_path, kind) / "model.safetensors")
    save_file({name.removeprefix("transformer."): t for name, t in tensors.items()}, tmp_path / "model.safetensors")
    _, logits = outcome(partial(hub.build, kind, seed=2), tmp_path, stage=3, load_module_only=True)
    np.testing.assert_allclose(logits, hub.logits(hub.build(kind)), atol=1e-6)


def test_parts_that_were_not_trained_alike_are_not_fused(tmp_path):
    def work():
        model = hub.build("llama")
        model.model.layers[0].self_attn.k_proj.requires_grad_(False)
        hub.train(engine := hub.engine(model, 2))
        engine.save_checkpoint(tmp_path / "run")
        return hub.logits(engine).numpy()

    options = {"names": "megatron", "qkv": "interleaved", "base": hub.saved(tmp_path / "base", "llama")}
    expected = torch.from_numpy(launch(2, work)[0])
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="not trained alike"):
        unickpt.reshape(tmp_path / "run", tmp_path / "there/step", **options)
    there = unickpt.reshape(tmp_path / "run", tmp_path / "there/step", weights_only=True, **options)
    hub.assert_computes(unickpt.convert(there, tmp_path / "hf", to="hf").destination, expected, 1e-6)


def test_a_scheduler_that_chains_its_rates_is_stepped_there():
    def work():
        engine = hub.engine(LLAMA.model(), 1, partial(torch.optim.lr_scheduler.StepLR, step_size=5, gamma=0.5))
        unickpt.load(engine, LLAMA.checkpoint)
        before = engine.optimizer.param_groups[0]["lr"]
        hub.train(engine, 1)
        return engine.optimizer.param_groups[0]["lr"] / before

    assert launch(1, work) == [0.5]
