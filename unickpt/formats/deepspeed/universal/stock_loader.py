"""Where DeepSpeed's own universal loader goes wrong, which no converter can mend."""

from collections.abc import Iterator

from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor, fingerprint
from unickpt.core.optimizer_state import STEP
from unickpt.core.tensor import Tensor
from unickpt.errors import listed
from unickpt.frameworks.deepspeed.config import zero_options
from unickpt.frameworks.deepspeed.experts import parse_expert_name
from unickpt.frameworks.deepspeed.info import Version, info_of
from unickpt.frameworks.deepspeed.muon import is_whole_matrix_group
from unickpt.frameworks.megatron.args import launch_advice, megatron_of

STAGE3_READS_DICTS = (0, 19, 3)
_STAGE3_READS_ALL_GROUPS = (0, 18)
_RESTORES_BUFFERS = (0, 20)
_TAKES_ONE_FORM = (0, 20, 4)


def takes_one_form(index: Index, version: Version | None) -> bool:
    """Earlier releases need a form of the files for each stage. Later ones load either, and refuse both together."""
    return (version or info_of(index).release) >= _TAKES_ONE_FORM


def rows_at_tp1(index: Index, tensor: Tensor) -> int:
    """The rows of a vocabulary that the stock loaders get. They add rows or take them as they are, but drop none."""
    placement = tensor.placement
    if placement.vocab_multiple:
        return placement.padded_vocab(1)
    return tensor.weight.shape[0] if index.layout.tp == 1 else tensor.shape[0]


def advice(index: Index, version: Version | None, folder: str, has_limits: bool) -> list[str]:
    way = launch_advice(index, folder, "--universal-checkpoint") or (
        'put "checkpoint": {"load_universal": true} in the DeepSpeed config, and call '
        f"engine.load_checkpoint({folder!r})"
    )
    lines = [
        f"To resume, {way}.",
        "Take that out again after the job's first save, or a restart goes back to this step.",
    ]
    if not version and takes_one_form(index, version):
        lines.append("For ZeRO-3 on DeepSpeed before 0.20.4, convert with --for-deepspeed and that version.")
    elif not version:
        lines.append("DeepSpeed 0.20.4 and later refuse this folder. For them, convert with --for-deepspeed 0.20.4.")
    heading = "Mind these limits of DeepSpeed's own universal loader, which `python -m unickpt.run` does not have:"
    return [*lines, "", heading] if has_limits else lines


def loader_limits(index: Index, version: Version | None) -> list[str]:
    """The limits that bear on this checkpoint."""
    return [
        *_release_limits(index, version),
        *(_later_limits(index) if takes_one_form(index, version) else _earlier_limits(index)),
        *_stage3_limits(index),
        *_lost_state(index),
        *_layout_limits(index),
        *_tp_limits(index),
    ]


def _release_limits(index: Index, version: Version | None) -> Iterator[str]:
    producer = info_of(index).release
    if index.layout.zero_stage == 0:
        yield (
            "Resume with a ZeRO stage of 1 or more. At this run's stage 0, DeepSpeed 0.20 reads no weights from this "
            "folder, and with load_module_only or load_optimizer_states=False it still reports success."
        )
    if version is None and producer and producer < STAGE3_READS_DICTS:
        yield (
            f"The source is from DeepSpeed {info_of(index).version}. To resume under ZeRO-3 on a release before "
            f"0.19.3, convert with --for-deepspeed {info_of(index).version}. Stages 1 and 2 need no flag."
        )
    if version and version < STAGE3_READS_DICTS:
        yield "This folder holds bare tensors, for ZeRO-3 only. For stages 1 and 2, convert without --for-deepspeed."
    if version and version < _STAGE3_READS_ALL_GROUPS:
        yield "Before 0.18, the ZeRO-3 loader is right only on one node, with one parameter group and one sub-group."
    if index.model.with_role("buffer") and (version or producer or _RESTORES_BUFFERS) < _RESTORES_BUFFERS:
        yield "Before 0.20, it does not restore buffers."


def _lacks_groups(index: Index) -> bool:
    """Whether a pipeline stage has fewer groups than the model."""
    return any(len(groups) < len(index.training.groups) for groups in index.training.stage_groups)


def _later_limits(index: Index) -> Iterator[str]:
    moments = {"exp_avg", "exp_avg_sq"}.intersection(index.state_names)
    has_steps = any(STEP in tensor.scalars for tensor in index.tensors.values())
    if len(moments) == 1 or (has_steps and index.state_names and not moments):
        yield f"It refuses an optimizer that lacks exp_avg or exp_avg_sq; this one has {listed(index.state_names)}."
    if _lacks_groups(index):
        yield "It can refuse the scheduler's state, since a pipeline stage lacks one of the groups."


def _earlier_limits(index: Index) -> Iterator[str]:
    groups = index.training.groups
    if _lacks_groups(index) or (index.layout.pp > 1 and len(groups) > 1):
        yield "It matches groups by position, so it is wrong on a pipeline stage that lacks one of them."
    if len({fingerprint(group.options) for group in groups}) > 1:
        yield "Under ZeRO-3 it restores only the settings on which all parameter groups agree, and these groups differ."
    has_tensor_step = any(isinstance(tensor.scalars.get(STEP), StoredTensor) for tensor in index.tensors.values())
    if has_tensor_step and (len(groups) > 1 or index.layout.zero_stage == 3):
        yield (
            "Under ZeRO-3 with several groups or sub-groups, it gives them one step counter, which torch's optimizers "
            "then advance several times a step."
        )
    for tensor in index.model.with_role("trained"):
        if tensor.placement.vocab_size:
            yield (
                f"Under ZeRO-3 the job must have TP1 and exactly {rows_at_tp1(index, tensor)} rows in {tensor.name}. "
                "Otherwise it can load wrong values into that and every later parameter, with no error."
            )
            break


def _stage3_limits(index: Index) -> Iterator[str]:
    if index.state_names and set(index.state_names) != {"exp_avg", "exp_avg_sq"}:
        yield f"Under ZeRO-3 it loads exactly exp_avg and exp_avg_sq; this optimizer has {listed(index.state_names)}."


def _lost_state(index: Index) -> Iterator[str]:
    if frozen := [tensor.name for tensor in index.model.with_role("frozen")]:
        yield f"It does not restore frozen parameters ({listed(frozen, 3)})."
    if index.model.extra_state:
        yield f"It does not restore extra state ({listed(list(index.model.extra_state), 3)})."
    if scalars := sorted(
        {str(key) for t in index.tensors.values() for key, v in t.scalars.items() if key != STEP and v is not None}
    ):
        yield f"It does not restore the optimizer's {listed(scalars)}."
    if index.model.with_role("trained") and not index.state_names and index.optimizer_step is None:
        yield "There is no optimizer state: load with load_optimizer_states=False."


def _layout_limits(index: Index) -> Iterator[str]:
    trained = index.model.with_role("trained")
    if any(parse_expert_name(tensor.name) for tensor in trained):
        yield "It asks for MoE experts by their local numbers, so it is wrong at any EP above 1."
    if any(is_whole_matrix_group(group.options) for group in index.training.groups):
        yield "Under ZeRO-1 and 2 it cuts Muon's momentum like the weights, where Muon wants whole matrices."
    if zero_options(index).get("round_robin_gradients"):
        yield "It is wrong for a job with round_robin_gradients. Turn that off when you resume."


def _tp_limits(index: Index) -> Iterator[str]:
    trained = index.model.with_role("trained")
    if summed := [tensor.name for tensor in trained if tensor.placement.kind == "sum"]:
        yield f"At TP above 1 it gives every rank the whole of a summed tensor ({listed(summed, 3)})."
    if any(tensor.placement.kind == "split" for tensor in trained):
        yield "Under ZeRO-3 it cuts for no TP but AutoTP."
    if any(tensor.placement.kind == "unknown" and len(tensor.shape) > 1 for tensor in trained):
        yield "Nothing says how TP cuts this model. For TP above 1 (other than AutoTP), convert with --rules."
    for tensor in trained:
        placement = tensor.placement
        if placement.vocab_size and placement.vocab_multiple and placement.vocab_size <= placement.vocab_multiple:
            yield "At TP above 1 it takes so small a vocabulary for replicated. Lower --make-vocab-size-divisible-by."
            break
    if megatron_of(index) and any(tensor.placement.vocab_multiple for tensor in trained):
        yield "It keeps the trained vocabulary padding of a TP1 run. Where it adds rows, it fills them with zeros."
