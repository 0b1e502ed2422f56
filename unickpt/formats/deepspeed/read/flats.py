"""The optimizer's flat buffers, cut back into parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from unickpt.core.dtypes import itemsize
from unickpt.core.flat import Flat
from unickpt.core.geometry import Shape
from unickpt.core.optimizer_state import PartitionKey, RankOptimizer, list_element_wise_options, report_not_element_wise
from unickpt.core.placement import MASTER
from unickpt.core.records import Span
from unickpt.core.report import Issue
from unickpt.core.training import Group
from unickpt.core.view import Shard
from unickpt.errors import RESTORE, DamagedCheckpointError
from unickpt.formats.deepspeed.read import experts
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.formats.deepspeed.read.stage_shards import StageShards
from unickpt.formats.deepspeed.read.zero_shard import SavedPartition, ShardHeader, ZeroShard
from unickpt.formats.options import ReadOptions
from unickpt.frameworks.deepspeed.config import MOMENTUM, is_offloaded, is_whole_matrix_group
from unickpt.frameworks.deepspeed.experts import get_group_ep_size, parse_expert_name, to_global_name


@dataclass
class FlatBuffer:
    """One flat buffer, and the shards that hold its partitions."""

    number: int
    flat: Flat
    shards: list[ZeroShard]
    dtypes: dict[str, str]
    model_path: str
    whole_state: str | None = None  # each rank has it for the whole of every parameter that it touches
    parameters: list[tuple[str, int, Shard]] = field(default_factory=list)  # name, TP rank, master

    @cached_property
    def partitions(self) -> dict[str, "_Partitions"]:
        return {state: _Partitions(self, state) for state in self.dtypes}

    def share(self, rank: int) -> PartitionKey:
        return PartitionKey.of([name for name, _, _ in self.parameters], self.flat, rank, (self.flat.width,))

    def least(self, state: str, rank: int) -> int:
        """How many elements of a state a rank has, without padding."""
        if state == self.whole_state:
            return sum(self.flat.numels[at] for at in self.flat.touched_by(rank))
        return self.flat.unpadded_width(rank)

    def span(self, state: str, rank: int) -> Span:
        shard, least = self.shards[rank], self.least(state, rank)
        partitions = shard.header.partitions
        partition = partitions[self.number] if self.number < len(partitions) else None
        tensor = partition.states.get(state) if partition else None
        if partition is None or tensor is None or tensor.dtype != self.dtypes[state]:
            cause = f"lacks the {self.dtypes[state]} state {state} that {self.shards[0].path} has"
        elif partition.ranks != self.flat.ranks:
            cause = f"is one of {partition.ranks} partitions, but {self.model_path} has {self.flat.ranks}"
        elif not least <= prod(tensor.shape) <= max(least, self.flat.width):
            cause = (
                f"has {prod(tensor.shape)} elements of {state} in group {self.number}, but the parameters in "
                f"{self.model_path} give this rank {least}"
            )
        else:
            return tensor.span
        raise _misfit(shard, cause)


def _misfit(shard: ZeroShard, cause: str) -> DamagedCheckpointError:
    """The model file may be the wrong one too, so this does not blame the shard alone."""
    problem = f"{shard.path}: {cause}. It is from another rank or another run. {RESTORE}"
    return DamagedCheckpointError(*shard.header.suspects, problem)


@dataclass(eq=False, slots=True)
class _Partitions:
    buffer: FlatBuffer
    state: str
    _latest: tuple[int, Span] | None = None  # neighbouring tensors ask for the same

    def __getitem__(self, rank: int) -> Span:
        if (latest := self._latest) is None or latest[0] != rank:
            self._latest = latest = rank, self.buffer.span(self.state, rank)
        return latest[1]


class FlatReader:
    """Opens one shard for each model-parallel rank. The rest is arithmetic."""

    def __init__(self, save: RankFiles, expert_counts: dict[str, int], options: ReadOptions) -> None:
        self._save = save
        self._expert_counts = expert_counts
        self._weights_only = options.weights_only
        self._config = save.models[0].config or options.live_config
        self._autoep = experts.read_autoep_layers(save)
        self.buffers: list[FlatBuffer] = []
        self.not_reshardable: list[Issue] = []
        self.ep = 1

    def read_stage(self, stage: int, flats: list[list[dict[str, Shape]]]) -> tuple[dict[str, StageShards], list[Group]]:
        """A stage's trained tensors and its groups. `flats` lists each TP rank's flat buffers."""
        held: dict[str, StageShards] = {}
        shards = [self._save.shards[mp] for mp in self._save.mp_ranks(stage)]
        groups = [Group(options, []) for options in shards[0][0].header.group_options]
        for tp, mp in enumerate(self._save.mp_ranks(stage)):
            header, model_path = shards[tp][0].header, self._save.models[mp].path
            if len(header.partitions) != len(flats[tp]):
                raise DamagedCheckpointError(
                    f"{shards[tp][0].path}: has {len(header.partitions)} flat buffers, but {model_path} lists "
                    f"{len(flats[tp])}. One of them is from another run. {RESTORE}"
                )
            for number, (shapes, partition) in enumerate(zip(flats[tp], header.partitions, strict=True)):
                ep = self._ep_size(shapes, partition, header.group_options[partition.group])
                for tp_rank, ep_rank, owners in self._holders(shards, tp, ep, partition.ranks):
                    buffer = self._buffer(number, shapes, partition, owners, model_path, header)
                    for at, (local_name, shape) in enumerate(shapes.items()):
                        name = self._global_name(local_name, ep_rank, ep or 1)
                        if name not in held:
                            held[name] = StageShards("trained", stage, is_whole=tp_rank is None)
                            held[name].scalars = {} if self._weights_only else partition.scalars
                            groups[partition.group].names.append(name)
                        rank = tp * (ep or 1) + ep_rank if name in self._autoep else tp
                        held[name].shards[rank] = _shards_of(buffer, at, shape)
                        buffer.parameters.append((name, tp, held[name].shards[rank][MASTER]))
        for name in held.keys() & self._autoep.keys():
            shapes_by_rank = [states[MASTER].shape for states in held[name].shards.values()]
            held[name].expert_tiling = self._autoep[name].tiling(shapes_by_rank)
        return held, groups

    def _global_name(self, name: str, ep_rank: int, ep: int) -> str:
        parsed = parse_expert_name(name)
        return to_global_name(name, ep_rank, self._expert_counts[parsed[0]] // ep) if parsed else name

    def _ep_size(self, shapes: dict[str, Shape], partition: SavedPartition, options: dict[str, object]) -> int | None:
        """None for a buffer without experts."""
        name = next(iter(shapes), "")
        if name in self._autoep:
            return len(self._autoep[name].experts_by_rank)
        if parse_expert_name(name):
            return get_group_ep_size(options) or self._ep_from_files(partition)
        return None

    def _ep_from_files(self, partition: SavedPartition) -> int:
        layout = self._save.layout
        writers = {
            mp for mp, layer, expert in self._save.folder.experts if (layer, expert) == (0, 0) and mp < layout.tp
        }
        return layout.dp * (1 if len(writers) == layout.tp else layout.tp) // partition.ranks

    def _holders(
        self, shards: list[list[ZeroShard]], tp: int, ep: int | None, replicas: int
    ) -> Iterator[tuple[int | None, int, list[ZeroShard]]]:
        if ep is None:
            yield tp, 0, shards[tp]
            return
        self.ep = max(self.ep, ep)
        for tp_rank, ep_rank, ranks in experts.list_expert_holders(self._save, self._config, ep, replicas):
            if (tp_rank or 0) == tp:
                yield tp_rank, ep_rank, [shards[owner_tp][dp] for owner_tp, dp in ranks]

    def _buffer(
        self,
        number: int,
        shapes: dict[str, Shape],
        partition: SavedPartition,
        owners: list[ZeroShard],
        model: str,
        first: ShardHeader,
    ) -> FlatBuffer:
        numels = [prod(shape) for shape in shapes.values()]
        if partition.paddings and len(partition.paddings) != len(numels):
            cause = f"has {len(partition.paddings)} parameters in group {number}, but {model} lists {len(numels)}"
            raise _misfit(owners[0], cause)
        z3 = first.stage == 3
        flat = Flat.stage3(numels, len(owners)) if z3 else Flat.stage2(numels, len(owners), partition.paddings)
        master = prod(partition.states[MASTER].shape)
        fitting = {
            name: tensor for name, tensor in partition.states.items() if prod(tensor.shape) in (master, flat.width)
        }
        buffer = FlatBuffer(number, flat, owners, {}, model)
        is_sliced = first.stage in (3, None) or is_offloaded(self._config)
        if (
            is_whole_matrix_group(first.group_options[partition.group])
            and not is_sliced
            and MOMENTUM in partition.states
        ):
            buffer.whole_state, momentum = MOMENTUM, partition.states[MOMENTUM]
            fitting.pop(MOMENTUM, None)
            if (least := buffer.least(MOMENTUM, 0)) <= prod(momentum.shape) <= max(least, flat.width):
                fitting[MOMENTUM] = momentum
        unusable = partition.unusable + [name for name in partition.states if name not in fitting]
        unusable += list_element_wise_options(first.group_options[partition.group], (master, flat.width))
        if unusable and not self._weights_only:
            self.not_reshardable.append(report_not_element_wise(owners[0].path, unusable))
        # What seems element-wise beside such state, such as a small partition's scales, is not so on every rank.
        states = [MASTER] if self._weights_only or unusable else fitting
        buffer.dtypes = {name: fitting[name].dtype for name in states}
        self.buffers.append(buffer)
        return buffer


def _shards_of(buffer: FlatBuffer, parameter: int, shape: Shape) -> dict[str, Shard]:
    shards = {}
    for state, dtype in buffer.dtypes.items():
        stream = buffer.flat.whole_stream if state == buffer.whole_state else buffer.flat.stream
        shards[state] = Shard.dense(stream(parameter, buffer.partitions[state], itemsize(dtype)), dtype, shape)
    return shards


@dataclass(frozen=True)
class ShardOptimizers:
    """Gives each rank's optimizer as it is in its shard."""

    shards: list[list[ZeroShard]]
    buffers: list[FlatBuffer]

    def __call__(self, mp: int, dp: int, ep: int) -> RankOptimizer | None:
        shard = self.shards[mp][dp]
        if isinstance(shard.header.base_state, list):
            return None
        own = sorted((buffer for buffer in self.buffers if shard in buffer.shards), key=lambda buffer: buffer.number)
        shares = [buffer.share(buffer.shards.index(shard)) for buffer in own]
        return RankOptimizer(shares, shard.header.base_state, shard.path)
