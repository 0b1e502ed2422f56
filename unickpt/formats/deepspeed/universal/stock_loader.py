"""Where DeepSpeed's own universal loader goes wrong, which no converter can fix."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from unickpt.core.index import Framework, Index
from unickpt.core.objects import StoredTensor, fingerprint
from unickpt.core.optimizer_state import STEP
from unickpt.core.tensor import Tensor
from unickpt.errors import UnsupportedCheckpointError, listed
from unickpt.frameworks.deepspeed.config import get_zero_options, is_whole_matrix_group
from unickpt.frameworks.deepspeed.experts import parse_expert_name
from unickpt.frameworks.deepspeed.info import Version, parse_release
from unickpt.frameworks.megatron.args import format_launch_advice, get_megatron

_STAGE3_READS_DICTS = (0, 19, 3)
_STAGE3_READS_ALL_GROUPS = (0, 18)
_DEFAULT_SUB_GROUP = 10**9
_RESTORES_BUFFERS = (0, 20)
_TAKES_ONE_FORM = _NEWEST = (0, 20, 4)


@dataclass(frozen=True)
class Loader:
    """A detail: the release of DeepSpeed that a universal folder is written for."""

    version: Version
    why: Literal["as asked", "the installed one", "the newest that unickpt knows"]

    @property
    def takes_one_form(self) -> bool:
        """Earlier releases need a form of the files for each stage. Later ones load either, but not both together."""
        return self.version >= _TAKES_ONE_FORM

    def wants_bare_tensors(self, index: Index) -> bool:
        """The early ZeRO-3 loaders do, and stages 1 and 2 then fail aloud."""
        return self.version < _STAGE3_READS_DICTS and (self.why == "as asked" or index.layout.zero_stage == 3)


class Limit(NamedTuple):
    """Something that the loader gets wrong or refuses."""

    text: str
    is_fatal: bool = False  # a job with the source's own settings would fail, or resume from other state


def find_loader(given: str | None) -> Loader:
    if given:
        return Loader(parse_release(given), "as asked")
    from importlib import metadata

    installed = next(iter(metadata.distributions(name="deepspeed")), None)
    if installed and (version := parse_release(installed.version)):
        return Loader(version, "the installed one")
    return Loader(_NEWEST, "the newest that unickpt knows")


def get_loader(index: Index) -> Loader:
    return index.detail(Loader) or find_loader(None)


def refuse_wrong_resume(index: Index) -> None:
    if faults := [limit.text for limit in list_limits(index) if limit.is_fatal]:
        raise UnsupportedCheckpointError(
            f"{index.path}: DeepSpeed's own universal loader would not resume this run rightly. {' '.join(faults)} "
            "`unickpt reshape` writes a checkpoint that does resume, and the plugin (`python -m unickpt.run SCRIPT`) "
            "needs no conversion. --to universal writes the folder all the same."
        )


def count_rows_at_tp1(index: Index, tensor: Tensor) -> int:
    """The rows of a vocabulary that the stock loaders get. They add rows or take them as they are, but drop none."""
    placement = tensor.placement
    if placement.vocab_multiple:
        return placement.padded_vocab(1)
    return tensor.weight.shape[0] if index.layout.tp == 1 else tensor.shape[0]


def format_advice(index: Index, folder: str, has_limits: bool) -> list[str]:
    way = format_launch_advice(index, folder, "--universal-checkpoint") or (
        'put "checkpoint": {"load_universal": true} in the DeepSpeed config, and call '
        f"engine.load_checkpoint({folder!r})"
    )
    loader = get_loader(index)
    lines = [
        f"To resume, {way}.",
        "Take that out again after the job's first save, or a restart goes back to this step.",
        f"It is for DeepSpeed {'.'.join(map(str, loader.version))}, {loader.why}. For another, give --for-deepspeed.",
    ]
    heading = "Mind these limits of DeepSpeed's own universal loader, which `python -m unickpt.run` does not have:"
    return [*lines, "", heading] if has_limits else lines


def list_limits(index: Index) -> list[Limit]:
    """The limits that bear on this checkpoint."""
    loader = get_loader(index)
    return [
        *_release_limits(index, loader),
        *(_later_limits(index) if loader.takes_one_form else _earlier_limits(index)),
        *_stage3_limits(index),
        *_lost_state(index),
        *_layout_limits(index),
        *_tp_limits(index),
    ]


def _release_limits(index: Index, loader: Loader) -> Iterator[Limit]:
    if index.layout.zero_stage == 0:
        yield Limit(
            "Resume with a ZeRO stage of 1 or more. At this run's stage 0, DeepSpeed 0.20 reads no weights from this "
            "folder, and with load_module_only or load_optimizer_states=False it still reports success.",
            is_fatal=True,
        )
    if loader.wants_bare_tensors(index):
        yield Limit("This folder holds bare tensors, for ZeRO-3 only. For stages 1 and 2, give --for-deepspeed 0.19.3.")
    elif loader.version < _STAGE3_READS_DICTS:
        yield Limit("This folder is for stages 1 and 2. For ZeRO-3, give --for-deepspeed with your release.")
    if loader.version < _STAGE3_READS_ALL_GROUPS:
        yield Limit(
            "Before 0.18, the ZeRO-3 loader is right only on one node, with one parameter group and one sub-group.",
            is_fatal=index.layout.zero_stage == 3,
        )
    if index.model.with_role("buffer") and loader.version < _RESTORES_BUFFERS:
        yield Limit("Before 0.20, it does not restore buffers.", is_fatal=True)


def _lacks_groups(index: Index) -> bool:
    """Whether a pipeline stage has fewer groups than the model."""
    return any(len(groups) < len(index.training.groups) for groups in index.training.stage_groups)


def _later_limits(index: Index) -> Iterator[Limit]:
    moments = {"exp_avg", "exp_avg_sq"}.intersection(index.state_names)
    has_steps = any(STEP in tensor.scalars for tensor in index.tensors.values())
    if len(moments) == 1 or (has_steps and index.state_names and not moments):
        states = listed(index.state_names)
        yield Limit(f"It refuses an optimizer that lacks exp_avg or exp_avg_sq; this one has {states}.", is_fatal=True)
    if _lacks_groups(index):
        yield Limit("It can refuse the scheduler's state, since a pipeline stage lacks one of the groups.")


def _earlier_limits(index: Index) -> Iterator[Limit]:
    groups, is_stage3 = index.training.groups, index.layout.zero_stage == 3
    if _lacks_groups(index) or (index.layout.pp > 1 and len(groups) > 1):
        text = "It matches groups by position, so it is wrong on a pipeline stage that lacks one of them."
        yield Limit(text, is_fatal=_lacks_groups(index))
    if len({fingerprint(group.options) for group in groups}) > 1:
        text = (
            "Under ZeRO-3 it restores only the settings on which all parameter groups agree, and these groups differ."
        )
        yield Limit(text, is_fatal=is_stage3 and len({fingerprint(group.options.get("lr")) for group in groups}) > 1)
    has_tensor_step = any(isinstance(tensor.scalars.get(STEP), StoredTensor) for tensor in index.tensors.values())
    if has_tensor_step and (len(groups) > 1 or is_stage3):
        yield Limit(
            "Under ZeRO-3 with several groups or sub-groups, it gives them one step counter, which torch's optimizers "
            "then advance several times a step.",
            is_fatal=is_stage3 and (len(groups) > 1 or _has_sub_groups(index)),
        )
    for tensor in index.model.with_role("trained"):
        if tensor.placement.vocab_size:
            yield Limit(
                f"Under ZeRO-3 the job must have TP1 and exactly {count_rows_at_tp1(index, tensor)} rows in "
                f"{tensor.name}. Otherwise it can load wrong values into that and every later parameter, with no "
                "error."
            )
            break


def _has_sub_groups(index: Index) -> bool:
    """Whether a job on one rank would have several."""
    size = get_zero_options(index).get("sub_group_size", _DEFAULT_SUB_GROUP)
    numel = sum(tensor.weight.numel for tensor in index.model.with_role("trained"))
    return not isinstance(size, (int, float)) or numel > size


def _stage3_limits(index: Index) -> Iterator[Limit]:
    if index.state_names and set(index.state_names) != {"exp_avg", "exp_avg_sq"}:
        yield Limit(
            f"Under ZeRO-3 it loads exactly exp_avg and exp_avg_sq; this optimizer has {listed(index.state_names)}.",
            is_fatal=index.layout.zero_stage == 3,
        )


def _lost_state(index: Index) -> Iterator[Limit]:
    if frozen := [tensor.name for tensor in index.model.with_role("frozen")]:
        yield Limit(f"It does not restore frozen parameters ({listed(frozen, 3)}).", is_fatal=True)
    if saved := index.model.extra_state:
        is_lost = any(value is not None for values in saved.values() for value in values)
        yield Limit(f"It does not restore extra state ({listed(list(saved), 3)}).", is_fatal=is_lost)
    if scalars := sorted(
        {str(key) for t in index.tensors.values() for key, v in t.scalars.items() if key != STEP and v is not None}
    ):
        yield Limit(f"It does not restore the optimizer's {listed(scalars)}.", is_fatal=True)
    if index.model.with_role("trained") and not index.state_names and index.optimizer_step is None:
        yield Limit("There is no optimizer state: load with load_optimizer_states=False.")
        if index.origin.framework is Framework.PYTORCH:
            yield Limit("Nothing then tells frozen parameters and buffers, which it would not restore.", is_fatal=True)


def _layout_limits(index: Index) -> Iterator[Limit]:
    trained = index.model.with_role("trained")
    if any(parse_expert_name(tensor.name) for tensor in trained):
        yield Limit("It asks for MoE experts by their local numbers, so it is wrong at any EP above 1.", is_fatal=True)
    if any(is_whole_matrix_group(group.options) for group in index.training.groups):
        text = "Under ZeRO-1 and 2 it shards Muon's momentum like the weights, where Muon wants whole matrices."
        yield Limit(text, is_fatal=True)
    if get_zero_options(index).get("round_robin_gradients"):
        yield Limit("It is wrong for a job with round_robin_gradients. Turn that off when you resume.", is_fatal=True)


def _tp_limits(index: Index) -> Iterator[Limit]:
    trained = index.model.with_role("trained")
    if summed := [tensor.name for tensor in trained if tensor.placement.kind == "sum"]:
        text = f"At TP above 1 it gives every rank the whole of a summed tensor ({listed(summed, 3)})."
        yield Limit(text, is_fatal=index.layout.tp > 1)
    if any(tensor.placement.kind == "split" for tensor in trained):
        yield Limit("Under ZeRO-3 it shards for no TP but AutoTP.")
    if any(tensor.placement.kind == "unknown" and len(tensor.shape) > 1 for tensor in trained):
        yield Limit("Nothing says how TP shards this model. For TP above 1 (other than AutoTP), convert with --rules.")
    for tensor in trained:
        placement = tensor.placement
        if placement.vocab_size and placement.vocab_multiple and placement.vocab_size <= placement.vocab_multiple:
            yield Limit(
                "At TP above 1 it takes so small a vocabulary for replicated. Lower --make-vocab-size-divisible-by."
            )
            break
    if get_megatron(index) and any(tensor.placement.vocab_multiple for tensor in trained):
        yield Limit(
            "It keeps the trained vocabulary padding of a TP1 run. Where it adds rows, it fills them with zeros."
        )
