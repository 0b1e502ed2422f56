"""Models as their publishers uploaded them. UNICKPT_PUBLISHED=all downloads more of them, about 7 GB."""

import copy
import os

import pytest
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import safe_open

import unickpt
from tests.hub import tiny
from tools.ranks import launch, torch

MODELS = ["distilbert/distilgpt2", "google-t5/t5-small", "FacebookAI/roberta-base"]
if os.environ.get("UNICKPT_PUBLISHED") == "all":
    MODELS += """openai-community/gpt2 google/flan-t5-small distilbert/distilbert-base-uncased dslim/bert-base-NER
        google-bert/bert-base-uncased facebook/bart-large-mnli microsoft/resnet-50 google/vit-base-patch16-224
        facebook/dinov2-small openai/whisper-tiny facebook/wav2vec2-base-960h
        sentence-transformers/all-MiniLM-L6-v2""".split()


def download(name):
    try:
        return snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except LocalEntryNotFoundError:
        pytest.skip("the Hub cannot be reached")


def find_class(folder):
    return getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])


def list_names(folder):
    with safe_open(f"{folder}/model.safetensors", "pt") as file:
        return set(file.keys())


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_as_from_pretrained_loads_it_and_exports_under_its_own_names(name, tmp_path):
    kind = find_class(folder := download(name))
    expected, report = kind.from_pretrained(folder, output_loading_info=True)
    model = copy.deepcopy(expected)  # from_pretrained may have untied it
    for parameter in model.parameters():
        parameter.data.fill_(0.5)
    if undeclared := report["unexpected_keys"] | report["missing_keys"]:
        with pytest.raises(unickpt.ModelMismatchError, match=min(undeclared).rpartition(".")[0]):
            unickpt.load(model, folder)
    unickpt.load(model, folder, load_module_strict=not undeclared)
    loaded = {key: each for key, each in expected.state_dict().items() if key not in report["missing_keys"]}
    assert all(model.state_dict()[key].equal(each) for key, each in loaded.items())
    torch.save(model.state_dict(), tmp_path / "model.pt")
    unickpt.convert(tmp_path / "model.pt", tmp_path / "out", to="hf", base=folder)
    torch.testing.assert_close(kind.from_pretrained(tmp_path / "out").state_dict(), model.state_dict(), rtol=0, atol=0)
    assert kind is transformers.GPT2LMHeadModel or list_names(tmp_path / "out") - report["missing_keys"] == list_names(
        folder
    )


def test_a_published_model_is_fine_tuned_across_a_change_of_world_size(tmp_path):
    folder = download("google-t5/t5-small")

    def train(output, resume=None):
        os.environ["ACCELERATE_USE_CPU"] = "true"
        unickpt.install()
        torch.manual_seed(bool(resume))
        model = transformers.T5ForConditionalGeneration(transformers.AutoConfig.from_pretrained(folder, dropout_rate=0))
        if not resume:
            unickpt.load(model, folder)
        settings = {"max_steps": 3, "per_device_train_batch_size": 1, "optim": "adamw_torch"}
        settings |= {
            "use_cpu": True,
            "ddp_backend": "gloo",
            "report_to": [],
            "disable_tqdm": True,
            "adam_epsilon": 1e-4,
        }
        settings |= {"save_strategy": "no" if resume else "steps", "save_steps": 2}
        data = [{"input_ids": torch.arange(8) * row + 5, "labels": torch.arange(4) + row} for row in range(1, 7)]
        arguments = transformers.TrainingArguments(tmp_path / output, **settings)
        transformers.Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=resume)
        return tiny.compute_outputs(model.eval().get_encoder()).numpy()

    expected = launch(2, lambda: train("old"), join=False)[0]
    found = launch(1, lambda: train("new", str(tmp_path / "old/checkpoint-2")), join=False)[0]
    assert found == pytest.approx(expected, abs=1e-5)
