"""Runs a checkout of GPT-NeoX on CPU ranks, once for each job on standard input: its model, step, save and load.

python -m tests.neox.server CHECKOUT
"""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import packaging.version

import unickpt
from tools.ranks import RankError, deepspeed, launch, torch

BATCH, VOCABULARY, LENGTH = 4, 50, 8
TOKENS = (torch.arange(2 * LENGTH).view(2, LENGTH) * 7 + 3) % VOCABULARY
SETTINGS = {
    "num_layers": 4,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "seq_length": LENGTH,
    "max_position_embeddings": LENGTH,
    "pos_emb": "rotary",
    "rotary_pct": 0.5,
    "no_weight_tying": True,
    "init_method_std": 0.2,
    "precision": "fp32",
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "eps": 1.0e-3}},
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000, "overlap_comm": False},
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.0,
    "train_iters": 20,
    "warmup": 0.2,
    "lr_decay_style": "cosine",
    "checkpoint_factor": 3,
    "make_vocab_size_divisible_by": 32,
    "tokenizer_type": "CharLevelTokenizer",
    "data_path": "none",
    "use_wandb": False,
    "distributed_backend": "gloo",
}


def import_neox(checkout):
    """With the CPU in CUDA's place, and torch's Adam in apex's."""
    sys.dont_write_bytecode = True
    sys.path[0] = checkout
    del sys.modules["tools"]  # NeoX has a folder of that name too
    unused = "wandb tiktoken sentencepiece ftfy eval_tasks boto3 transformers"
    sys.modules.update({name: MagicMock() for name in (*unused.split(), "apex", "apex.optimizers")})
    sys.modules["apex.optimizers"].FusedAdam = torch.optim.AdamW
    sys.modules["pkg_resources"] = SimpleNamespace(packaging=packaging)
    torch.Tensor.cuda = lambda self, *_, **__: self
    cuda = {"current_device": lambda: "cpu", "device_count": lambda: 1, "LongTensor": torch.LongTensor}
    cuda |= {"get_rng_state": torch.get_rng_state, "set_rng_state": torch.set_rng_state, "synchronize": lambda: None}
    vars(torch.cuda).update(cuda)
    from megatron import initialize, training

    initialize.compile_helper = sys.modules["megatron.data.data_utils"].compile_helper = MagicMock()
    return training


def train(training, config, steps, with_plugin, seed):
    from megatron import mpu
    from megatron.initialize import initialize_megatron
    from megatron.neox_arguments import NeoXArgs
    from megatron.tokenizer import tokenizer
    from megatron.utils import Timers

    tokenizer.CharLevelTokenizer = lambda **_: SimpleNamespace(vocab_size=VOCABULARY, eod=0)
    if with_plugin:
        unickpt.install()
    args = NeoXArgs.from_ymls([config], {"seed": seed, "global_num_gpus": torch.distributed.get_world_size()})
    args.configure_distributed_args()
    args.build_tokenizer()
    initialize_megatron(args, allow_no_cuda=True)
    engine, optimizer, scheduler, _ = training.setup_model_and_optimizer(args)
    timers, losses, logits = Timers(False, None, None), [], []

    def list_batches():
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(args.iteration))
        own = tokens.chunk(mpu.get_data_parallel_world_size())[mpu.get_data_parallel_rank()]
        return iter([{"text": part} for part in own.split(2)])

    for _ in range(steps):
        found, _ = training.train_step(args, timers, list_batches(), engine, optimizer, scheduler)
        losses.append(float(found["lm_loss"]))
        args.iteration += 1
        if args.save and args.iteration == 3:
            training.save_checkpoint(args, 3, engine, optimizer, scheduler)
            if args.pipe_parallel_size < 2:
                mask = ~torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).tril()
                with torch.no_grad():
                    part = engine.module((TOKENS, torch.arange(LENGTH).expand(2, -1), mask))
                logits = mpu.gather_from_model_parallel_region(part).tolist()
    return {"losses": losses, "logits": logits}


def run(training, layout, settings, steps, with_plugin):
    tp, pp, dp = layout
    with tempfile.TemporaryDirectory() as folder:
        own = SETTINGS | {"model_parallel_size": tp, "pipe_parallel_size": pp} | settings
        own["gradient_accumulation_steps"] = BATCH // 2 // dp
        (path := Path(folder, "run.yml")).write_text(json.dumps(own))
        seed = 2 if "load" in settings else 1
        try:
            return launch(tp * max(pp, 1) * dp, lambda: train(training, str(path), steps, with_plugin, seed))[0]
        except RankError as error:
            return str(error)


if __name__ == "__main__":
    deepspeed.get_accelerator()
    module = import_neox(sys.argv[1])
    for line in sys.stdin:
        print("answer:", json.dumps(run(module, **json.loads(line))), flush=True)
