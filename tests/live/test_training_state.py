"""What a job gets beside its tensors."""

from types import SimpleNamespace

import unickpt
from tests.support import jobs
from tests.support.files import edit, tag_of
from tests.support.jobs import Job
from tests.support.loading import attempt
from tools.ranks import torch
from unickpt.live.optim.state import PartitionState, set_group_steps


def after_loading(job, folder, look, **options):
    return attempt(job, lambda engine: look(engine, unickpt.load(engine, folder, **options)[1]))


def test_skipped_steps_and_samples_are_the_saved_ones_at_another_batch_size(original, copy):
    folder = copy(original(Job()).folder)
    edit(tag_of(folder) / "mp_rank_00_model_states.pt", lambda root: root.update(global_steps=5, skipped_steps=2))
    (outcome,) = after_loading(Job(dp=1), folder, lambda e, _: (e.global_steps, e.skipped_steps, e.global_samples))
    assert outcome.result == (5, 2, jobs.SAVED_AT * 8)


def test_clipping_is_the_checkpoints_as_after_deepspeeds_load(original):
    folder = original(Job(config={"gradient_clipping": 0.5})).folder
    (outcome,) = after_loading(Job(dp=1, config={"gradient_clipping": 2.0}), folder, lambda e, _: e.optimizer.clip_grad)
    assert outcome.result == 0.5 and "clipped at the checkpoint's 0.5" in outcome.log


def test_each_tp_rank_gets_its_own_client_state(tmp_path):
    job = Job("gpt", tp=2, dp=1)
    jobs.uninterrupted(job, tmp_path, client_state=lambda: {"rank": torch.distributed.get_rank()})
    outcomes = after_loading(job, tmp_path, lambda _, client: client["rank"], rules=job.rules)
    assert [outcome.result for outcome in outcomes] == [0, 1]


def test_a_group_counts_on_from_its_most_trained_parameter():
    partition = SimpleNamespace(group={"step": 0})
    set_group_steps([PartitionState(partition, [], {}, step) for step in (3, 7, 0)])
    assert partition.group == {"step": 7}
