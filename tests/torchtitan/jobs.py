"""torchtitan's own Trainer on CPU ranks, with small models. Only the device and the attention kernel are replaced."""

import json
import logging
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import datasets
import pytest
import tokenizers
import torch._inductor.config
import torch.distributed.checkpoint as dcp
import torch.nn.attention.flex_attention

import unickpt
from tools.ranks import launch, torch

if not (INSTALLED := Path(sys.prefix) / "torchtitan").exists():
    pytest.skip("`make test` installs torchtitan", allow_module_level=True)
sys.path.append(str(INSTALLED))
sys.modules.setdefault("torchtitan.distributed.minimal_async_ep.kernels", mock.MagicMock())  # it needs triton

from torchtitan.tools import utils  # noqa: E402

utils.device_type, utils.get_local_device, utils.get_peak_flops = "cpu", lambda: torch.device("cpu"), lambda *_: 1.0
utils.device_module = mock.MagicMock(
    get_device_name=lambda *_: "cpu",
    get_device_properties=lambda *_: SimpleNamespace(total_memory=1 << 30),
    current_device=lambda: 0,
    memory_stats=lambda *_: {},
)

from torchtitan import config, trainer  # noqa: E402
from torchtitan.components import checkpointer, loss, metrics, optimizer  # noqa: E402
from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataLoader  # noqa: E402
from torchtitan.models import common, deepseek_v3, llama3, qwen3  # noqa: E402

WIDTH, ROWS, LENGTH, BATCH = 32, 64, 16, 4
TOKENS = (torch.arange(2 * LENGTH).view(2, LENGTH) * 5 + 1) % ROWS
_SIZES = {"hidden_size": WIDTH, "vocab_size": ROWS, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": LENGTH}
_QWEN = _SIZES | {"rope_theta": 1e6, "rms_norm_eps": 1e-6}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": _SIZES | {"model_type": "llama", "rope_theta": 500.0, "rms_norm_eps": 1e-5},
    "qwen3": _QWEN | {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3_moe": _QWEN | _EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "norm_topk_prob": True},
    "deepseek_v3": _SIZES
    | _EXPERTS
    | {"model_type": "deepseek_v3", "num_key_value_heads": 4, "head_dim": 4, "rope_theta": 500.0, "rms_norm_eps": 1e-5}
    | {"q_lora_rank": 12, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
    | {"first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
    | {"norm_topk_prob": False, "routed_scaling_factor": 1.0},
}


def write_base(folder, kind, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind] | changes))
    return folder


def _specify_model(kind, is_fused, rope):
    for owner in (llama3, qwen3, deepseek_v3, sys.modules["torchtitan.models.common.config_utils"]):
        owner.get_attention_config = lambda _: common.attention.ScaledDotProductAttention.Config()
    sizes = {"n_layers": 2, "dim": WIDTH, "n_heads": 4, "attn_backend": "flex"}
    rope = getattr(common, rope or ("CosSinRoPE" if "qwen" in kind else "ComplexRoPE"))
    sizes["rope"] = rope.Config(dim=CONFIGS[kind]["head_dim"], max_seq_len=LENGTH, theta=CONFIGS[kind]["rope_theta"])
    experts = {"moe_hidden_dim": 16, "num_experts": 4, "moe_comm_backend": "standard"}
    if kind == "llama":
        spec = llama3.model_registry("debugmodel")
        layers = llama3._build_llama3_layers(**sizes, n_kv_heads=2, hidden_dim=48, fuse_qkv=is_fused)
    elif kind == "qwen3":
        spec = qwen3.model_registry("debugmodel")
        layers = qwen3._build_qwen3_layers(**sizes, n_kv_heads=2, head_dim=8, hidden_dim=48)
    elif kind == "qwen3_moe":
        spec = qwen3.model_registry("debugmodel_moe")
        layers = qwen3._build_qwen3_moe_layers(**sizes, **experts, n_kv_heads=2, head_dim=8, top_k=2)
    else:
        spec = deepseek_v3.model_registry("debugmodel")
        sizes |= {key: value for key, value in CONFIGS[kind].items() if key.endswith(("_rank", "_head_dim"))}
        experts |= {"num_shared_experts": 1, "router_top_k": 2, "router_score_func": "sigmoid"}
        layers = deepseek_v3._build_dsv3_layers(
            **sizes, **experts, n_dense_layers=1, dense_hidden_dim=48, mscale=1.0, non_blocking_capacity_factor=None
        )
    model = spec.model
    model.layers, model.vocab_size = layers, ROWS
    model.dim = model.norm.normalized_shape = model.tok_embeddings.embedding_dim = model.lm_head.in_features = WIDTH
    model.tok_embeddings.num_embeddings = model.lm_head.out_features = ROWS
    return spec


def _write_assets(folder):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    (folder / "data/train.json").write_text(f"{json.dumps({'text': 't1 t2 t3'})}\n" * 8)
    vocabulary = {f"t{number}": number for number in range(ROWS)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "t0")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "t0", "eos_token": "t1"}))
    datasets.config.HF_DATASETS_CACHE = folder / "cache"
    datasets.disable_progress_bars()


def make_batch(step):
    tokens = torch.randint(2, ROWS, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(step))
    return tokens[:, :-1], tokens[:, 1:]


def _whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone().numpy()


class Job:
    """Make it on every rank. It saves to `folder/checkpoint/step-N`."""

    def __init__(self, kind, folder, seed=1, is_fused=True, rope=None, checkpoint=(), **parallelism):
        torch._dynamo.config.disable = True
        logging.getLogger().setLevel(logging.ERROR)
        _write_assets(assets := folder / f"assets-{seed}-{torch.distributed.get_rank()}")
        inner = parallelism.get("pipeline_parallel_degree", 1) * parallelism.get("tensor_parallel_degree", 1)
        self.rows = BATCH * inner // torch.distributed.get_world_size()
        settings = trainer.Trainer.Config(
            model_spec=_specify_model(kind, is_fused, rope),
            hf_assets_path=str(assets),
            dump_folder=str(folder),
            dataloader=HuggingFaceTextDataLoader.Config(dataset="c4_test", dataset_path=str(assets / "data")),
            optimizer=optimizer.default_adamw(lr=1e-2),
            lr_scheduler=optimizer.LRSchedulersContainer.Config(warmup_steps=8),
            loss=loss.CrossEntropyLoss.Config(global_vocab_size=ROWS),
            metrics=metrics.MetricsProcessor.Config(log_freq=99),
            activation_checkpoint=None,
            training=config.TrainingConfig(
                local_batch_size=self.rows,
                seq_len=LENGTH,
                steps=20,
                max_norm=1e9,
                disable_cuda_graphs=True,
                mixed_precision_param="float32",
            ),
            parallelism=config.ParallelismConfig(spmd_backend="partial_dtensor", **parallelism),
            checkpoint=checkpointer.CheckpointManager.Config(
                enable=True, keep_latest_k=0, interval=1, **dict(checkpoint)
            ),
        )
        settings.debug.seed = seed
        self.trainer = settings.build()
        self.trainer.metrics_processor.log = lambda *_, **__: None
        for module in (module for part in self.trainer.model_parts for module in part.modules()):
            if hasattr(module, "set_force_sum_reduction_for_comms"):  # gloo cannot scale a sum
                module.set_force_sum_reduction_for_comms(True)

    def _batches(self):
        """The same global batch on any layout, which torchtitan's own loader does not give."""
        dims = self.trainer.parallel_dims
        first = self.rows * (dims.get_mesh("batch").get_local_rank() if dims.dp_enabled else 0)
        inputs, labels = (each[first : first + self.rows] for each in make_batch(self.trainer.step - 1))
        yield {"input": inputs, "positions": torch.arange(LENGTH).expand(self.rows, -1)}, labels

    def train(self, steps):
        for _ in range(steps):
            self.trainer.step += 1
            self.trainer.train_step(self._batches())
        return self

    def save(self):
        self.trainer.checkpointer.save(self.trainer.step)
        return self

    def load(self, path, **options):
        own = self.trainer
        _, client = unickpt.load(
            own.model_parts, path, optimizer=own.optimizers, lr_scheduler=own.lr_schedulers, **options
        )
        if "train_state" in client:
            own.load_state_dict(client["train_state"])
        return self

    def read(self, path, model_only=False, **options):
        """As its CheckpointManager loads, but for the reader."""
        manager = self.trainer.checkpointer
        manager.exclude_from_loading = ["dataloader"]
        dcp.load(state := manager._states_to_load(model_only), storage_reader=unickpt.storage_reader(path, **options))
        manager.states["model"].load_state_dict(state)
        return self

    def start(self):
        """By torchtitan alone."""
        assert self.trainer.checkpointer.load()
        return self

    def state(self):
        states = {key: value for each in self.trainer.optimizers.optimizers for key, value in each.state.items()}
        found = {"step": self.trainer.step}
        for part in self.trainer.model_parts:
            found |= {name: _whole(value) for name, value in part.named_buffers() if "expert_bias" in name}
            for name, weight in part.named_parameters():
                found |= {
                    f"{name}/{key}": _whole(each) for key, each in {"weight": weight, **states.get(weight, {})}.items()
                }
        return found

    def logits(self):
        with torch.no_grad(), self.trainer.train_context():
            return _whole(self.trainer.model_parts[0](TOKENS, positions=torch.arange(LENGTH).expand(2, -1)))


def run(ranks, work):
    return launch(ranks, work, timeout=120)[0]
