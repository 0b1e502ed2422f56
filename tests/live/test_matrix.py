"""Any source into any target, on real ranks."""

import os

import pytest

import unickpt
from tests.support import jobs
from tests.support.jobs import Job, assert_goes_on, resumed_by_plugin

FULL = Job(features=("frozen", "extra"))
BF16 = FULL.but(dtype="bf16")
# Even in an uninterrupted run, stage 0 and ZeRO agree on fp16 gradients only at a loss scale of 1.
UNSCALED = FULL.but(dtype="fp16", config={"fp16": {"enabled": True, "loss_scale": 1}})
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
GPT = Job("gpt", tp=2, pp=2, dp=1, features=("frozen",))
SOURCES = [FULL.but(dp=3), FULL.but(dp=3, stage=3, zero={"sub_group_size": 200}), FULL.but(stage=0)]
TARGETS = [
    FULL.but(dp=2),
    FULL.but(dp=4, stage=2, zero={"round_robin_gradients": True}),
    FULL.but(dp=2, stage=3, zero={"sub_group_size": 300}),
    FULL.but(dp=1, stage=0),
]
EVERY_RELEASE = [
    *((source, target) for source in SOURCES for target in TARGETS),
    (BF16.but(dp=3, stage=2, zero={"round_robin_gradients": True}), BF16.but(dtype="bf16opt")),
    (BF16.but(dtype="bf16opt"), BF16.but(dp=3, stage=3)),
    (BF16.but(dp=3, stage=3), BF16.but(stage=0)),
    (BF16.but(stage=0), BF16.but(dp=3, stage=2)),
    (FULL.but(dtype="fp16", stage=2), FULL.but(dtype="fp16", dp=3, stage=3)),
    (UNSCALED.but(stage=2), UNSCALED.but(dp=1, stage=0)),
    (FULL.but(dtype="fp16", stage=0), FULL.but(dtype="fp16", dp=1, stage=0)),
    (FULL.but(dp=3), FULL.but(stage=2, features=(*FULL.features, "reversed groups"))),
    (GPT, GPT.but(tp=1, pp=3, dp=2)),
    (GPT.but(tp=1, pp=1, dp=2), GPT.but(tp=4, pp=1)),
    (Job("moe", dp=2, ep=2, stage=2, features=("frozen",)), Job("moe", dp=4, ep=4, stage=2, features=("frozen",))),
]
NEWEST_RELEASE = [
    (BF16.but(dtype="bf16opt"), BF16.but(dp=4, stage=3, zero={"zero_hpz_partition_size": 2})),
    (BF16.but(dp=3, stage=3), BF16.but(stage=2, zero={"parameter_alignment": True})),
    (FULL.but(dp=3), FULL.but(stage=2, zero=OFFLOAD)),
    (FULL.but(dp=3), FULL.but(stage=3, zero=OFFLOAD | {"offload_param": {"device": "cpu"}})),
    (UNSCALED.but(stage=0), UNSCALED.but(dp=3)),
    (Job(stage=3, optimizer="amsgrad"), Job(dp=3, optimizer="amsgrad")),
    (Job(stage=3, optimizer="sgd"), Job(dp=1, stage=0, optimizer="sgd")),
    (Job(optimizer="plain sgd"), Job(dp=3, stage=3, optimizer="plain sgd")),
    (Job(stage=2, optimizer="nadam"), Job(dp=3, stage=3, optimizer="nadam")),
    (Job(stage=2, optimizer="adagrad"), Job(dp=3, stage=3, optimizer="adagrad")),
    (GPT.but(dp=2, dtype="bf16opt"), GPT.but(tp=1, pp=4, dtype="bf16opt")),
    (GPT, GPT.but(tp=2, pp=1, dp=2, stage=0)),
    (GPT.but(stage=0), GPT.but(tp=1, dp=2)),
    (Job("moe", dp=4, ep=2, dtype="bf16opt"), Job("moe", dp=1, stage=2, dtype="bf16")),
    (Job("llama", tp=2, dp=1), Job("llama", dp=3, stage=3)),
    (Job("llama", tp=2, dp=1), Job("llama", tp=3, dp=1, stage=2)),
    (Job("llama", dp=2), Job("llama", tp=2, stage=3)),
    (Job("mixtral", dp=4, ep=2, stage=2), Job("mixtral", dp=4, ep=4, stage=3)),
    (Job("mixtral", dp=4, ep=2, stage=2), Job("mixtral", dp=2, tp=2, ep=2, stage=1)),
]


@pytest.mark.parametrize(
    ("source", "target"),
    [*(pytest.param(*pair, marks=pytest.mark.old_deepspeed) for pair in EVERY_RELEASE), *NEWEST_RELEASE],
    ids=str,
)
def test_the_plugin_resumes_on_another_layout(source, target, original):
    run = original(source)
    resumed = resumed_by_plugin(target, run.folder, rules=source.rules)
    assert_goes_on(resumed, run)
    assert all(client.items() >= jobs.CLIENT_STATE.items() for _, client in resumed.results)


@pytest.mark.parametrize(("source", "target"), [("fp16", "bf16"), ("bf16", "fp16")])
def test_the_precision_can_change(source, target, original):
    run = original(Job(dtype=source, stage=2))
    resumed = resumed_by_plugin(Job(dtype=target, dp=3, stage=3), run.folder)
    jobs.assert_restored(resumed, run)
    assert jobs.drift(resumed, run) < 0.1


def test_the_fused_fp16_wrapper_is_a_source_and_a_target(original, monkeypatch, tmp_path):
    monkeypatch.setattr("deepspeed.runtime.engine.FusedAdam", jobs.torch.optim.AdamW)  # which needs a compiler
    fused, run = UNSCALED.but(dp=1, stage=0), original(UNSCALED.but(stage=2))
    assert_goes_on(resumed_by_plugin(fused, run.folder, save_to=tmp_path), run)
    saved = jobs.torch.load(next(tmp_path.glob("*/*model_states.pt")), weights_only=False)
    assert "fp32_groups_flat" in saved["optimizer"]
    assert_goes_on(resumed_by_plugin(UNSCALED.but(stage=3), tmp_path), run)


def test_a_universal_folder_restores_what_the_stock_loader_loses(original, tmp_path):
    run = original(SOURCES[1])
    unickpt.convert(run.folder, tmp_path / "universal", to="universal")
    assert_goes_on(resumed_by_plugin(TARGETS[1], tmp_path), run)


@pytest.mark.parametrize(
    "chain",
    [(SOURCES[0], TARGETS[2], TARGETS[1], TARGETS[0]), (GPT, GPT.but(tp=1, pp=3), GPT.but(tp=4, pp=1))],
    ids=["zero", "tp and pp"],
)
def test_a_chain_of_resumes_holds(chain, original, tmp_path):
    run = last = original(chain[0])
    for number, job in enumerate(chain[1:]):
        last = resumed_by_plugin(job, last.folder, save_to=tmp_path / str(number), seed=5 + number, rules=job.rules)
        assert_goes_on(last, run)


def test_ranks_that_all_have_local_rank_0_get_their_own_partitions(original):
    run, job = original(SOURCES[0]), TARGETS[2]

    def work():
        os.environ["LOCAL_RANK"] = "0"
        engine = jobs.start(job, seed=2)
        unickpt.load(engine, run.folder)
        return jobs.go_on(engine, job)

    assert_goes_on(jobs.collect(job, None, jobs.launch(2, work)), run)


def test_a_device_is_filled_through_a_small_host_buffer(original, monkeypatch):
    from unickpt.live import fill as filling

    monkeypatch.setattr(filling, "is_addressable", lambda tensor: False)
    monkeypatch.setattr(jobs.torch.distributed, "get_backend", lambda *_: "nccl")
    monkeypatch.setattr(filling.device, "BUFFER_BYTES", 200)
    monkeypatch.setattr(filling, "_JOB_ELEMENTS", 170)
    run = original(BF16.but(dp=3, stage=3))
    assert_goes_on(resumed_by_plugin(BF16.but(stage=2), run.folder), run)
