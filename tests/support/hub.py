"""Tiny transformers models in which no weight has a neutral value, and their logits."""

import json
from functools import partial

import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.paths import DATA
from tools.ranks import deepspeed, torch

VOCABULARY = 101
TOKENS = torch.arange(32).reshape(2, 16) * 7 % VOCABULARY
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 16, "pad_token_id": None}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_OWN = {
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 2},
    "gpt_neox": {key: value for key, value in _SIZES.items() if key != "num_key_value_heads"},
    "mixtral": _SIZES | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "minimax": _SIZES | {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 4},
    "qwen2_moe": _SIZES | _EXPERTS | {"shared_expert_intermediate_size": 12},
    "qwen3_moe": _SIZES | _EXPERTS,
    "olmoe": _SIZES | {"num_experts": 3, "num_experts_per_tok": 2},
    "qwen3_next": _SIZES | _EXPERTS | {"shared_expert_intermediate_size": 12, "head_dim": 8, "num_hidden_layers": 4},
    **dict.fromkeys(
        ("glm4_moe", "deepseek_v2", "deepseek_v3"),
        _SIZES
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
        | {"n_group": 1, "topk_group": 1, "num_key_value_heads": 8, "q_lora_rank": 8, "kv_lora_rank": 8},
    ),
}
transformers.logging.disable_progress_bar()


def build(kind, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_OWN.get(kind, _SIZES) | changes)
    return randomised(AutoModelForCausalLM.from_config(config))


def randomised(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.normal_(float(parameter.dim() == 1 and name.endswith("weight")), 0.2)
    return model.eval()


def saved(folder, kind, **changes):
    build(kind, **changes).save_pretrained(folder)
    return folder


def logits(model, tokens=TOKENS):
    was_training = model.training
    model.eval()
    with torch.no_grad():
        found = model(tokens).logits
    model.train(was_training)
    return found


def load(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info[key] for key in ("missing_keys", "unexpected_keys", "mismatched_keys")), info
    return model


def assert_computes(folder, expected, tolerance=1e-4):
    torch.testing.assert_close(logits(load(folder)), expected, atol=tolerance, rtol=0)


def engine(model, stage, scheduler=None, kind=torch.optim.AdamW, settings=(), **zero):
    """With the groups that a Trainer builds."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    both = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": 0.01},
        {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = kind(both, lr=3e-3)
    zero |= {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "gradient_clipping": 0.0} | dict(settings)
    schedule = (scheduler or partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)))(
        optimizer
    )
    return deepspeed.initialize(model=model.train(), optimizer=optimizer, lr_scheduler=schedule, config=config)[0]


def train(engine, steps=2):
    """Every rank gets the same batch. Returns the losses."""
    losses = []
    for _ in range(steps):
        tokens = (TOKENS + engine.global_steps) % VOCABULARY
        engine.backward(loss := engine(tokens, labels=tokens).loss)
        engine.step()
        losses.append(loss.item())
    return losses


def edit_config(folder, name="config.json", **changes):
    """None removes a key."""
    config = json.loads((folder / name).read_text()) | changes
    (folder / name).write_text(json.dumps({k: v for k, v in config.items() if changes.get(k, True) is not None}))


class Case:
    """A real Megatron checkpoint, with the logits of the live model that saved it."""

    def __init__(self, name):
        self.name, self.checkpoint = name, DATA / "logits" / name / "ckpt"
        self.facts = json.loads((DATA / "logits" / name / "case.json").read_text())
        self.truth = load_file(DATA / "logits" / name / "logits.safetensors")

    def base(self, folder, **changes):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.facts["config"]))
        edit_config(folder, **changes)
        return folder

    def model(self, seed=5, **changes):
        """As a transformers job would build it."""
        torch.manual_seed(seed)
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(**no_dropout | self.facts["config"] | changes)
        return AutoModelForCausalLM.from_config(config)

    def assert_logits(self, found):
        torch.testing.assert_close(found, self.truth["logits"][..., : found.shape[-1]], atol=3e-5, rtol=0)

    def assert_is(self, folder):
        model = load(folder)
        assert type(model).__name__ == self.facts["architecture"]
        self.assert_logits(logits(model, self.truth["tokens"]))


GPT_PIPELINE, GPT_PLAIN = Case("gpt-blocks-pipe-tp2pp2"), Case("gpt-blocks-nopipe-tp2dp2-zero2")
LLAMA, CORE = Case("llama-gqa-pipe-tp2pp2-untied"), Case("mcore-llama-gqa-tp2pp2-untied")
DEEPSPEED_CASES = [GPT_PIPELINE, GPT_PLAIN, LLAMA]
