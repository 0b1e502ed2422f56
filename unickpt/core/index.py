"""A checkpoint as an index: where every tensor's bytes lie, and the training state as plain data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal, NamedTuple

from unickpt.core.geometry import Box, Shape
from unickpt.core.objects import as_count, fields, fingerprint
from unickpt.core.optimizer_state import STEP as STEP
from unickpt.core.optimizer_state import RankOptimizer, Uncuttable
from unickpt.core.placement import MASTER, VALUE, Placement
from unickpt.core.view import View
from unickpt.errors import UnickptError, UnsupportedCheckpointError, raise_all

Role = Literal["trained", "frozen", "buffer"]
EXTRA_STATE = "_extra_state"


def is_extra_state(name: str) -> bool:
    """Megatron-Core adds the layer's number after a slash."""
    return name.partition("/shard_")[0].endswith(EXTRA_STATE)


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    zero_stage: int | None = 0  # None if DeepSpeed did not save it

    def __str__(self) -> str:
        experts = f" (EP{self.ep})" if self.ep > 1 else ""
        if self.zero_stage is None:
            return f"saved by {self.dp} rank{'s' * (self.dp > 1)}"
        return f"TP{self.tp} x PP{self.pp} x DP{self.dp}{experts}, ZeRO-{self.zero_stage}"


@dataclass
class Tensor:
    name: str
    role: Role
    states: dict[str, View]  # the master and the optimizer's states if trained, else the value
    placement: Placement
    dtype: str  # as the model holds it
    scalars: dict[str, Any] = field(default_factory=dict)  # optimizer state that is not element-wise, such as the step
    stages: tuple[int, ...] = (0,)
    working: View | None = None  # the model's own copy of a trained weight, where it was saved

    @property
    def weight_state(self) -> str:
        return MASTER if self.role == "trained" else VALUE

    @property
    def weight(self) -> View:
        return self.states[self.weight_state]

    @property
    def shape(self) -> Shape:
        """Without vocabulary padding."""
        padded, rows = self.weight.shape, self.placement.vocab_size
        return padded if rows is None else (rows, *padded[1:])

    def unpadded(self, state: str) -> View:
        return self.states[state].crop(Box.whole(self.shape))


@dataclass
class Group:
    options: dict[str, Any]
    names: list[str]


@dataclass
class RankState:
    """What one model-parallel rank saved beside its tensors."""

    engine: dict[str, Any]  # DeepSpeed's own: counters, scheduler, configuration
    client: dict[Any, Any]


class DcpItem(NamedTuple):
    path: tuple[str | int, ...] | None  # in the nested state dict, if the checkpoint records it
    value: Any  # a view, or inert data


class FileCheck(NamedTuple):
    """`run` opens one file and yields what makes it implausible or ties it to its layout, or raises if it is unusable.

    The headers that it parses stay in `attribute` of each of the `holders`. Another process can hand them over.
    """

    run: Callable[[], Iterable[str | Uncuttable]]
    holders: Sequence[object]
    attribute: str


@dataclass
class Index:
    path: str
    format: str
    producer: str = ""
    deepspeed_version: str | None = None
    layout: Layout = field(default_factory=Layout)
    precision: str = "float32"
    optimizer: str = ""

    tensors: dict[str, Tensor] = field(default_factory=dict)  # in the model's order
    aliases: dict[str, str] = field(default_factory=dict)
    spare_copies: list[View] = field(default_factory=list)  # of tied tensors; only `verify` reads them
    absent: list[str] = field(default_factory=list)  # named, but saved without data
    frozen_excluded: bool = False
    extra_state: dict[str, list[Any]] = field(default_factory=dict)  # one value for each TP rank

    stage_groups: list[list[Group]] = field(default_factory=list)  # for each pipeline stage, as saved
    optimizer_state: dict[str, Any] = field(default_factory=dict)  # loss scaler, clipping
    inferred_options: dict[str, Any] = field(default_factory=dict)  # ZeRO's, as far as the shards show them
    layer_files: dict[int, int] = field(default_factory=dict)  # the stage of each pipeline layer that wrote a file
    ranks: list[RankState] = field(default_factory=list)
    dp_clients: dict[tuple[int, int], Callable[[], dict[Any, Any]]] = field(default_factory=dict)  # by (mp, dp > 0)

    dcp_items: dict[str, DcpItem] = field(default_factory=dict)  # a DCP's own keys, to write them again
    side_files: list[str] = field(default_factory=list)  # what has to lie beside those

    rules_used: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # signs of damage that --no-strict may overrule
    obstacles: list[UnickptError] = field(default_factory=list)  # it can be described and verified, but not used
    uncuttable: list[Uncuttable] = field(default_factory=list)
    rank_optimizer: Callable[[int, int, int], RankOptimizer | None] | None = None  # by MP, DP and EP rank
    left_out: dict[str, UnickptError] = field(default_factory=dict)  # client state that is unsafe, by key
    module_versions: dict[str, Any] = field(default_factory=dict)  # a state dict's `_metadata`
    job_names: dict[str, str] = field(default_factory=dict)  # the parameters' own, where the saved keys are shorter
    other_engines: list["Index"] = field(default_factory=list)  # that are written along with it
    files: list[str] = field(default_factory=list)
    stamps: dict[str, tuple[int, int]] = field(default_factory=dict)  # of `files`, from before they were opened
    checks: dict[str, FileCheck] = field(default_factory=dict)

    @property
    def refusals(self) -> list[UnickptError]:
        """All that stands in the way of using it on any layout."""
        return [*self.obstacles, *map(self.refusal_of, self.uncuttable[:1])]

    def refusal_of(self, state: Uncuttable) -> UnsupportedCheckpointError:
        layout = "" if self.layout.zero_stage is None else f" ({self.layout})"
        return UnsupportedCheckpointError(
            f"{state} It resumes only with the parameter groups and the layout that saved it{layout}. To keep the "
            "weights and start the optimizer afresh, use `unickpt convert --weights-only`, or "
            "load_optimizer_states=False in the job."
        )

    def require_usable(self) -> None:
        raise_all(self.refusals)

    def find(self, name: str) -> Tensor | None:
        return self.tensors.get(self.aliases.get(name, name))

    def with_role(self, role: Role) -> list[Tensor]:
        return [tensor for tensor in self.tensors.values() if tensor.role == role]

    def nearest_rank(self, layout: Layout, stage: int, tp_rank: int) -> int:
        """The saved model-parallel rank whose own state goes to this one of another layout."""
        saved = self.layout
        mp = stage * saved.pp // layout.pp * saved.tp + tp_rank * saved.tp // layout.tp
        return min(mp, max(len(self.ranks) - 1, 0))

    def engine_value(self, key: str) -> Any:
        return self.ranks[0].engine.get(key) if self.ranks else None

    @property
    def client_state(self) -> dict[Any, Any]:
        return self.ranks[0].client if self.ranks else {}

    @property
    def state_names(self) -> list[str]:
        """The optimizer's element-wise states."""
        names = (state for tensor in self.with_role("trained") for state in tensor.states if state != MASTER)
        return list(dict.fromkeys(names))

    @property
    def steps(self) -> dict[str, int]:
        """The optimizer's count for each parameter. It lies in the state, or in the group (apex), or nowhere."""
        found = {
            name: group.options.get(STEP) for groups in self.stage_groups for group in groups for name in group.names
        }
        found |= {name: tensor.scalars[STEP] for name, tensor in self.tensors.items() if STEP in tensor.scalars}
        counts = {key: as_count(step) for key, step in {id(step): step for step in found.values()}.items()}
        return {name: count for name, step in found.items() if (count := counts[id(step)]) is not None}

    @property
    def optimizer_step(self) -> int | None:
        return max(self.steps.values(), default=None)

    @property
    def config(self) -> dict[str, Any]:
        """DeepSpeed's. Empty if the job gave it as a path."""
        return fields(self.engine_value("ds_config"))

    @property
    def zero_options(self) -> dict[str, Any]:
        return fields(self.config.get("zero_optimization")) if self.config else self.inferred_options

    @property
    def batch_size(self) -> int | None:
        """The global one, if the configuration was saved and gives it."""
        config = self.config
        factors = [config.get("train_batch_size")]
        if factors == [None]:
            keys = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
            factors = [config.get(keys[0]), config.get(keys[1], 1), self.layout.dp]
        sizes = [factor for factor in factors if type(factor) is int and 0 < factor < 2**40]
        return prod(sizes) if sizes == factors else None

    @property
    def loss_scaler(self) -> dict[str, Any]:
        return fields(self.optimizer_state.get("loss_scaler"))

    @property
    def groups(self) -> list[Group]:
        """The groups of all stages as one list. A stage drops its empty groups, so positions do not identify them."""
        merged: list[Group] = []
        for groups in self.stage_groups:
            position = 0
            for group in groups:
                wanted = fingerprint(group.options)
                same = [at for at in range(position, len(merged)) if fingerprint(merged[at].options) == wanted]
                if same:
                    position = same[0]
                    merged[position].names = list(dict.fromkeys(merged[position].names + group.names))
                else:
                    merged.insert(position, Group(group.options, list(group.names)))
                position += 1
        return merged
