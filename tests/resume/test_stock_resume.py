"""Stock DeepSpeed resumes from what `convert` writes."""

import pytest

import unickpt
from tests.support import jobs
from tests.support.jobs import DEEPSPEED, Job, assert_goes_on, assert_reads_as, resumed_by_stock
from tests.support.paths import sample

pytestmark = pytest.mark.earlier_loader
# Before 0.20.4 the stock ZeRO-3 loader is right for one group only.
ONE = Job(features=("one group",))
GPT = Job("gpt", tp=2, pp=2, dp=1)
PAIRS = [
    (Job(dp=3), Job(dp=2, stage=2)),
    (Job(dp=3, stage=2, zero={"round_robin_gradients": True}), Job(dp=1)),
    (Job(dp=3, stage=3, zero={"sub_group_size": 200}), Job(dp=4)),
    (Job(dp=3, stage=3, dtype="bf16"), Job(dtype="bf16opt")),
    (Job(dtype="bf16opt"), Job(dp=3, stage=2, dtype="bf16")),
    (Job(stage=2, dtype="fp16"), Job(dp=1, dtype="fp16")),
    (Job(stage=3, optimizer="amsgrad"), Job(dp=3, optimizer="amsgrad")),
    (Job(stage=3, optimizer="sgd"), Job(dp=3, optimizer="sgd")),
    (ONE, ONE.but(dp=3, stage=3)),
    (ONE.but(dp=3, stage=3), ONE.but(stage=3)),
    (ONE.but(dtype="bf16opt"), ONE.but(dp=1, stage=3, dtype="bf16")),
    (GPT, GPT.but(tp=1, pp=3, dp=2)),
    (GPT.but(tp=1, pp=1, dp=2), GPT.but(tp=4, pp=1)),
    (Job("llama", tp=2, dp=1), Job("llama", dp=3, stage=2)),
    (Job("llama", dp=2), Job("llama", tp=2, dp=1)),
    (Job("mixtral", dp=4, ep=2, stage=2), Job("mixtral", dp=4, ep=4, stage=2)),
    (Job("moe", dp=2, ep=2, stage=2), Job("moe", dp=1, stage=2)),
]


@pytest.mark.parametrize(("source", "target"), PAIRS, ids=str)
def test_deepspeeds_universal_loader_resumes_on_another_layout(source, target, original, tmp_path):
    run = original(source)
    unickpt.convert(run.folder, tmp_path / "universal", to="universal", rules=source.rules)
    resumed = resumed_by_stock(target, tmp_path)
    assert_goes_on(resumed, run)
    assert set(resumed.results) == {jobs.CLIENT_STATE["epoch"]}


def test_the_oracle_notices_a_lost_optimizer_state(original):
    run = original(Job(dp=3))
    resumed = jobs.resumed(
        run.job, lambda engine: engine.load_checkpoint(str(run.folder), load_optimizer_states=False)[0]
    )
    assert jobs.drift(resumed, run) > 0.3


@pytest.mark.old_deepspeed
@pytest.mark.parametrize("stage", [2, 3])
def test_the_installed_release_reads_what_is_written_for_it(stage, original, tmp_path):
    run = original(ONE.but(dp=3, stage=3))
    version = "0.19.3" if stage == 2 and DEEPSPEED < (0, 19, 3) else None  # a ZeRO-3 source gets bare tensors there
    result = unickpt.convert(run.folder, tmp_path / "universal", to="universal", for_deepspeed=version)
    assert any("bare tensors" in note for note in result.notes) == (stage == 3 and DEEPSPEED < (0, 19, 3))
    assert_reads_as(unickpt.open(result), run.before)

    def load(engine):
        if DEEPSPEED < (0, 20):  # which restores no buffers
            engine.module.order.copy_(jobs.torch.from_numpy(run.before.tensors["order", "value"]))
        engine.load_checkpoint(str(tmp_path))

    assert_goes_on(jobs.resumed(ONE.but(stage=stage), load, checkpoint={"load_universal": True}), run)


@pytest.mark.parametrize(
    "job",
    [Job(dp=3, stage=2, features=("frozen", "no 0-dim")), Job(stage=3, features=("frozen",)), Job("llama", tp=2, dp=1)],
    ids=str,
)
def test_a_folder_from_ds_to_universal_is_read(job, original, tmp_path):
    run = original(job)
    jobs.ds_to_universal(run.folder / "global_step3", tmp_path / "theirs")
    assert_reads_as(unickpt.open(tmp_path / "theirs"), run.before)
    assert unickpt.diff(run.folder, tmp_path).differences == []


def test_the_summary_warns_where_the_stock_loader_reports_success_and_loads_nothing(original, tmp_path):
    def load(engine):
        before = [parameter.detach().clone() for parameter in engine.module.parameters()]
        path, _ = engine.load_checkpoint(str(tmp_path), load_module_only=True)
        return bool(path) and all(map(jobs.torch.equal, before, engine.module.parameters()))

    for job in (Job(dp=1, stage=0), Job(dp=1)):
        notes = unickpt.convert(
            original(job).folder, tmp_path / "universal", to="universal", force=True, weights_only=True
        ).notes
        (loads_nothing,) = jobs.resumed(job, load, checkpoint={"load_universal": True}).results
        assert loads_nothing == any("reads no weights" in note for note in notes) == (job.stage == 0)


def test_the_summary_gives_the_only_vocabulary_that_the_stock_zero3_loader_takes(tmp_path):
    result = unickpt.convert(sample("megatron-gpt-bf16-tp2pp2dp2"), tmp_path / "universal", for_deepspeed="0.20.3")
    (path,) = tmp_path.glob("universal/zero/*word_embeddings.weight/fp32.pt")
    assert f"exactly {len(jobs.torch.load(path)['param'])} rows in {path.parent.name}" in " ".join(result.notes)
