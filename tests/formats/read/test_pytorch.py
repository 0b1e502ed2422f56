"""State dicts as people save them, wrappers, and damage to PyTorch's formats."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import unickpt
from tests.support.paths import sample
from unickpt import DamagedCheckpointError, UnsupportedCheckpointError
from unickpt.core.geometry import Box
from unickpt.core.view import Piece
from unickpt.formats.pytorch.read.state_dict import join_pieces

DCP = "dcp-torchao-delayed-dp2"


@pytest.fixture
def trained():
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"model": torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))})
    optimizer = torch.optim.NAdam(model.named_parameters())
    model["model"](torch.randn(5, 3)).pow(3).sum().backward()
    optimizer.step()
    return model, optimizer


def assert_holds(path, model, optimizer=None):
    checkpoint = unickpt.open(path)
    assert set(checkpoint) == set(model.state_dict())
    for name, tensor in model.state_dict().items():
        np.testing.assert_array_equal(checkpoint.read(name), tensor.numpy(), strict=True)
    for name, parameter in model.named_parameters() if optimizer else ():
        assert checkpoint.info(name).states == ("fp32", "exp_avg", "exp_avg_sq")
        for state, values in optimizer.state[parameter].items():
            np.testing.assert_array_equal(checkpoint.read(name, state), values.numpy())
    return checkpoint


def test_a_bare_state_dict_keeps_a_name_that_begins_with_model(trained, tmp_path):
    torch.save(trained[0].state_dict(), tmp_path / "weights")
    save_file(trained[0].state_dict(), tmp_path / "any.safetensors")
    for path in (tmp_path / "weights", tmp_path / "any.safetensors", tmp_path):
        assert_holds(path, trained[0])


@pytest.mark.parametrize("keys", [("model", "optimizer"), ("state_dict", "opt"), ("net", "adam")])
def test_a_training_checkpoint_is_sorted_into_model_optimizer_and_client_state(keys, trained, tmp_path):
    rest = {"epoch": 3, "rng": torch.arange(500), "best": {"loss": 0.5}}
    torch.save(dict(zip(keys, (part.state_dict() for part in trained), strict=True)) | rest, tmp_path / "run.pt")
    for path in (tmp_path / "run.pt", unickpt.convert(tmp_path / "run.pt", to="universal")):
        client = assert_holds(path, *trained).client_state
        assert (client.keys(), client["best"], client["rng"][-1]) == (rest.keys(), rest["best"], 499)


def test_an_optimizer_that_may_be_another_models_is_not_guessed_at(trained, tmp_path):
    state = trained[1].state_dict()
    del state["param_groups"][0]["param_names"]
    torch.save({"model": trained[0].state_dict(), "optimizer": state, "other": state}, tmp_path / "run.pt")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="by position.*--weights-only"):
        unickpt.convert(tmp_path / "run.pt", to="dcp")
    checkpoint = assert_holds(tmp_path / "run.pt", trained[0])
    assert checkpoint.info("model.0.weight").states == ("fp32",)
    assert np.array_equal(checkpoint.client_state["optimizer"]["state"][0]["exp_avg"], state["state"][0]["exp_avg"])
    assert "by position" in unickpt.open(tmp_path / "run.pt").warnings[0]


@pytest.mark.parametrize("nesting", ["app", "flat optimizer", "model at the top", "accelerate"])
def test_the_ways_in_which_jobs_nest_a_dcp(nesting, trained, tmp_path):
    is_flat = nesting in ("flat optimizer", "model at the top")
    model, optimizer = get_state_dict(*trained, options=StateDictOptions(flatten_optimizer_state_dict=is_flat))
    folders = {
        "app": {".": {"app": {"model": model, "optim": optimizer}}},
        "flat optimizer": {".": {"model": model, "optimizer": optimizer, "train_state": {"step": torch.tensor(1)}}},
        "model at the top": {".": model | {"optimizer": optimizer}},
        "accelerate": {"pytorch_model_fsdp_0": {"model": model}, "optimizer_0": {"optimizer": optimizer}},
    }
    for folder, state in folders[nesting].items():
        dcp.save(state, checkpoint_id=tmp_path / folder, no_dist=True)
    (group,) = assert_holds(tmp_path, *trained).param_groups
    assert (group["lr"], group["params"]) == (2e-3, [name for name, _ in trained[0].named_parameters()])


def test_a_transposed_chunk_is_read_by_its_strides(tmp_path):
    weight = torch.arange(6.0).view(2, 3).T
    dcp.save({"model": {"weight": weight}}, checkpoint_id=tmp_path, no_dist=True)
    np.testing.assert_array_equal(unickpt.open(tmp_path).read("weight"), weight)


def test_tensors_saved_from_a_gpu_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    dcp.save({"model": {"weight": torch.ones(4)}}, checkpoint_id=tmp_path, no_dist=True)
    assert b"cuda:3" in next(tmp_path.glob("*.distcp")).read_bytes()
    assert unickpt.open(tmp_path).read("weight").tolist() == [1] * 4


class Wrapper(torch.Tensor):
    def __new__(cls, **attributes):
        return torch.Tensor._make_wrapper_subclass(cls, (2, 3), dtype=torch.float32)

    def __init__(self, **attributes):
        vars(self).update(attributes)

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


VALUES = torch.arange(6.0).view(2, 3)


@pytest.mark.parametrize(
    "attributes", [{"inner": VALUES, "config": (1, 2)}, {"_scale": torch.ones(1), "_tensor": VALUES}]
)
def test_a_wrapper_around_one_exact_tensor_is_unwrapped(attributes, tmp_path):
    torch.save({"weight": Wrapper(**attributes)}, tmp_path / "model.pt")
    np.testing.assert_array_equal(unickpt.open(tmp_path).read("weight"), VALUES)


@pytest.mark.parametrize("data", [VALUES.to(torch.float8_e4m3fn), VALUES.to(torch.int8), VALUES])
def test_a_wrapper_around_scaled_data_is_refused_by_name(data, tmp_path):
    torch.save({"bias": VALUES, "weight": Wrapper(_data=data, _scale=torch.ones(1))}, tmp_path / "model.pt")
    with pytest.raises(UnsupportedCheckpointError, match="weight is a .*Wrapper"):
        unickpt.convert(tmp_path / "model.pt", tmp_path / "out")


def test_a_deepspeed_checkpoint_wins_over_the_weights_beside_it(copy):
    folder = copy("ds0.20-zero1-bf16-dp11")
    save_file({"weight": VALUES}, folder / "model.safetensors")
    assert unickpt.open(folder).layout.dp == 11
    assert unickpt.open(folder / "model.safetensors").names == ["weight"]
    with pytest.raises(UnsupportedCheckpointError, match="Give the folder"):
        unickpt.open(next(folder.glob("*/mp_rank_00_model_states.pt")))


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def flip_weight(folder):
    data = bytearray((folder / "__1_0.distcp").read_bytes())
    data[data.index(unickpt.open(folder).read("embed.weight")[-1].tobytes())] ^= 1
    (folder / "__1_0.distcp").write_bytes(data)


def chunks(metadata):
    return metadata.state_dict_metadata["model.embed.weight"].chunks


DAMAGE = {
    "a flipped bit": (DCP, flip_weight, "__1_0.distcp.*CRC-32"),
    "no metadata": (DCP, lambda folder: (folder / ".metadata").unlink(), ".metadata: is missing"),
    "no data file": (DCP, lambda folder: (folder / "__1_0.distcp").unlink(), "__1_0.distcp: is missing"),
    "copied over": (DCP, lambda folder: shutil.copy(folder / "__1_0.distcp", folder / "__0_0.distcp"), "__0_0.distcp"),
    "truncated": (DCP, lambda folder: (folder / "__1_0.distcp").write_bytes(b"PK"), "__1_0.distcp: has 2 bytes"),
    "a lost chunk": (DCP, lambda folder: edit_metadata(folder, lambda m: chunks(m).pop()), "has only"),
    "a chunk twice": (DCP, lambda folder: edit_metadata(folder, lambda m: chunks(m).append(chunks(m)[0])), "overlap"),
    "a way out": (
        DCP,
        lambda folder: edit_metadata(
            folder, lambda m: vars(next(iter(m.storage_data.values()))).update(relative_path="../x")
        ),
        "leads out",
    ),
    "the last rank": ("olmo-local-dp3", lambda folder: (folder / "model" / "rank2.pt").unlink(), "rank2.pt"),
    "another rank's": (
        "olmo-local-dp3",
        lambda folder: shutil.copy(folder / "train" / "rank1.pt", folder / "train" / "rank2.pt"),
        "rank2.pt: was saved as",
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_leaves_no_output(kind, copy, tmp_path):
    case, damage, message = DAMAGE[kind]
    damage(folder := copy(sample(case)))
    with pytest.raises(DamagedCheckpointError, match=message):
        unickpt.convert(folder, tmp_path / "out" / "tag", to="universal")
    assert not (tmp_path / "out").exists() and not unickpt.verify(folder).ok


@pytest.mark.parametrize("has_index", [True, False])
def test_sharded_safetensors_have_to_be_complete(has_index, tmp_path):
    owners = {f"w{at}": f"model-{at:05}-of-00003.safetensors" for at in (1, 2, 3)}
    for name, file in owners.items():
        save_file({name: VALUES}, tmp_path / file)
    if has_index:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": owners}))
    assert unickpt.open(tmp_path).names == list(owners)
    last = tmp_path / owners["w3"]
    last.write_bytes(last.read_bytes()[:-1])
    assert "its header lists" in unickpt.verify(tmp_path).problems[0]
    last.unlink()
    assert f"{last}: is missing" in unickpt.verify(tmp_path).problems[0]


def stepped(seed, inputs=3):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(inputs, 4), torch.nn.Linear(4, 4))
    model(torch.randn(5, inputs)).pow(3).sum().backward()
    return model


def adam(parameters):
    optimizer = torch.optim.Adam(parameters)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("container", [list, lambda states: dict(zip("ab", states, strict=True))])
def test_two_optimizers_of_one_model_keep_their_own_numbers(container, tmp_path):
    model = stepped(0)
    first, second = (adam(list(model.named_parameters())[at::2]) for at in (0, 1))
    optimizers = container([first.state_dict(), second.state_dict()])
    torch.save({"model": model.state_dict(), "optimizers": optimizers}, tmp_path / "run.pt")
    first.state |= second.state
    assert len(assert_holds(tmp_path / "run.pt", model, first).param_groups) == 2


def test_another_models_optimizer_is_not_taken_for_this_ones(tmp_path):
    models = {"generator": stepped(0, 5), "critic": stepped(1)}
    state = {name: model.state_dict() for name, model in models.items()}
    state["optimizers"] = [adam(model.named_parameters()).state_dict() for model in models.values()]
    torch.save(state, tmp_path / "run.pt")
    checkpoint = assert_holds(tmp_path / "run.pt", models["generator"])
    assert checkpoint.info("1.weight").states == ("fp32",) and "leave out critic" in checkpoint.warnings[0]
    assert [len(each["state"]) for each in checkpoint.client_state["optimizers"]] == [4, 4]
    assert isinstance(checkpoint.client_state["optimizers"], list)


@pytest.mark.parametrize("nest", [lambda a, b: {"copy": {"model": a}, "model": b}, lambda a, b: {"G_ema": a, "G": b}])
def test_an_average_of_the_weights_is_not_the_model(nest, tmp_path):
    torch.save(nest(stepped(1).state_dict(), stepped(0).state_dict()), tmp_path / "run.pt")
    assert_holds(tmp_path / "run.pt", stepped(0))


def test_names_lose_their_wrappers_and_nothing_else(tmp_path):
    torch.save({"_orig_mod.option_head.state.weight": VALUES, "a.weight": -VALUES}, tmp_path / "model.pt")
    assert unickpt.open(tmp_path).names == ["option_head.state.weight", "a.weight"]
    torch.save({"_orig_mod.weight": VALUES, "weight": -VALUES}, tmp_path / "model.pt")
    with pytest.raises(DamagedCheckpointError, match="name the same tensor"):
        unickpt.open(tmp_path)


def test_a_state_that_is_none_for_one_parameter_stays_element_wise_for_the_others(tmp_path):
    states = {"a": {"momentum_buffer": None}, "b": {"momentum_buffer": VALUES + 1}}
    optimizer = {"state": states, "param_groups": [{"lr": 0.1, "params": ["a", "b"]}]}
    torch.save({"model": {"a": VALUES, "b": -VALUES}, "optim": optimizer}, tmp_path / "run.pt")
    np.testing.assert_array_equal(unickpt.open(tmp_path / "run.pt").read("b", "momentum_buffer"), VALUES + 1)


def test_a_tie_in_a_dcp_is_found_under_sgd_and_survives_exclude_frozen(tmp_path):
    optimizer = {"state": {"emb.weight": {"momentum_buffer": -VALUES}}, "param_groups": [{"params": ["emb.weight"]}]}
    model = {"emb.weight": VALUES, "head.weight": VALUES.clone(), "frozen.weight": VALUES + 1}
    dcp.save({"model": model, "optim": optimizer}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    unickpt.convert(tmp_path / "dcp", tmp_path / "out.pt", to="torch", exclude_frozen=True)
    exported = torch.load(tmp_path / "out.pt")
    assert exported.keys() == {"emb.weight", "head.weight"} and exported["head.weight"] is exported["emb.weight"]


def test_flat_parameters_do_not_pass_for_weights(tmp_path):
    torch.save({"layer._flat_param": VALUES.flatten()}, tmp_path / "model.pt")
    with pytest.raises(UnsupportedCheckpointError, match="LOCAL_STATE_DICT"):
        unickpt.open(tmp_path)


def test_our_aliases_do_not_apply_to_a_file_that_another_program_rewrote(tmp_path):
    save_file({"a": VALUES, "b": -VALUES}, tmp_path / "model.safetensors", {"unickpt.aliases": '{"b": "a"}'})
    np.testing.assert_array_equal(unickpt.open(tmp_path).read("b"), -VALUES)


def test_a_part_with_too_few_dimensions_is_damage():
    with pytest.raises(DamagedCheckpointError, match="outside its shape"):
        join_pieces("folder", "weight", (4, 3), "float32", [Piece(Box((0,), (2, 3)), ())])


def test_a_models_own_tensor_is_never_taken_for_optimizer_state(tmp_path):
    torch.save({"model": {"weight": VALUES, "optim.state.0.exp_avg": -VALUES}}, tmp_path / "run.pt")
    assert unickpt.open(tmp_path / "run.pt").names == ["weight", "optim.state.0.exp_avg"]
