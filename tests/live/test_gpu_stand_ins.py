"""What only a GPU job has, in stand-ins that behave as its source does."""

import argparse
import sys
import types
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import unickpt
from tests.support import fp8, jobs
from tests.support.jobs import Job
from tests.support.loading import attempt, loaded, refused
from tools import gpt
from tools.ranks import torch

dist = torch.distributed
TP1 = Job("gpt", dp=1)


def pretend_nccl(monkeypatch):
    """Returns the groups of the object collectives."""
    used = []

    def watched(real, *args, **options):
        used.append(options.get("group"))
        return real(*args, **options)

    for name in ("all_gather_object", "gather_object", "broadcast_object_list"):
        monkeypatch.setattr(dist, name, partial(watched, getattr(dist, name)))
    monkeypatch.setattr(dist, "get_backend", lambda group=None: "nccl")
    monkeypatch.setattr("unickpt.live.fill.is_addressable", lambda tensor: False)
    return used


@pytest.mark.parametrize("has_route", [True, False])
def test_under_nccl_the_ranks_talk_over_gloo_if_they_can(has_route, original):
    def no_route(**_):
        raise RuntimeError("connectFullMesh failed")

    def load(engine):
        with pytest.MonkeyPatch.context() as patch:
            used = pretend_nccl(patch)
            if not has_route:
                patch.setattr(dist, "new_group", no_route)
            unickpt.load(engine, run.folder)
        return {group is None for group in used}

    run = original(Job(dp=3, dtype="bf16"))
    resumed = jobs.resumed(Job(dtype="bf16"), load)
    jobs.assert_goes_on(resumed, run)
    assert resumed.results == [{not has_route}] * 2


def test_no_collective_uses_the_current_device_which_a_ddp_job_need_not_set(tmp_path, monkeypatch):
    def work():
        pretend_nccl(monkeypatch)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: pytest.fail("every rank's would be GPU 0"))
        unickpt.load(model := torch.nn.Linear(2, 2), tmp_path)
        return model.weight.tolist()

    torch.save(saved := torch.nn.Linear(2, 2).state_dict(), tmp_path / "model.pt")
    assert jobs.launch(2, work) == [saved["weight"].tolist()] * 2


class WholeLinear(torch.nn.Linear):
    parallel_mode = None


def test_a_layer_that_is_marked_as_cut_but_is_not_parallel_is_whole(monkeypatch, tmp_path):
    def init(self, *args, real=gpt.Block.__init__):
        real(self, *args)
        self.side = WholeLinear(4, 4).requires_grad_(False)
        torch.nn.init.constant_(self.side.weight, torch.initial_seed())
        torch.nn.init.zeros_(self.side.bias)
        vars(self.side.weight).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)

    def load(engine):
        unickpt.load(engine, tmp_path, rules=TP1.rules)
        return getattr(engine.module, "2").side.weight.tolist()

    monkeypatch.setattr(gpt.Block, "__init__", init)
    monkeypatch.setattr(jobs.snapshot, "take", lambda *_: jobs.snapshot.Snapshot())
    jobs.uninterrupted(TP1, tmp_path)
    assert jobs.resumed(TP1.but(tp=2), load).results == [[[1.0] * 4] * 4] * 2


@pytest.fixture
def with_te_state(monkeypatch):
    def patch(state):
        monkeypatch.setattr(gpt.Linear, "__module__", "transformer_engine.pytorch.module.linear")
        monkeypatch.setattr(gpt.Linear, "get_extra_state", lambda self: state)
        monkeypatch.setattr(gpt.Linear, "set_extra_state", lambda self, state: vars(self).update(fp8=state))
        monkeypatch.setattr(jobs.snapshot, "take", lambda *_: jobs.snapshot.Snapshot())

    return patch


@pytest.mark.parametrize("encoding", ["blob", "BytesIO"])
def test_a_transformer_engine_that_wants_an_opt_in_is_noticed_first(encoding, with_te_state, tmp_path, monkeypatch):
    variable = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"
    with_te_state(fp8.encode(fp8.state(0), encoding))
    jobs.uninterrupted(TP1, tmp_path)
    for version, has_check in {"2.16.0": False, "2.16.1": True, "2.17.0+abc": False, "2.18.0": True}.items():
        monkeypatch.setitem(sys.modules, "transformer_engine", types.SimpleNamespace(__version__=version))
        assert variable in refused(TP1, tmp_path, unickpt.UnsafeCheckpointError) if has_check else loaded(TP1, tmp_path)
    monkeypatch.setenv(variable, "1")
    loaded(TP1, tmp_path)


def test_positions_in_a_process_wide_buffer_do_not_move_to_other_stages(with_te_state, tmp_path):
    def load(engine):
        unickpt.load(engine, tmp_path)
        state = next(module.fp8 for module in engine.module.modules() if hasattr(module, "fp8"))
        return len(state["global_fp8_buffer"]), sorted(state["extra_fp8_variables"])

    position = "global_fp8_buffer_pos_fwd"
    with_te_state(fp8.state(0) | {"global_fp8_buffer": {"fwd": [torch.ones(3)]}, "extra_fp8_variables": {position: 0}})
    jobs.uninterrupted(TP1, tmp_path)
    assert jobs.resumed(TP1.but(dp=2), load).results == [(1, [position])] * 2
    assert jobs.resumed(TP1.but(pp=2), load).results == [(0, [])] * 2
    for layout, length in [({"dp": 2}, 1), ({"pp": 2, "pp_cuts": [4]}, 0)]:
        output = unickpt.reshape(tmp_path, tmp_path / f"{length}/step", **layout)
        layers = [torch.load(path) for path in Path(output).glob("layer_*")]
        states = [state for layer in layers for name, state in layer.items() if name.endswith("_extra_state")]
        assert {len(state[key]) for state in states for key in ("global_fp8_buffer", "extra_fp8_variables")} == {length}
        assert any("global_fp8_buffer is emptied" in note for note in output.notes) == (length == 0)


def test_a_state_that_needs_its_positions_is_reset_on_other_stages_only_on_request(with_te_state, tmp_path):
    def load(engine):
        unickpt.load(engine, tmp_path, strict=False)
        state = next(module.fp8 for module in engine.module.modules() if hasattr(module, "fp8"))
        return state and list(state[4])

    state = fp8.encode(fp8.state(0), "list")
    state[4]["FWD_AMAX_1"] = [torch.ones(3)]
    with_te_state(state)
    jobs.uninterrupted(TP1, tmp_path)
    assert attempt(TP1.but(dp=2), load)[0].result == ["FWD_AMAX_1"]
    first, second = attempt(TP1.but(pp=2), load)
    assert (first.error, first.result, second.result) == (None, None, None) and "scales are reset" in first.log
    assert "Resume with PP1" in refused(TP1.but(pp=2), tmp_path, unickpt.ModelMismatchError)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="holds only for PP1.*--extra-state drop"):
        unickpt.reshape(tmp_path, tmp_path / "new/step", pp=2, pp_cuts=[4])
    account = unickpt.reshape(tmp_path, tmp_path / "new/step", pp=2, pp_cuts=[4], extra_state="drop").account
    assert ("extra state", "asked") in [(entry.item, entry.reason) for entry in account]
    with pytest.raises(unickpt.UsageError, match="cannot do without its global_fp8_buffer"):
        unickpt.convert(tmp_path, extra_state="compact")


def megatron_args(**more):
    return argparse.Namespace(tensor_model_parallel_size=1, padded_vocab_size=53, num_attention_heads=1, **more)


def pretend_megatron(monkeypatch, **args):
    fresh = types.SimpleNamespace(get_rng_state=lambda: [f"new {rank}" for rank in range(dist.get_world_size())])
    monkeypatch.setitem(sys.modules, "megatron.global_vars", types.SimpleNamespace(_GLOBAL_ARGS=megatron_args(**args)))
    monkeypatch.setitem(sys.modules, "megatron.checkpointing", fresh)


@pytest.fixture(scope="module")
def by_megatron(tmp_path_factory):
    state = {"args": megatron_args(), "rng_state": ["old 0", "old 1"]}
    return jobs.uninterrupted(Job(), tmp_path_factory.mktemp("megatron"), lambda: state).folder


@pytest.mark.parametrize("is_per_rank", [False, True])
def test_megatron_gets_a_random_state_for_each_new_dp_rank(is_per_rank, by_megatron, monkeypatch):
    pretend_megatron(monkeypatch, data_parallel_random_init=is_per_rank)
    assert loaded(Job(dp=3), by_megatron).result[1]["rng_state"] == ["old 0", "old 1", *["new 2"] * is_per_rank]


def test_a_megatron_with_the_other_qkv_order_is_refused(by_megatron, monkeypatch):
    pretend_megatron(monkeypatch, ds_sequence_parallel_fpdt=False)
    assert "query_key_value" in refused(Job(), by_megatron, unickpt.ModelMismatchError)


def test_megatrons_arguments_place_what_the_checkpoint_does_not(tmp_path, monkeypatch):
    """A gated MLP from a plain state dict: each TP rank needs its half of both blocks."""

    class Gated(gpt.Block):
        def __init__(self, *args):
            super().__init__(*args)
            self.dense_h_to_4h = torch.nn.Linear(1, 8 // self.up.tp.size, bias=False).requires_grad_(False)

    def load(engine):
        unickpt.load(engine, tmp_path / "model.pt", load_module_only=True, load_module_strict=False)
        return getattr(engine.module, "2").dense_h_to_4h.weight.flatten().tolist()

    torch.save({"2.dense_h_to_4h.weight": torch.arange(8.0)[:, None]}, tmp_path / "model.pt")
    monkeypatch.setattr(jobs.models, "build", lambda job, seed: gpt.build(gpt.Sizes(), job.tp, job.pp, seed, Gated))
    monkeypatch.setattr(jobs.snapshot, "take", lambda *_: jobs.snapshot.Snapshot())
    pretend_megatron(monkeypatch, swiglu=True)
    assert [outcome.result for outcome in attempt(TP1.but(tp=2), load)] == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_the_rotary_buffer_that_megatron_never_saves_stays_as_built(by_megatron, monkeypatch):
    def build(job, seed, real=jobs.models.build):
        model = real(job, seed)
        model.language_model = torch.nn.ModuleDict({"rotary_pos_emb": torch.nn.Module()})
        model.language_model.rotary_pos_emb.register_buffer("inv_freq", torch.tensor([1.0, 0.5]))
        return model

    monkeypatch.setattr(jobs.models, "build", build)
    outcome = loaded(Job(dp=1), by_megatron)
    np.testing.assert_array_equal(outcome.after.working["language_model.rotary_pos_emb.inv_freq"], [1.0, 0.5])
