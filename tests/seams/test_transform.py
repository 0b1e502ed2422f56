"""A fused QKV tensor is split and fused again, with its optimizer state."""

from dataclasses import replace

import numpy as np
import pytest

import unickpt
from tests.support import jobs
from tests.support.jobs import Job
from tests.support.paths import sample
from unickpt.api.writing import Planned, Writing
from unickpt.checkpoint.find import locate
from unickpt.checkpoint.open import make_read_options, open_index
from unickpt.core.edits import replace_tensors
from unickpt.core.placement import Placement
from unickpt.core.view_ops import concat, narrow
from unickpt.formats.writers import WRITERS

SAVED = Job("gpt", tp=2, dp=2)


def split(index):
    def third(tensor, at):
        rows, name = tensor.shape[0] // 3, tensor.name.replace(".qkv.", f".{'qkv'[at]}.")
        states = {state: narrow(view, 0, at * rows, rows) for state, view in tensor.states.items()}
        return replace(tensor, name=name, states=states, placement=Placement("split"))

    fused = [tensor for name, tensor in index.tensors.items() if ".qkv." in name]
    return replace_tensors(index, {tensor.name: [third(tensor, at) for at in range(3)] for tensor in fused})


def fuse(index):
    replacements = {}
    for name in (name for name in index.tensors if ".q." in name):
        q, k, v = parts = [index.tensors[name.replace(".q.", f".{letter}.")] for letter in "qkv"]
        states = {state: concat([part.states[state] for part in parts], 0) for state in q.states}
        whole = replace(q, name=name.replace(".q.", ".qkv."), states=states, placement=Placement("split", 0, (1, 1, 1)))
        replacements |= {q.name: [whole], k.name: [], v.name: []}
    return replace_tensors(index, replacements)


def write(source, transform, path, to, rules=None):
    writer = WRITERS[to]
    return Writing(False, True, False, None, None, False, source, (), [path]).run(
        to,
        lambda found: open_index(locate(found), make_read_options(rules, transforms=[transform]), strict=True),
        lambda index: Planned(str(path), writer.plan(index, writer.options(), str(path)), writer.is_output),
        transform.__name__,
    )


@pytest.mark.parametrize("via", ["universal", "dcp"])
def test_there_and_back(via, original, tmp_path):
    run = original(SAVED)
    apart = unickpt.open(write(run.folder, split, tmp_path / "apart/step", via, SAVED.rules))
    fused = {key: values for key, values in run.before.tensors.items() if ".qkv." in key[0]}
    assert {state for _, state in fused} == {"fp32", "exp_avg", "exp_avg_sq"}
    for (name, state), values in fused.items():
        for letter, expected in zip("qkv", np.split(values, 3), strict=True):
            np.testing.assert_array_equal(apart.read(name.replace(".qkv.", f".{letter}."), state), expected)
    assert sorted(name for group in apart.param_groups for name in group["params"]) == sorted(apart)

    back = write(apart.path, fuse, tmp_path / "back/step", via)
    assert unickpt.diff(run.folder, back, rules=SAVED.rules).same
    jobs.assert_goes_on(jobs.resumed_by_plugin(SAVED.but(dp=1, pp=2), back, rules=SAVED.rules), run)


def test_the_fused_16_bit_weight_is_not_taken_for_a_part(original):
    index = locate(original(SAVED.but(dtype="bf16opt")).folder).read(make_read_options(SAVED.rules))
    name = next(name for name in index.tensors if name.endswith("qkv.weight"))
    assert index.tensors[name].working and split(index).tensors[name.replace("qkv", "q")].working is None


def test_slips_are_refused():
    index = locate(sample("megatron-gpt-bf16-tp2pp2dp2")).read(make_read_options(None))
    padded = next(tensor for tensor in index.tensors.values() if tensor.placement.vocab_size)
    other = next(tensor for tensor in index.tensors.values() if tensor is not padded)
    cropped = replace(padded, states={state: narrow(view, 0, 0, 3) for state, view in padded.states.items()})
    for replacements in ({padded.name: [cropped]}, {padded.name: [other]}, {"no such tensor": []}):
        with pytest.raises(ValueError):
            replace_tensors(index, replacements)
    with pytest.raises(ValueError):
        narrow(padded.weight, 0, padded.weight.shape[0] - 1, 2)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="tied"):
        replace_tensors(index, {padded.name: []})
