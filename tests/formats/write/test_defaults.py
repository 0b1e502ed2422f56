"""With no flag, an output is right for its consumer, or it is refused."""

import importlib.metadata
from functools import partial
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

import unickpt
from tests.support.files import digests
from tests.support.paths import sample
from tools.ranks import torch

PLAIN = sample("ds0.20-zero1-bf16-dp11")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("ds0.20-zero2-bf16-dp3-frozen-tied", "frozen parameters"),
        ("ds0.20-moe-zero2-bf16-ep2-dp2", "experts"),
        ("ds0.20-zero2-bf16-dp3-roundrobin", "round_robin_gradients"),
        ("ds0.20-zero3-bf16-dp3-extrastate", "extra state"),
    ],
)
def test_what_deepspeeds_loader_resumes_wrongly_is_converted_only_on_request(name, cause, cli, tmp_path):
    status, _, error = cli("convert", sample(name), tmp_path / "default/step")
    assert status == 2 and cause in error and "unickpt reshape" in error and "unickpt.run" in error
    assert not list(tmp_path.iterdir())
    assert cli("convert", sample(name), tmp_path / "asked/step", "--to", "universal")[0] == 0
    assert cli("--input_folder", sample(name), "--output_folder", tmp_path / "stock/step")[0] == 0


@pytest.mark.parametrize(("installed", "release"), [("0.20.3", "0.20.3"), ("0.21.0+abc", "0.20.4"), (None, "0.20.4")])
def test_a_universal_folder_is_for_the_installed_deepspeed_or_the_newest(installed, release, tmp_path, monkeypatch):
    found = [SimpleNamespace(version=installed)] if installed else []
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: found)
    unickpt.convert(PLAIN, tmp_path / "default/step")
    unickpt.convert(PLAIN, tmp_path / "asked/step", for_deepspeed=release)
    assert digests(tmp_path / "default") == digests(tmp_path / "asked")
    assert any((tmp_path / "default/step").glob("zero_pp_rank_*")) == (release == "0.20.3")


@pytest.mark.parametrize("to", ["safetensors", "torch", "dcp"])
@pytest.mark.parametrize(("dtype", "large"), [("fp16", 65520.0), ("fp16", -7e4), ("bf16", 3.4e38)])
def test_a_type_that_makes_a_finite_value_infinite_is_refused(to, dtype, large, tmp_path):
    (values := torch.ones(3000, 1000))[-1, -1] = large
    save_file({"weight": values}, tmp_path / "large.safetensors")
    with pytest.raises(unickpt.UsageError, match="large.safetensors: weight holds .* infinite"):
        unickpt.convert(tmp_path / "large.safetensors", tmp_path / "out", to=to, dtype=dtype)
    assert not (tmp_path / "out").exists()


def test_infinity_that_was_saved_and_the_largest_finite_value_are_kept(tmp_path):
    values = torch.tensor([65519.0, -torch.inf, torch.inf, torch.nan])
    save_file({"mask": values}, tmp_path / "mask.safetensors")
    unickpt.convert(tmp_path / "mask.safetensors", tmp_path / "out", to="safetensors", dtype="fp16")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors")["mask"], values.half(), equal_nan=True)


def test_force_works_once_the_files_of_others_are_moved_out(tmp_path):
    convert = partial(unickpt.convert, PLAIN, tmp_path / "out", to="safetensors", force=True)
    convert()
    (tmp_path / "out/evals").mkdir()
    (result := tmp_path / "out/evals/result.json").write_text("{}")
    with pytest.raises(unickpt.OutputError, match="evals/result.json"):
        convert()
    result.unlink()
    assert convert().bytes_written
