"""Megatron-DeepSpeed's own load in pretrain_gpt.py, and a further step, for each job on standard input.

python -m tests.sweep.megatron_server CHECKOUT
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path

from tests.support import snapshot
from tests.sweep.serving import serve
from tests.trainers import megatron_server as server
from tools.ranks import launch, torch


class Stepped(Exception):
    """Ends the script, and carries its report."""


def _state(engine):
    """This rank's shards, by (name, state) and each with the dimension that TP shards, and its groups."""
    names, shards, groups = {tensor: name for name, tensor in engine.module.named_parameters()}, {}, set()
    for tensor, group, state, values, step in snapshot._local_states(engine):
        dim = tensor.partition_dim if getattr(tensor, "tensor_model_parallel", False) else None
        shards[names[tensor], state] = dim, values
        groups.add((group["lr"], group["weight_decay"], step and int(step)))
    return shards, groups


def _work(training, command, tokens):
    from megatron import get_args
    from megatron.core import parallel_state, tensor_parallel
    from megatron.data import gpt_dataset

    rows = [{"text": torch.tensor([*tokens[at % len(tokens)], 0])} for at in range(1000)]
    gpt_dataset.build_train_valid_test_datasets = lambda **_: (rows, None, None)
    logits, cross_entropy, train_step = [], tensor_parallel.vocab_parallel_cross_entropy, training.train_step

    def observed_loss(found, *rest):
        logits.append(found.detach().float().transpose(0, 1).numpy().copy())
        return cross_entropy(found, *rest)

    def one_step(forward, data, model, *rest):
        args, engine = get_args(), model[0]
        report = {"counts": (args.iteration, args.consumed_train_samples)}
        report["loss scale"] = engine.optimizer.cur_scale if args.fp16 else None
        report["before"], loaded = _state(engine)
        train_step(forward, data, model, *rest)
        report["after"], stepped = _state(engine)
        rank = parallel_state.get_tensor_model_parallel_rank()
        raise Stepped(report | {"groups": (loaded, stepped), "logits": logits[:1], "tp rank": rank})

    tensor_parallel.vocab_parallel_cross_entropy, training.train_step, sys.argv = observed_loss, one_step, command
    try:
        runpy.run_path(command[0], run_name="__main__")
    except Stepped as stepped:
        return stepped.args[0]


def _run(training, checkout, ranks, config, flags, tokens):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        settings = server.SETTINGS | {"deepspeed_config": path, "seq-length": len(tokens[0]), "train-iters": 1000}
        command = [f"{checkout}/pretrain_gpt.py", "--deepspeed", *server.UNFUSED]
        command += [*(f"--{key}={value}" for key, value in settings.items()), *flags]
        return launch(ranks, lambda: _work(training, command, tokens), join=False, timeout=60)


if __name__ == "__main__":
    module = server.import_megatron(sys.argv[1])
    serve(lambda *job: _run(module, sys.argv[1], *job))
