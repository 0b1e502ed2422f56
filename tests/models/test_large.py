"""Matrices that take several blocks to transpose, and a model that people use."""

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoTokenizer

import unickpt
from tests.support import hub, megatron_files
from tools.ranks import torch
from unickpt.transfer import reader, transposing


@pytest.mark.parametrize("worth_skipping", [64, 1 << 20], ids=["reads each row's part", "reads whole rows"])
def test_a_transposed_matrix_in_many_blocks(worth_skipping, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 4 * 50_000)
    monkeypatch.setattr(transposing, "_TILE_COLUMNS", 20)
    monkeypatch.setattr(transposing, "_WORTH_SKIPPING", worth_skipping)
    model = hub.build("gpt2", n_embd=400, n_layer=1)
    model.config.save_pretrained(source := tmp_path / "source")
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    unickpt.reshape(source, tmp_path / "there/step", names="megatron", qkv="blocks", tp=4, padded_vocab_size=112)

    ranks = [megatron_files.load(path)["module"] for path in sorted((tmp_path / "there/step").glob("mp_rank_*"))]
    mlp = model.transformer.h[0].mlp
    for name, dim, expected in (("dense_h_to_4h", 0, mlp.c_fc.weight), ("dense_4h_to_h", 1, mlp.c_proj.weight)):
        parts = [rank["language_model"]["encoder"][f"layers.0.mlp.{name}.weight"] for rank in ranks]
        assert torch.cat(parts, dim).equal(expected.T)
    unickpt.convert(tmp_path / "there", tmp_path / "back", to="hf")
    torch.testing.assert_close(hub.load(tmp_path / "back").state_dict(), model.state_dict(), rtol=0, atol=0)

    data = bytearray((source / "pytorch_model.bin").read_bytes())
    data[data.index(mlp.c_fc.weight[200].detach().numpy().tobytes()) + 4000] ^= 1
    (source / "pytorch_model.bin").write_bytes(data)
    with pytest.raises(unickpt.DamagedCheckpointError, match="CRC-32"):
        unickpt.reshape(source, tmp_path / "again/step", names="megatron", qkv="blocks", tp=4, padded_vocab_size=112)


def test_a_pretrained_model_there_and_back(tmp_path):
    wanted = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    source = snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)
    unickpt.reshape(source, tmp_path / "there/step", names="megatron-pipeline", qkv="blocks", tp=4, pp=2)
    unickpt.convert(tmp_path / "there", tmp_path / "back", to="hf", base=source)

    def loss(folder):
        tokens = AutoTokenizer.from_pretrained(folder)("The capital of France is Paris.", return_tensors="pt").input_ids
        return hub.load(folder)(tokens, labels=tokens).loss.item()

    assert loss(tmp_path / "back") == loss(source) < 6
    original = load_file(f"{source}/model.safetensors")
    assert all(each.equal(original[name]) for name, each in load_file(tmp_path / "back/model.safetensors").items())
