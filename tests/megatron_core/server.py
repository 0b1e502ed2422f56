"""Runs Megatron-Core's own setup, step, save and load on CPU ranks, once for each job on standard input.

python -m tests.megatron_core.server FOLDER_WITH_MEGATRON
"""

import json
import logging
import pickle
import sys
from functools import partial
from importlib import import_module

import unickpt
from tests.megatron_core import library_job, on_cpu, remainder_adam, verl_job
from tools.ranks import RankError, launch, torch

ANSWER = "answered"
BATCH, LENGTH, FURTHER_STEPS = 4, 16, 2
FLAGS = f"""--seq-length {LENGTH} --micro-batch-size 1 --global-batch-size {BATCH} --train-iters 20
    --lr-decay-style cosine --eval-iters 0 --eval-interval 20 --hidden-dropout 0 --attention-dropout 0 --clip-grad 0
    --mock-data --tokenizer-type NullTokenizer --transformer-impl local --use-cpu-initialization
    --distributed-backend gloo --use-distributed-optimizer --no-one-logger --no-persist-layer-norm
    --moe-router-load-balancing-type none --moe-token-dispatcher-type allgather
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion --no-bias-swiglu-fusion
    --no-bias-dropout-fusion""".split()


def set_up(flags):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.enums import ModelType
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.utils import get_model_config
    from megatron.training import argument_utils, arguments, global_vars, training

    torch.distributed.init_process_group("gloo")
    sys.argv = ["pretrain_gpt.py", *FLAGS, *flags]
    args = arguments.parse_and_validate_args()
    gpt = None if args.hybrid_layer_pattern else argument_utils.gpt_config_from_args(args)
    run = argument_utils.pretrain_cfg_container_from_args(args, gpt)
    run.finalize()
    global_vars.set_run_config(run)
    global_vars.initialize_runtime_services(args, training=True)
    keys = [f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "virtual_pipeline", "expert")]
    parallel_state.initialize_model_parallel(**{key: getattr(args, key) for key in keys})
    tensor_parallel.model_parallel_cuda_manual_seed(args.seed)
    torch.manual_seed(args.seed)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    model, optimizer, scheduler = training.setup_model_and_optimizer(
        ModelType.encoder_or_decoder, cfg_container=run, pg_collection=groups
    )
    config = get_model_config(model[0])
    config.finalize_model_grads_func, config.grad_scale_func = finalize_model_grads, optimizer.scale_loss
    if args.overlap_grad_reduce:
        config.no_sync_func = [chunk.no_sync for chunk in model] if model[1:] else model[0].no_sync
    return args, model, optimizer, scheduler, global_vars.get_train_state()


def forward(chunk, tokens, **labels):
    positions, mask = torch.arange(LENGTH).expand(len(tokens), -1), torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
    return chunk(tokens, positions, mask, **labels)


def train(args, model, optimizer, scheduler, progress):
    """The batch follows from the count of samples, so a wrong count shows in the loss."""
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    def step(samples, chunk):
        tokens = ((torch.arange(LENGTH + 1) * 3 + 7 * next(samples)) % args.vocab_size)[None]
        losses = forward(chunk, tokens[:, :-1], labels=tokens[:, 1:], loss_mask=torch.ones(1, LENGTH))
        return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})

    first = progress.consumed_train_samples
    mine = range(first + parallel_state.get_data_parallel_rank(), first + BATCH, args.data_parallel_size)
    optimizer.zero_grad()
    for chunk in model:
        chunk.zero_grad_buffer()
    reports = get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=[iter(mine) for _ in model],
        model=model,
        num_microbatches=len(mine),
        seq_length=LENGTH,
        micro_batch_size=1,
    )
    optimizer.step()
    scheduler.step(BATCH)
    progress.iteration, progress.consumed_train_samples = progress.iteration + 1, first + BATCH
    return sum(report["loss"] for report in reports) / BATCH / args.tensor_model_parallel_size


def live_state(model, optimizer):
    """This rank's boxes of the masters and moments, as Megatron gathers them from its live buckets."""
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    how = {"distrib_optim_sharding_type": "fully_reshardable", "chained_optim_avoid_prefix": True}
    how |= {"singleton_local_shards": False, "dp_cp_group": parallel_state.get_data_parallel_group(True)}
    weights = {at: chunk.sharded_state_dict(metadata=how) for at, chunk in enumerate(model)}
    apply_factories(state := optimizer.sharded_state_dict(weights, metadata=how))
    apply_factories(weights)

    def box(part):
        sizes = (1,) * part.prepend_axis_num + tuple(part.local_shape)
        return tuple(slice(start, start + size) for start, size in zip(part.global_offset, sizes, strict=True))

    parts = [(part.key, part) for part in nested_values(state) if isinstance(part, ShardedTensor)]
    parts += [(f"..weight.{part.key}", part) for part in nested_values(weights) if isinstance(part, ShardedTensor)]
    return [(key, part.global_shape, box(part), part.data.detach().float().numpy().copy()) for key, part in parts]


def prepare(job):
    """Each job has a process of its own, so these changes end with it."""
    if job.get("stand_ins"):
        import_module("tests.megatron_core.stand_ins").install()
    if order := job.get("experts"):
        import_module("tests.megatron_core.stand_ins").reorder_experts(order)
    if job.get("whole_optimizer"):
        FLAGS.remove("--use-distributed-optimizer")
    if "--use-precision-aware-optimizer" in job["flags"]:
        remainder_adam.install()
    if plugin := job.get("plugin"):
        unickpt.install(**plugin if isinstance(plugin, dict) else {})


def work(job):
    prepare(job)
    start = set_up if on_cpu.has_training_loop() else library_job.set_up
    args, model, optimizer, scheduler, progress = parts = start(job["flags"])
    if job.get("load"):
        _, client = unickpt.load(model, job["load"], optimizer=optimizer, lr_scheduler=scheduler)
        progress.iteration, progress.consumed_train_samples = client["iteration"], client["consumed_train_samples"]
    first_losses = [train(*parts) for _ in range(job["steps"])]
    if job.get("verl"):
        verl_job.save(job["verl"], *parts)
    if args.save:
        from megatron.training import checkpointing

        if job.get("without_args"):
            own = checkpointing.generate_state_dict
            checkpointing.generate_state_dict = lambda *a, **k: {n: v for n, v in own(*a, **k).items() if n != "args"}
        checkpointing.save_checkpoint(progress.iteration, model, optimizer, scheduler, 0)
    report = {"state": live_state(model, optimizer) if progress.iteration else [], "first_losses": first_losses}
    report["progress"] = progress.iteration, progress.consumed_train_samples, optimizer.param_groups[0]["lr"]
    report["loss_scale"] = float(optimizer.get_loss_scale())
    if job["tokens"]:
        with torch.no_grad():
            report["logits"] = forward(model[0], torch.tensor(job["tokens"])).numpy()
    return report | {"losses": [train(*parts) for _ in range(FURTHER_STEPS)]}


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    logging.disable(logging.WARNING)
    on_cpu.import_megatron()
    for job in map(json.loads, sys.stdin):
        try:
            answer = launch(job["ranks"], partial(work, job), join=False)
        except RankError as error:
            answer = str(error)
        with open(job["answer"], "wb") as file:
            pickle.dump(answer, file)
        print(f"\n{ANSWER}", flush=True)
