"""Makes the benchmark's checkpoints: `python -m tools.benchmark.sources NAME FOLDER`."""

import json
import sys
from pathlib import Path
from typing import Any

from tools import gpt
from tools.ranks import deepspeed, launch, torch

GPT_124M = gpt.Sizes(vocabulary=50257, width=768, heads=12, layers=12, context=1024, vocabulary_multiple=32)
CONFIG = Path(__file__).parents[2] / "configs" / "pipeline-bf16.json"
# For ds_to_universal, which takes no rules file.
PATTERNS = {
    "universal_checkpoint_version": 0.2,
    "original_vocab_size": GPT_124M.vocabulary,
    "vocabulary_parameter_patterns": [r"tied_modules\.vocabulary\.weight"],
    "tp_replicated_parameter_patterns": [r".*\.(positions|gain|shift|(out|down)\.bias)"],
    "parameter_with_row_parallelism_patterns": [r"\d+\.(out|down)\.weight"],
}


def start_124m(tp: int, seed: int = 0, stage: int = 1) -> Any:
    model = gpt.build(GPT_124M, tp, 1, seed)
    config = json.loads(CONFIG.read_text()) | {"train_micro_batch_size_per_gpu": 1}
    config["zero_optimization"]["stage"] = stage
    del config["train_batch_size"], config["data_types"]
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


def train_124m(folder: Path, tp: int, dp: int) -> None:
    """A real ZeRO-1 run. Its moments are filled in directly, which saves minutes of bf16 products on CPU."""

    def work() -> None:
        engine = start_124m(tp)
        wrapper = engine.optimizer
        for master in wrapper.single_partition_of_fp32_groups:
            master.grad = torch.zeros_like(master)
        wrapper.optimizer.step()
        for state in wrapper.optimizer.state.values():
            state["exp_avg"].copy_(wrapper.single_partition_of_fp32_groups[0] * 0.1)
            state["exp_avg_sq"].copy_(state["exp_avg"].square())
        wrapper.update_lp_params()
        engine.global_steps = 1
        engine.save_checkpoint(str(folder), client_state={"universal_checkpoint_info": PATTERNS})

    launch(tp * dp, work, timeout=900)


SOURCES = {
    "124m-dp2": lambda folder: train_124m(folder, tp=1, dp=2),
    "124m-dp4": lambda folder: train_124m(folder, tp=1, dp=4),
    "124m-tp4-dp2": lambda folder: train_124m(folder, tp=4, dp=2),
}

if __name__ == "__main__":
    SOURCES[sys.argv[1]](Path(sys.argv[2]))
