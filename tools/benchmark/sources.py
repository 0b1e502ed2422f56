"""Makes the benchmark's checkpoints: `python -m tools.benchmark.sources NAME FOLDER`."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from tools import gpt, synthetic
from tools.ranks import deepspeed, launch, torch

GPT_124M = gpt.Sizes(vocabulary=50257, width=768, heads=12, layers=12, context=1024, vocabulary_multiple=32)
GPT_1_3B = replace(GPT_124M, width=2048, layers=24)
CONFIG = Path(__file__).parents[2] / "configs" / "pipeline-bf16.json"
# For ds_to_universal, which takes no rules file.
PATTERNS = {
    "universal_checkpoint_version": 0.2,
    "original_vocab_size": GPT_124M.vocabulary,
    "vocabulary_parameter_patterns": [r".*vocabulary\.weight"],
    "tp_replicated_parameter_patterns": [r".*\.(positions|gain|shift|(out|down)\.bias)"],
    "parameter_with_row_parallelism_patterns": [r".*\.(out|down)\.weight"],
    "parameter_with_sub_params": [
        {"patterns": [r".*\.qkv\.weight"], "shape": (3, -1), "partition_dim": 0},
        {"patterns": [r".*\.qkv\.bias"], "shape": (3,), "partition_dim": 0},
        {"patterns": [r".*\.up\.weight"], "shape": (1, -1), "partition_dim": 0},
        {"patterns": [r".*\.up\.bias"], "shape": (1,), "partition_dim": 0},
    ],
}


def start_124m(tp: int, seed: int = 0, stage: int = 1) -> Any:
    model = gpt.build(GPT_124M, tp, 1, seed)
    config = json.loads(CONFIG.read_text()) | {"train_micro_batch_size_per_gpu": 1}
    config["zero_optimization"]["stage"] = stage
    del config["train_batch_size"], config["data_types"]
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


def take_step(engine: Any) -> None:
    """The moments are filled in directly, which saves minutes of bf16 products on CPU."""
    wrapper = engine.optimizer
    for master in wrapper.single_partition_of_fp32_groups:
        master.grad = torch.zeros_like(master)
    wrapper.optimizer.step()
    for state in wrapper.optimizer.state.values():
        state["exp_avg"].copy_(wrapper.single_partition_of_fp32_groups[0] * 0.1)
        state["exp_avg_sq"].copy_(state["exp_avg"].square())
    wrapper.update_lp_params()
    engine.global_steps = 1


def train_124m(folder: Path, tp: int, dp: int) -> None:
    """A real ZeRO-1 run."""

    def work() -> None:
        take_step(engine := start_124m(tp))
        engine.save_checkpoint(str(folder), client_state={"universal_checkpoint_info": PATTERNS})

    launch(tp * dp, work, timeout=900)


def shard_shapes(sizes: gpt.Sizes, tp: int) -> synthetic.Shapes:
    """Of a GPT without a pipeline, on one TP rank."""
    width = sizes.width
    shapes: synthetic.Shapes = {"vocabulary.weight": (sizes.padded_vocabulary(tp) // tp, width)}
    for layer in (f"layers.{number}" for number in range(sizes.layers)):
        for column, row, factor, inner in (("qkv", "out", 3, 1), ("up", "down", 4, 4)):
            shapes |= {
                f"{layer}.{column}.weight": (factor * width // tp, width),
                f"{layer}.{column}.bias": (factor * width // tp,),
            }
            shapes |= {f"{layer}.{row}.weight": (width, inner * width // tp), f"{layer}.{row}.bias": (width,)}
            shapes |= {f"{layer}.{column}_norm.{name}": (width,) for name in ("gain", "shift")}
    return shapes


def synthesize(folder: Path, sizes: gpt.Sizes, tp: int, dp: int, stage: int = 1) -> None:
    """More ranks or bytes than one machine can train."""
    shapes = shard_shapes(sizes, tp)
    values = synthetic.random_values(shapes, lambda name: name.endswith(("gain", "shift", "out.bias", "down.bias")))
    info = PATTERNS | {"original_vocab_size": sizes.vocabulary}
    synthetic.write(folder, shapes, values, dp, tp, stage, universal_checkpoint_info=info)


def gpt2_shapes(sizes: gpt.Sizes) -> synthetic.Shapes:
    """As transformers has them."""
    width = sizes.width
    shapes: synthetic.Shapes = {"wte.weight": (sizes.vocabulary, width), "wpe.weight": (sizes.context, width)}
    matrices = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(sizes.layers):
        shapes |= {f"h.{layer}.ln_{at}.{kind}": (width,) for at in (1, 2) for kind in ("weight", "bias")}
        for name, (rows, columns) in matrices.items():
            shapes |= {f"h.{layer}.{name}.weight": (rows * width, columns * width)}
            shapes |= {f"h.{layer}.{name}.bias": (columns * width,)}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}
    return {f"transformer.{name}": shape for name, shape in shapes.items()}


def gpt2(folder: Path, sizes: gpt.Sizes, with_optimizer: bool = False) -> None:
    """A transformers model in fp32, or its ZeRO-1 run at DP4."""
    shapes, config = gpt2_shapes(sizes), {"model_type": "gpt2", "vocab_size": sizes.vocabulary}
    if with_optimizer:
        tag = synthetic.write(folder, shapes, synthetic.random_values(shapes, lambda name: False), dp=4).parent
    else:
        (tag := folder / "model").mkdir(parents=True)
        save_file({name: torch.rand(shape) for name, shape in shapes.items()}, tag / "model.safetensors")
        (folder / "latest").write_text(tag.name)
    config |= {"n_embd": sizes.width, "n_layer": sizes.layers, "n_head": sizes.width // 64}
    (tag / "config.json").write_text(json.dumps(config))


def megatron(folder: Path, sizes: gpt.Sizes, with_optimizer: bool = False) -> None:
    """The same as a Megatron pipeline at TP4, with its heads interleaved."""
    import unickpt  # late, since a first load is timed with its import

    gpt2(own := folder / "transformers", sizes, with_optimizer)
    layout = {"tp": 4, "dp": 2, "padded_vocab_size": 50304, "strict": False}  # the source decays its norms too
    unickpt.reshape(own, folder / "step", names="megatron-pipeline", qkv="interleaved", **layout)
    shutil.rmtree(own)


def megatron_core(folder: Path, sizes: gpt.Sizes, dp: int) -> None:
    """At TP2, in buckets of the default size."""
    flags = f"""--num-layers {sizes.layers} --hidden-size {sizes.width} --num-attention-heads {sizes.width // 64}
        --max-position-embeddings {sizes.context} --vocab-size {sizes.vocabulary} --bf16 --grad-reduce-in-bf16 --lr 1e-4
        --tensor-model-parallel-size 2 --overlap-grad-reduce --save-interval 1 --save""".split()
    subprocess.run([sys.executable, "-m", "tools.benchmark.core_source", str(2 * dp), *flags, folder], check=True)
    (folder / "latest").write_text("iter_0000001")


def latent_moe(folder: Path) -> None:
    """DeepSeek-V3's kind with 1.1B parameters, at EP2."""
    flags = """--num-layers 9 --hidden-size 1024 --ffn-hidden-size 4096 --num-attention-heads 16 --vocab-size 32000
        --max-position-embeddings 4096 --normalization RMSNorm --norm-epsilon 1e-6 --position-embedding-type rope
        --swiglu --disable-bias-linear --untie-embeddings-and-output-weights --multi-latent-attention --qk-layernorm
        --q-lora-rank 512 --kv-lora-rank 256 --rope-type rope --num-experts 32 --moe-ffn-hidden-size 1152
        --moe-layer-freq [0]+[1]*8 --moe-shared-expert-intermediate-size 1152 --moe-router-score-function sigmoid
        --moe-router-enable-expert-bias --expert-model-parallel-size 2 --bf16 --grad-reduce-in-bf16 --lr 1e-4
        --save-interval 1 --save""".split()
    subprocess.run([sys.executable, "-m", "tools.benchmark.core_source", "2", *flags, folder], check=True)
    (folder / "latest").write_text("iter_0000001")


def fp8(folder: Path, sizes: gpt.Sizes) -> None:
    """A Hub folder whose layers' matrices are FP8, in blocks of 128 x 128."""
    tensors = {}
    for name, shape in gpt2_shapes(sizes).items():
        is_quantised = ".h." in name and len(shape) == 2
        tensors[name] = torch.rand(shape).to(torch.float8_e4m3fn if is_quantised else torch.bfloat16)
        tensors |= {f"{name}_scale_inv": torch.rand(shape[0] // 128, shape[1] // 128)} if is_quantised else {}
    (tag := folder / "model").mkdir(parents=True)
    save_file(tensors, tag / "model.safetensors")
    (folder / "latest").write_text(tag.name)


def mxfp4(folder: Path) -> None:
    """Layers of experts with GPT-OSS's matrices, 1.3B parameters in all."""
    tensors = {}
    for layer in range(4):
        for name, rows in (("gate_up_proj", 5760), ("down_proj", 2880)):
            tensors[f"{layer}.{name}_blocks"] = torch.randint(256, (13, rows, 90, 16), dtype=torch.uint8)
            tensors[f"{layer}.{name}_scales"] = torch.randint(115, 130, (13, rows, 90), dtype=torch.uint8)
    (tag := folder / "model").mkdir(parents=True)
    save_file(tensors, tag / "model.safetensors")
    (folder / "latest").write_text(tag.name)


def start_tiny(tensors: int, groups: int = 1) -> Any:
    """An engine with many tensors of four elements, a hundred to a module."""
    parameters = [torch.nn.Parameter(torch.rand(4)) for _ in range(tensors)]
    model = torch.nn.ModuleList(torch.nn.ParameterList(parameters[at : at + 100]) for at in range(0, tensors, 100))
    optimizer = torch.optim.AdamW([{"params": parameters[at::groups], "lr": 0.1 / (1 + at)} for at in range(groups)])
    zero = {"stage": 1, "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    deepspeed.DeepSpeedEngine._check_for_duplicates = lambda *_: None  # it takes quadratic time
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def tiny_tensors(folder: Path, count: int) -> None:
    shapes: synthetic.Shapes = {f"{at // 100}.{at % 100}": (4,) for at in range(count)}
    synthetic.write(folder, shapes, synthetic.random_values(shapes), dp=2)


def many_groups(folder: Path, count: int) -> None:
    def work() -> None:
        engine = start_tiny(2 * count, count)
        engine.backward(sum(parameter.sum() for parameter in engine.parameters()))
        engine.step()
        engine.save_checkpoint(str(folder))

    launch(2, work, timeout=900)


def large_client_state(folder: Path) -> None:
    shapes: synthetic.Shapes = {"weight": (4,)}
    order = torch.randperm(50_000_000).numpy()
    synthetic.write(folder, shapes, synthetic.random_values(shapes), dp=2, order=order)


def fsdp_124m(folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "tools.benchmark.resume", "dcp.save", folder], check=True)
    (folder / "latest").write_text("step")


def one_large_tensor(folder: Path) -> None:
    (folder / "step").mkdir(parents=True)
    torch.save({"weight": torch.rand(36_000, 32_000)}, folder / "step" / "model.pt")
    (folder / "latest").write_text("step")


SOURCES = {
    "124m-dp2": lambda folder: train_124m(folder, tp=1, dp=2),
    "124m-dp4": lambda folder: train_124m(folder, tp=1, dp=4),
    "124m-tp4-dp2": lambda folder: train_124m(folder, tp=4, dp=2),
    "124m-fsdp2": fsdp_124m,
    "124m-zero3-dp4": lambda folder: synthesize(folder, GPT_124M, tp=1, dp=4, stage=3),
    "1.3b-tp4-dp2": lambda folder: synthesize(folder, GPT_1_3B, tp=4, dp=2),
    "1.3b-zero3-dp4": lambda folder: synthesize(folder, GPT_1_3B, tp=1, dp=4, stage=3),
    "11m-tp4-dp256": lambda folder: synthesize(folder, replace(GPT_124M, vocabulary=8000, width=256), tp=4, dp=256),
    "124m-gpt2": lambda folder: gpt2(folder, GPT_124M),
    "1.3b-gpt2": lambda folder: gpt2(folder, GPT_1_3B),
    "1.3b-gpt2-again": lambda folder: gpt2(folder, GPT_1_3B),
    "1.3b-fp8": lambda folder: fp8(folder, GPT_1_3B),
    "1.3b-mxfp4": mxfp4,
    "124m-megatron": lambda folder: megatron(folder, GPT_124M),
    "1.3b-megatron": lambda folder: megatron(folder, GPT_1_3B),
    "124m-megatron-run": lambda folder: megatron(folder, GPT_124M, with_optimizer=True),
    "124m-core": lambda folder: megatron_core(folder, GPT_124M, dp=2),
    "1.3b-core": lambda folder: megatron_core(folder, GPT_1_3B, dp=1),
    "1.1b-moe": latent_moe,
    "10001-tensors": lambda folder: tiny_tensors(folder, 10_001),
    "100001-tensors": lambda folder: tiny_tensors(folder, 100_001),
    "100-groups": lambda folder: many_groups(folder, 100),
    "1000-groups": lambda folder: many_groups(folder, 1000),
    "400mb-array": large_client_state,
    "4.3gib-tensor": one_large_tensor,
}

if __name__ == "__main__":
    SOURCES[sys.argv[1]](Path(sys.argv[2]))
