"""Runs of torchtitan's Trainer: on another layout, out to transformers, and in from there."""

import json
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from torch.distributed.checkpoint import FileSystemReader

import unickpt
from tests.support import hub
from tests.torchtitan.jobs import CONFIGS, TOKENS, Job, make_batch, run, write_base
from tools.ranks import RankError, launch, torch

# torchtitan computes its experts in bf16.
BOUNDS = {"llama": 1e-6, "qwen3": 1e-6, "deepseek_v3": 2e-4, "qwen3_moe": 2e-2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run on 2 ranks, as it is when it saves at step 3, and two steps later."""

    @cache
    def make(kind, is_fused=True):
        folder = tmp_path_factory.mktemp(kind)

        def work():
            experts = {"expert_parallel_degree": 2} if kind in ("qwen3_moe", "deepseek_v3") else {}
            job = Job(kind, folder, is_fused=is_fused, **experts).train(3).save()
            return {"state": job.state(), "logits": job.logits(), "later": job.train(2).state()}

        base = write_base(tmp_path_factory.mktemp("base"), kind)
        return SimpleNamespace(path=folder / "checkpoint", base=base, **run(2, work))

    return make


def assert_resumes(original, ranks, make_job, bound=2e-5):
    def work():
        return (job := make_job()).state(), job.train(2).state()

    state, later = run(ranks, work)
    np.testing.assert_equal(state, original.state)
    for key in later:
        np.testing.assert_allclose(later[key], original.later[key], atol=bound, rtol=0, err_msg=key)


def list_keys(path):
    return {key for key in FileSystemReader(path).read_metadata().state_dict_metadata if not key.startswith("unickpt")}


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("how", [Job.load, Job.read])
def test_a_run_resumes_on_another_world_size(saved, tmp_path, kind, how):
    bound = 2e-5 if BOUNDS[kind] == 1e-6 else 1e-2
    assert_resumes(saved(kind), 1, lambda: how(Job(kind, tmp_path, seed=2), saved(kind).path), bound)


def test_a_run_resumes_under_tensor_parallelism(saved, tmp_path):
    original = saved("llama")
    assert_resumes(original, 2, lambda: Job("llama", tmp_path, seed=2, tensor_parallel_degree=2).load(original.path))


def test_each_pipeline_stage_takes_its_part_of_another_trainers_run(saved, tmp_path):
    original = saved("deepseek_v3")
    unickpt.convert(original.path, tmp_path / "hf", to="dcp", names="hf", base=original.base)

    def work():
        layout = {"pipeline_parallel_degree": 2, "pipeline_parallel_schedule": "1F1B"}
        return Job("deepseek_v3", tmp_path, seed=2, **layout).load(tmp_path / "hf").state()

    first, second = launch(2, work)
    np.testing.assert_equal(first | second, original.state)


@pytest.mark.parametrize("how", ["load", "read"])
def test_a_fused_run_resumes_in_a_model_that_is_not(saved, tmp_path, how):
    original = saved("llama")

    def work():
        job = Job("llama", tmp_path, seed=2, is_fused=False)
        job = job.load(original.path) if how == "load" else job.read(original.path, base=original.base)
        return job.train(2).state()

    later, name = run(1, work), "layers.1.attention.qkv_linear.{}.weight/weight"
    keys = original.later[name.format("wqkv")].reshape(2, 4, 8, -1)[:, 2].reshape(16, -1)
    np.testing.assert_allclose(later[name.format("wk")], keys, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "deepseek_v3"])
def test_an_export_has_the_live_logits(saved, tmp_path, kind):
    unickpt.convert(saved(kind).path, tmp_path / "hf", to="hf", base=saved(kind).base)
    np.testing.assert_allclose(
        hub.logits(hub.load(tmp_path / "hf"), TOKENS), saved(kind).logits, atol=BOUNDS[kind], rtol=0
    )


def test_a_router_bias_that_the_class_lacks_is_not_dropped_in_silence(saved, tmp_path):
    original = saved("qwen3_moe")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="balances its experts with a bias.*--no-strict"):
        unickpt.convert(original.path, tmp_path / "hf", to="hf", base=original.base)
    unickpt.convert(original.path, tmp_path / "hf", to="hf", base=original.base, strict=False)
    assert hub.load(tmp_path / "hf").config.num_experts == 4
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="balances its experts with a bias"):
        unickpt.convert(original.path, tmp_path / "0.4", to="dcp", names="torchtitan-0.4")


def continue_in_transformers(kind, stage, load):
    """The losses of torchtitan's batches and schedule, under DeepSpeed."""
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIGS[kind]))
    adam = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: (step + 1) / 8)
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}, "gradient_clipping": 0.0}
    config["zero_optimization"] |= {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    engine = hub.deepspeed.initialize(model=model, optimizer=adam, lr_scheduler=schedule, config=config)[0]
    load(engine)
    inputs, labels = make_batch(engine.global_steps)
    engine.backward(torch.nn.functional.cross_entropy(engine(inputs).logits.flatten(0, 1), labels.flatten()))
    engine.step()
    return engine


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("way", ["live", "reader", "offline"])
def test_a_step_under_deepspeed_and_back_is_a_step_of_the_run(saved, tmp_path, kind, way):
    original, zero = saved(kind), tmp_path / "zero"

    def away():
        continue_in_transformers(kind, 2, lambda engine: unickpt.load(engine, original.path)).save_checkpoint(str(zero))

    def back():
        if way == "offline":
            flags = {"initial_load_model_only": False, "exclude_from_loading": ["dataloader"]}
            job = Job(kind, tmp_path, 2, checkpoint=flags | {"initial_load_path": str(tmp_path / "titan")}).start()
        else:
            job = Job(kind, tmp_path, seed=2)
            job = job.load(zero) if way == "live" else job.read(zero, base=original.base)
        return job.train(1).state()

    launch(2, away)
    if way == "offline":
        unickpt.convert(zero, tmp_path / "titan", to="dcp", names="torchtitan-0.3", base=original.base)
    later = run(1, back)
    assert later.keys() == original.later.keys()
    for key in later:
        np.testing.assert_allclose(later[key], original.later[key], atol=2e-5, rtol=0, err_msg=key)


@pytest.mark.parametrize(("kind", "rope"), [*((kind, None) for kind in CONFIGS), ("llama", "CosSinRoPE")])
def test_a_job_starts_from_a_transformers_folder(tmp_path, kind, rope):
    torch.manual_seed(0)
    model = save_model(tmp_path / "hf", kind)
    found = run(1, lambda: Job(kind, tmp_path, rope=rope).load(tmp_path / "hf", load_module_only=True).logits())
    np.testing.assert_allclose(found, hub.logits(model, TOKENS), atol=1e-5 if BOUNDS[kind] == 1e-6 else 0.1, rtol=0)


def save_model(folder, kind, **changes):
    config = transformers.AutoConfig.for_model(**CONFIGS[kind] | changes)
    (model := hub.randomised(transformers.AutoModelForCausalLM.from_config(config))).save_pretrained(folder)
    return model


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("llama", {"rope_theta": 7.0}, "rope_theta is 500.0, and the run's 7.0.*--no-strict"),
        ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8}}, "rope_scaling is {}"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("deepseek_v3", {"n_group": 2}, r"expert_groups is None, and the run's \(2, 1\)"),
    ],
)
def test_a_job_that_computes_something_else_is_refused(tmp_path, kind, changes, cause):
    save_model(tmp_path / "hf", kind, **changes)
    with pytest.raises(RankError, match=cause):
        run(1, lambda: Job(kind, tmp_path).load(tmp_path / "hf", load_module_only=True))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({}, None), ({"tie_word_embeddings": False}, "the job ties them"), ({"num_hidden_layers": 3}, "has no layers.2")],
)
def test_the_reader_serves_a_tied_folder_and_refuses_another_model(tmp_path, changes, cause):
    model = save_model(tmp_path / "hf", "qwen3", **changes)
    with pytest.raises(RankError, match=cause) if cause else nullcontext():
        found = run(1, lambda: Job("qwen3", tmp_path).read(tmp_path / "hf", model_only=True).logits())
        np.testing.assert_allclose(found, hub.logits(model, TOKENS), atol=1e-5, rtol=0)


@pytest.mark.parametrize("flags", [{}, {"dtype": "bf16"}, {"weights_only": True}])
def test_a_dcp_of_it_keeps_its_keys(saved, tmp_path, flags):
    original = saved("llama")
    unickpt.convert(original.path, tmp_path / "out", to="dcp", **flags)
    keys, own = list_keys(tmp_path / "out"), list_keys(original.path / "step-3")
    assert keys == ({key for key in own if key.endswith("weight")} if "weights_only" in flags else own)
    logits = run(
        1, lambda: Job("llama", tmp_path, 2, checkpoint={"initial_load_path": str(tmp_path / "out")}).start().logits()
    )
    np.testing.assert_allclose(logits, original.logits, atol=0.05 if "dtype" in flags else 1e-6, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_a_run_comes_back_through_the_names_of_the_other_releases(saved, tmp_path, kind):
    original = saved(kind)
    unickpt.convert(original.path, tmp_path / "0.4", to="dcp", names="torchtitan-0.4", base=original.base)
    unickpt.convert(tmp_path / "0.4", tmp_path / "0.2", to="dcp", names="torchtitan-0.2")
    unickpt.convert(tmp_path / "0.2", tmp_path / "0.3", to="dcp", names="torchtitan-0.3")
    assert list_keys(tmp_path / "0.3") == list_keys(original.path / "step-3")
    flags = {"initial_load_model_only": False, "initial_load_path": str(tmp_path / "0.3")}
    np.testing.assert_equal(run(2, lambda: Job(kind, tmp_path, 2, checkpoint=flags).start().state()), original.state)

    newest, oldest = unickpt.open(tmp_path / "0.4"), unickpt.open(tmp_path / "0.2")
    gate_and_up = [oldest.read(f"layers.0.feed_forward.{name}.weight", "exp_avg") for name in ("w1", "w3")]
    np.testing.assert_equal(newest.read("layers.0.feed_forward.w13.weight", "exp_avg"), np.stack(gate_and_up))
    if kind == "deepseek_v3":
        stacks = [oldest.read(f"layers.1.moe.experts.{name}") for name in ("w1", "w3")]
        np.testing.assert_equal(newest.read("layers.1.feed_forward.routed_experts.w13.weight"), np.stack(stacks, 1))


def test_the_size_of_a_head_is_never_guessed(saved, tmp_path):
    original, name = saved("llama"), "layers.0.attention.qkv_linear.wqkv.weight"
    checkpoint = unickpt.open(original.path)
    assert (checkpoint.global_steps, checkpoint.optimizer_step, checkpoint.warnings) == (3, 3, [])
    np.testing.assert_equal(checkpoint.read(name, "exp_avg_sq"), original.state[f"{name}/exp_avg_sq"])
    with pytest.raises(unickpt.UnknownTensorError, match="only optimizer state"):
        checkpoint.read(name)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="size of a head. Give --base"):
        unickpt.reshape(original.path, tmp_path / "zero/step", dp=2, zero_stage=2)
    with pytest.raises(unickpt.UsageError, match="nothing tells its heads"):
        unickpt.convert(original.path, tmp_path / "hf", to="hf")
    with pytest.raises(unickpt.UnickptError, match="configuration of the model that was trained"):
        unickpt.convert(
            original.path, tmp_path / "hf", to="hf", base=write_base(tmp_path, "llama", num_key_value_heads=4)
        )


def test_a_run_goes_into_megatron_core_and_on_to_an_export(saved, tmp_path):
    original = saved("llama")
    flags = {"base": original.base, "global_batch_size": 4, "strict": False}  # it decays its norms
    result = unickpt.convert(original.path, tmp_path / "core", to="megatron-core", **flags)
    unickpt.convert(result, tmp_path / "hf", to="hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["rope_theta"] == 500
    np.testing.assert_allclose(hub.logits(hub.load(tmp_path / "hf"), TOKENS), original.logits, atol=1e-6, rtol=0)
