"""A job of release 0.16, which is a library without a training loop. It resumes a Llama, as its users' code does."""

import argparse
from pathlib import Path
from types import SimpleNamespace

import torch

_SIZES = "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups normalization".split()


def _model(args, tp):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        **{key: getattr(args, key) for key in _SIZES},
        tensor_model_parallel_size=tp,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization=args.normalization)
    model = GPTModel(config, spec, args.padded_vocab_size, args.seq_length, position_embedding_type="rope")
    return DistributedDataParallel(config, DistributedDataParallelConfig(use_distributed_optimizer=True), model)


def _load(folder, model, optimizer, scheduler):
    from megatron.core import dist_checkpointing, parallel_state

    how = dist_checkpointing.load_content_metadata(folder)
    how["dp_cp_group"] = parallel_state.get_data_parallel_group(True)
    wanted = {"model": model.module.sharded_state_dict(metadata=how)}
    wanted["optimizer"] = optimizer.sharded_state_dict(wanted, is_loading=True, metadata=how)
    loaded = dist_checkpointing.load(wanted, folder)
    model.module.load_state_dict(loaded["model"])
    optimizer.load_state_dict(loaded["optimizer"])
    scheduler.load_state_dict(loaded["opt_param_scheduler"])
    return loaded


def set_up(flags):
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    parser = argparse.ArgumentParser()
    parser.add_argument("--load", type=Path)
    parser.add_argument("--tensor-model-parallel-size", dest="tp", type=int, default=1)
    parser.add_argument("--without-loading", action="store_true")
    given = parser.parse_args(flags)
    folder = str(given.load / f"iter_{int((given.load / 'latest_checkpointed_iteration.txt').read_text()):07}")

    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(given.tp)
    tensor_parallel.model_parallel_cuda_manual_seed(5)
    torch.manual_seed(5)
    args = dist_checkpointing.load_common_state_dict(folder)["args"]
    model = _model(args, given.tp)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1, clip_grad=0, use_distributed_optimizer=True), [model])
    decay = args.weight_decay  # its load sets the groups' from this, before it reads the saved one
    scheduler = OptimizerParamScheduler(optimizer, 0, 1, 0, 0, 1, "constant", decay, decay, 1, "constant")

    loaded = {"iteration": 0} if given.without_loading else _load(folder, model, optimizer, scheduler)
    args.save, args.tensor_model_parallel_size = None, given.tp
    args.data_parallel_size = parallel_state.get_data_parallel_world_size()
    progress = SimpleNamespace(iteration=loaded["iteration"], consumed_train_samples=args.consumed_train_samples)
    return args, [model], optimizer, scheduler, progress
