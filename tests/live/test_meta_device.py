"""`unickpt.load` takes a model on the meta device as it is."""

import numpy as np
import pytest
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import unickpt
from tools.ranks import launch, torch

nn = torch.nn
SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
CLASSES = [transformers.LlamaForCausalLM, transformers.GemmaForCausalLM]  # Gemma scales its embedding by a buffer


def build(kind, device):
    with torch.device(device):
        config = kind.config_class(**SIZES, num_key_value_heads=2, tie_word_embeddings=True, initializer_range=0.2)
        return kind(config)


def train(model, optimizer):
    """The logits before each of two steps."""
    tokens, logits = torch.arange(12)[None], []
    for _ in range(2):
        (output := model(tokens, labels=tokens)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        logits.append(output.logits.detach().numpy())
    return logits


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("world_size", [1, 3])
def test_a_tied_model_with_unsaved_buffers_continues_as_the_run(kind, world_size, tmp_path):
    def save():
        model = build(kind, "cpu")
        train(model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.01))
        torch.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), tmp_path / "run.pt")
        return train(model, optimizer)

    def resume():
        model = build(kind, "meta")
        if world_size > 1:
            mesh = init_device_mesh("cpu", (world_size,))
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=mesh)
        unickpt.load(model, tmp_path, optimizer=(optimizer := torch.optim.AdamW(model.parameters())))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        return train(model, optimizer)

    expected = launch(1, save, join=False)[0]
    np.testing.assert_allclose(launch(world_size, resume, join=world_size > 1)[0], expected, atol=2e-5)


class WithTable(nn.Linear):
    def __init__(self, fill):
        self.fill = None
        super().__init__(3, 3)
        self.register_buffer("table", torch.empty(3), persistent=False)
        self.fill = fill
        self.reset_parameters()

    def reset_parameters(self):
        super().reset_parameters()
        if self.fill:
            self.fill(self.table)


@pytest.fixture
def saved(tmp_path):
    torch.save(nn.Linear(3, 3).state_dict(), path := tmp_path / "model.pt")
    return path


def test_reset_parameters_computes_a_buffer(saved):
    with torch.device("meta"):
        model = WithTable(lambda table: table.copy_(torch.arange(3)))
    unickpt.load(model, saved)
    assert model.table.tolist() == [0, 1, 2] and torch.equal(model.weight, torch.load(saved)["weight"])


@pytest.mark.parametrize("fill", [None, torch.Tensor.normal_, lambda table: table[:2].zero_()])
def test_a_buffer_that_nothing_computes_the_same_way_twice_is_refused(fill, saved):
    with torch.device("meta"):
        model = WithTable(fill)
    with pytest.raises(unickpt.UnsupportedEngineError, match="No checkpoint holds table"):
        unickpt.load(model, saved)
    assert model.weight.is_meta


def test_a_parameter_that_the_checkpoint_lacks_gets_no_uninitialised_memory(saved):
    model = nn.Linear(3, 3, device="meta")
    model.gain = nn.Parameter(torch.ones(3, device="meta"))
    with pytest.raises(unickpt.ModelMismatchError, match=r"(?s)Nothing gives values to.*gain"):
        unickpt.load(model, saved, load_module_strict=False)
    assert model.weight.is_meta


def test_a_meta_tensor_in_a_list_is_refused(saved):
    model = nn.Linear(3, 3, device="meta")
    model.tables = [torch.ones(3, device="meta")]
    with pytest.raises(unickpt.UnsupportedEngineError, match="No checkpoint holds tables"):
        unickpt.load(model, saved)
