"""Runs a checkout's pretrain_gpt.py on CPU ranks, once for each job on standard input. Importing it is done once.

python -m tests.trainers.megatron_server CHECKOUT
"""

import hashlib
import json
import runpy
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import unickpt.run
from tools.ranks import RankError, launch, torch

SAVED_AT, STEPS, BATCH, VOCABULARY = 3, 7, 8, 100
ANSWER = "answer:"
SETTINGS = {
    "num-layers": 4,
    "hidden-size": 32,
    "num-attention-heads": 4,
    "seq-length": 16,
    "max-position-embeddings": 16,
    "vocab-size": VOCABULARY,
    "tokenizer-type": "NullTokenizer",
    "init-method-std": 0.1,
    "attention-dropout": 0,
    "hidden-dropout": 0,
    "micro-batch-size": 2,
    "global-batch-size": BATCH,
    "train-iters": STEPS,
    "save-interval": SAVED_AT,
    "eval-iters": 0,
    "lr": 3e-3,
    "min-lr": 3e-4,
    "lr-decay-style": "cosine",
    "data-path": "none",
    "split": "1,0,0",
    "num-workers": 0,
    "distributed-backend": "gloo",
}
SAMPLES = torch.stack([(torch.arange(17) * (1 + at % 3) + 11 * at) % VOCABULARY for at in range(STEPS * BATCH * 2)])
UNFUSED = [f"--no-{part}-fusion" for part in ("masked-softmax", "bias-gelu", "bias-dropout", "gradient-accumulation")]


def import_megatron(checkout):
    """Without the packages, kernels and data files that a GPU cluster would have."""
    sys.dont_write_bytecode = True
    sys.path[0] = checkout
    del sys.modules["tools"]  # Megatron has a folder of that name too
    unused = ("transformers", "megatron.model.vision.knn_monitor", "deepspeed.compression.compress")
    sys.modules.update({name: MagicMock() for name in unused})
    import deepspeed.env_report
    from megatron import training
    from megatron.data import dataset_utils, gpt_dataset
    from megatron.model.transformer import CoreAttention

    del sys.modules["transformers"]
    samples = [{"text": text} for text in SAMPLES]
    gpt_dataset.build_train_valid_test_datasets = lambda **_: (samples, None, None)
    dataset_utils.compile_helper = deepspeed.env_report.main = MagicMock()
    attend, make_norm = CoreAttention.forward, torch.nn.LayerNorm.__init__
    CoreAttention.forward = lambda self, *inputs: attend(self, *(x.contiguous() for x in inputs[:3]), *inputs[3:])
    torch.nn.LayerNorm.__init__ = lambda self, *args, sequence_parallel=None, **options: make_norm(
        self, *args, **options
    )
    return training


def save_without_patterns(engine):
    """DeepSpeed 0.20 cannot save experts beside Megatron's `universal_checkpoint_info`."""
    save = engine.save_checkpoint

    def saving(folder, client_state):
        engine.module.universal_checkpoint_info = None
        del client_state["universal_checkpoint_info"]
        save(folder, client_state=client_state)

    engine.save_checkpoint = saving


def pretrain(training, command, with_plugin):
    from megatron import get_args
    from megatron.core import tensor_parallel

    report, logits = {}, []
    cross_entropy = tensor_parallel.vocab_parallel_cross_entropy
    tensor_parallel.vocab_parallel_cross_entropy = lambda x, *rest: logits.append(x.tolist()) or cross_entropy(x, *rest)
    train_step, save = training.train_step, training.save_checkpoint

    def observed(forward, data, model, optimizer, *rest):
        tracker = tensor_parallel.get_cuda_rng_tracker().get_states()["model-parallel-rng"]
        facts = {"samples": get_args().consumed_train_samples, "lr": optimizer.param_groups[0]["lr"]}
        facts["random"] = hashlib.sha256(tracker.numpy().tobytes()).hexdigest()
        logits.clear()
        result = train_step(forward, data, model, optimizer, *rest)
        facts["logits"] = logits[0] if logits else None  # this TP rank's, of the first micro-batch
        report[get_args().curr_iteration + 1] = facts | {"loss": float(result[0].get("lm loss", "nan"))}
        return result

    def saving(step, model, *rest):
        if step == SAVED_AT and model[0].has_moe_layers:
            save_without_patterns(model[0])
        if step == SAVED_AT:
            save(step, model, *rest)

    training.train_step = observed
    training.save_checkpoint = saving
    if with_plugin:
        unickpt.run.main(command)
    else:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")
    return report


def run(training, checkout, layout, stage, flags, with_plugin, bf16=True):
    tp, pp, dp = layout
    config = {"train_batch_size": BATCH, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 1.0}
    config |= {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}} if bf16 else {}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        settings = SETTINGS | {"tensor-model-parallel-size": tp, "pipeline-model-parallel-size": pp}
        settings |= {"zero-stage": stage, "deepspeed_config": path}
        command = [f"{checkout}/pretrain_gpt.py", "--deepspeed", *["--bf16"] * bf16, *UNFUSED]
        command += [*(f"--{key}={value}" for key, value in settings.items()), *flags]
        try:
            return launch(tp * pp * dp, lambda: pretrain(training, command, with_plugin), join=False)
        except RankError as error:
            return str(error)


if __name__ == "__main__":
    module = import_megatron(sys.argv[1])
    for line in sys.stdin:
        print(ANSWER, json.dumps(run(module, sys.argv[1], **json.loads(line))), flush=True)
