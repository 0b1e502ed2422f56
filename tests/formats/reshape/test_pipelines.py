"""Pipelines other than Megatron's: tied modules, functions between layers, and layers without parameters."""

import pytest

import unickpt
from tests.support import jobs, models
from tests.support.jobs import Job
from tools import gpt
from tools.gpt import LayerSpec, PipelineModule, TiedLayerSpec
from tools.ranks import torch
from unickpt import UnsupportedCheckpointError

nn, WIDTH, VOCABULARY = torch.nn, 7, gpt.Sizes().vocabulary


class Cut(PipelineModule):
    def _partition_layers(self, method):
        self.parts, stage = method, self._topo.get_coord(self.global_rank).pipe
        self._set_bounds(*method[stage : stage + 2])


def square(key, **options):
    return TiedLayerSpec(key, nn.Linear, WIDTH, WIDTH, bias=False, **options)


def layers(letters):
    """A small letter is a tied module that is called through a forward_fn."""
    kinds = {
        "E": TiedLayerSpec("embed", nn.Embedding, VOCABULARY, WIDTH),
        "e": TiedLayerSpec("embed", nn.Embedding, VOCABULARY, WIDTH, forward_fn=lambda own, x: x @ own.weight.T),
        "I": LayerSpec(nn.Embedding, VOCABULARY, WIDTH),
        "O": LayerSpec(nn.Linear, WIDTH, VOCABULARY),
        "L": LayerSpec(models.Counted, WIDTH, WIDTH),
        "W": LayerSpec(nn.Linear, WIDTH, WIDTH, bias=False),
        "N": LayerSpec(nn.LayerNorm, WIDTH),
        "T": LayerSpec(nn.Tanh),
        "-": lambda x: x.tanh(),
    }
    kinds |= {key: square(key) for key in "AB"}
    kinds |= {key.lower(): square(key, forward_fn=lambda own, x: x @ own.weight) for key in "AB"}
    return [kinds[letter] for letter in letters]


@pytest.fixture
def recut(tmp_path, monkeypatch):
    """Saves a pipeline such as "EL|Le", reshapes it, and resumes. DeepSpeed hangs if a stage lacks a group."""

    def job_of(picture):
        stages = picture.split("|")
        parts = [sum(map(len, stages[:at])) for at in range(len(stages) + 1)]

        def build(job, seed):
            torch.manual_seed(seed)
            return Cut(layers("".join(stages)), len(stages), loss_fn=gpt.loss, partition_method=parts)

        monkeypatch.setattr(models, "build", build)
        return Job("gpt", dp=1, pp=len(stages)), parts

    def run(source, target):
        original = jobs.uninterrupted(job_of(source)[0], tmp_path / "saved")
        job, parts = job_of(target)
        unickpt.reshape(original.folder, tmp_path / "out" / "step", pp=job.pp, pp_cuts=parts)
        jobs.assert_goes_on(jobs.resumed_by_stock(job, tmp_path / "out", universal=False), original)

    return run


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("ILABLBAO", "ILAB|LBAO"),
        ("ILAB|LBAO", "ILABL|BAO"),
        ("ILAB|LbaO", "ILABL|baO"),
        ("ELTLeT", "EL|TLeT"),
        ("EL-WNT-NLe", "EL-|WNT|-NLe"),
        ("EL-|WNT|-NLe", "EL-WNT-NLe"),
    ],
)
def test_resume_after_changing_pp_boundaries(source, target, recut):
    recut(source, target)


def test_an_order_of_tied_modules_that_no_file_shows_is_refused(recut):
    with pytest.raises(UnsupportedCheckpointError, match="in which order stage 1 first uses"):
        recut("ILABLbaO", "ILAB|LbaO")
