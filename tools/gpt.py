"""A small GPT with tensor and pipeline parallelism, in Megatron's manner. configs/tiny-gpt.toml has its rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tools.ranks import torch  # isort: skip

import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import Tensor, nn


@dataclass(frozen=True)
class Sizes:
    vocabulary: int = 61
    width: int = 32
    heads: int = 4
    layers: int = 4
    context: int = 16
    vocabulary_multiple: int = 4

    def padded_vocabulary(self, tp: int) -> int:
        multiple = self.vocabulary_multiple * tp
        return -(-self.vocabulary // multiple) * multiple


@dataclass
class TensorParallel:
    """`group` is set once the pipeline has made it."""

    size: int
    rank: int
    generator: torch.Generator
    group: Any = None

    def parameter(
        self, shape: tuple[int, ...], dim: int | None = None, blocks: int = 1, mean: float = 0
    ) -> nn.Parameter:
        """This rank's shard of a random tensor. All TP ranks draw the same whole one."""
        values = mean + 0.08 * torch.randn(shape, generator=self.generator)
        if dim is not None:
            values = torch.cat([block.chunk(self.size, dim)[self.rank] for block in values.chunk(blocks, dim)], dim)
        parameter = nn.Parameter(values)
        vars(parameter).update(tensor_model_parallel=dim is not None, partition_dim=-1 if dim is None else dim)
        return parameter

    def enter(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else _Reduce.apply(x, self.group, False)

    def leave(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else _Reduce.apply(x, self.group, True)


class _Reduce(torch.autograd.Function):
    """Sums over the TP ranks, in the forward pass or in the backward one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, is_forward: bool) -> Tensor:
        ctx.group, ctx.is_forward = group, is_forward
        return _summed(x, group) if is_forward else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return (gradient if ctx.is_forward else _summed(gradient, ctx.group)), None, None


def _summed(x: Tensor, group: Any) -> Tensor:
    total = x.to(torch.float32, copy=True).contiguous()
    dist.all_reduce(total, group=group)
    return total.to(x.dtype)


class Vocabulary(nn.Module):
    """The token embedding, and with the same weight the output layer."""

    def __init__(self, sizes: Sizes, tp: TensorParallel) -> None:
        super().__init__()
        self.sizes, self.tp = sizes, tp
        self.weight = tp.parameter((sizes.padded_vocabulary(tp.size), sizes.width), dim=0)

    def forward(self, x: Tensor) -> Tensor:
        rows = len(self.weight)
        before, after = self.tp.rank * rows, (self.tp.size - 1 - self.tp.rank) * rows
        if x.is_floating_point():
            logits = self.tp.leave(F.pad(F.linear(self.tp.enter(x), self.weight), (before, after)))
            return logits[..., : self.sizes.vocabulary]
        is_mine = (x >= before) & (x < before + rows)
        return self.tp.leave(F.embedding((x - before) * is_mine, self.weight) * is_mine[..., None])


class Positions(nn.Module):
    def __init__(self, sizes: Sizes, tp: TensorParallel) -> None:
        super().__init__()
        self.positions = tp.parameter((sizes.context, sizes.width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.positions


class Norm(nn.Module):
    def __init__(self, sizes: Sizes, tp: TensorParallel) -> None:
        super().__init__()
        self.gain, self.shift = tp.parameter((sizes.width,), mean=1), tp.parameter((sizes.width,))

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.gain.shape, self.gain, self.shift)


class Linear(nn.Module):
    """Column-parallel if `dim` is 0, row-parallel if 1."""

    def __init__(self, inputs: int, outputs: int, tp: TensorParallel, dim: int, blocks: int = 1) -> None:
        super().__init__()
        self.tp, self.dim = tp, dim
        self.weight = tp.parameter((outputs, inputs), dim, blocks)
        self.bias = tp.parameter((outputs,), None if dim else 0, blocks)

    def forward(self, x: Tensor) -> Tensor:
        if self.dim == 0:
            return F.linear(self.tp.enter(x), self.weight, self.bias)
        return self.tp.leave(F.linear(x, self.weight)) + self.bias


class Block(nn.Module):
    def __init__(self, sizes: Sizes, tp: TensorParallel) -> None:
        super().__init__()
        width, self.head_width = sizes.width, sizes.width // sizes.heads
        self.attention_norm, self.mlp_norm = Norm(sizes, tp), Norm(sizes, tp)
        self.qkv, self.out = Linear(width, 3 * width, tp, dim=0, blocks=3), Linear(width, width, tp, dim=1)
        self.up, self.down = Linear(width, 4 * width, tp, dim=0), Linear(4 * width, width, tp, dim=1)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def build(sizes: Sizes, tp: int, pp: int, seed: int, block: type[Block] = Block) -> PipelineModule:
    topology = PipeModelDataParallelTopology(num_pp=pp, num_mp=tp, num_dp=dist.get_world_size() // (tp * pp))
    place = topology.get_coord(dist.get_rank())
    parallel = TensorParallel(tp, place.model, torch.Generator().manual_seed(1000 * seed + place.pipe))
    tied = TiedLayerSpec("vocabulary", Vocabulary, sizes, parallel)
    blocks = [LayerSpec(block, sizes, parallel) for _ in range(sizes.layers)]
    layers = [tied, LayerSpec(Positions, sizes, parallel), *blocks, LayerSpec(Norm, sizes, parallel), tied]
    model = PipelineModule(layers, topology=topology, loss_fn=loss, partition_method="uniform")
    parallel.group = model.mpu().get_slice_parallel_group()
    return model


def batch(sizes: Sizes, step: int, samples: int) -> tuple[Tensor, Tensor]:
    """Sequences that count in random strides: quickly learnt, so that a wrong resume shows in the loss."""
    generator = torch.Generator().manual_seed(step)
    starts, strides = (torch.randint(1, high, (samples, 1), generator=generator) for high in (sizes.vocabulary, 4))
    tokens = (starts + strides * torch.arange(sizes.context + 1)) % sizes.vocabulary
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def micro_batches(engine: Any, sizes: Sizes) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's part of the next step's batch, which is the same on every layout."""
    tokens, targets = batch(sizes, engine.global_steps, engine.train_batch_size())
    rank, ranks = engine.mpu.get_data_parallel_rank(), engine.mpu.get_data_parallel_world_size()
    size = engine.train_micro_batch_size_per_gpu()
    return zip(tokens.chunk(ranks)[rank].split(size), targets.chunk(ranks)[rank].split(size), strict=True)
