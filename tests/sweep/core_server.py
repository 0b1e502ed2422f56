"""Megatron-Core's own load, the logits on any layout, and a further step, for each job on standard input.

python -m tests.sweep.core_server FOLDER_WITH_MEGATRON
"""

import logging
import sys

from tests.megatron_core import on_cpu, server
from tests.sweep.serving import serve
from tools.ranks import launch, torch


def _logits(model, tokens):
    """This TP rank's, on the last stage."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    def step(rows, chunk):
        return server.forward(chunk, next(rows)[None]), lambda logits, **_: logits.float().numpy()

    with torch.no_grad():
        return get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=[iter(tokens)],
            model=model,
            num_microbatches=len(tokens),
            seq_length=server.LENGTH,
            micro_batch_size=1,
            forward_only=True,
            collect_non_loss_data=True,
        )


def _groups(optimizer):
    return {(each["lr"], each["weight_decay"], each.get("step")) for each in optimizer.param_groups if each["params"]}


def _work(flags, tokens, has_optimizer):
    server.LENGTH = len(tokens[0])
    args, model, optimizer, _, progress = parts = server.set_up([f"--seq-length={server.LENGTH}", *flags])
    report = {
        "counts": (progress.iteration, progress.consumed_train_samples),
        "loss scale": float(optimizer.get_loss_scale()) if args.fp16 else None,
        "logits": _logits(model, torch.tensor(tokens)),
        "before": server.live_state(model, optimizer) if has_optimizer else [],
    }
    loaded = _groups(optimizer)
    server.train(*parts)
    return report | {"after": server.live_state(model, optimizer), "groups": (loaded, _groups(optimizer))}


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    logging.disable(logging.WARNING)
    torch._dynamo.config.disable = True  # compiling the fused GELU would take longer than all else
    on_cpu.import_megatron()
    serve(lambda ranks, *job: launch(ranks, lambda: _work(*job), join=False, timeout=60))
