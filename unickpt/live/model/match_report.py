"""Where the model and the checkpoint do not fit, over all ranks."""

from dataclasses import dataclass, field
from typing import Any

from unickpt.core.details import Dispensable
from unickpt.core.index import Index
from unickpt.core.names import is_extra_state, strip_wrappers
from unickpt.errors import ModelMismatchError, PlacementError, listed
from unickpt.frameworks.transformer_engine.encodings import decode, get_recipe
from unickpt.frameworks.transformer_engine.modules import unpickles_state
from unickpt.live.model.hooks import HookEffects
from unickpt.live.model.match import Matches
from unickpt.live.model.tensors import LiveModule, LiveTensor
from unickpt.live.request import Request
from unickpt.models.torchtitan.fused_optimizer import find_fused
from unickpt.sharding.rules import make_rule_examples

_SHOWN_NAMES = 30
_FP8_LIBRARIES = ("transformer_engine.", "megatron.")  # their modules' extra state is FP8's scales, or empty


@dataclass
class MatchReport:
    """The mismatches of one rank, or of all joined. The lists hold the model's names."""

    used: int = 0  # one bit for each name in the checkpoint, which stays small on thousands of ranks
    missing: list[str] = field(default_factory=list)
    missing_trained: list[str] = field(default_factory=list)  # are among those too
    missing_frozen: list[str] = field(default_factory=list)
    missing_extra_state: list[str] = field(default_factory=list)
    missing_fp8_state: list[str] = field(default_factory=list)
    left_as_built: list[str] = field(default_factory=list)
    thawed: list[str] = field(default_factory=list)
    joined_pairs: list[tuple[str, str]] = field(default_factory=list)  # the checkpoint's names, of one live tensor
    lost_ties: list[str] = field(default_factory=list)
    unfilled: list[str] = field(default_factory=list)  # on the meta device, and the checkpoint does not fill them
    misshapen: list[str] = field(default_factory=list)
    longer: list[str] = field(default_factory=list)
    grown: list[str] = field(default_factory=list)
    unplaced: dict[str, str] = field(default_factory=dict)  # the cause, by name

    @classmethod
    def of_matches(cls, index: Index, live: LiveModule, matches: Matches, hooks: HookEffects) -> "MatchReport":
        absent, excused = _find_unmatched(index, live, matches, hooks)
        stateless = {keys[0]: owner for keys, owner in live.stateful if matches.saved_as.keys().isdisjoint(keys)}
        # torchtitan's state dict has a fused parameter in parts, and the load fills the parameter itself.
        filled = [strip_wrappers(member.name) for member in matches.tensors] if live.custom_keys else []
        keys = {strip_wrappers(key): key for key in live.custom_keys}
        parts = {keys[part] for fused in find_fused(filled, keys).values() for part in fused.parts}
        return cls(
            used=sum(
                1 << at for at, name in enumerate([*index.tensors, *index.model.extra_state]) if name in matches.used
            ),
            missing=[member.name for member in absent if member.role != "frozen"]
            + [key for key in live.custom_keys if key not in matches.saved_as and key not in parts],
            missing_trained=[member.name for member in absent if member.role == "trained"],
            missing_frozen=[member.name for member in absent if member.role == "frozen"],
            missing_extra_state=[key for key, owner in stateless.items() if not _is_fp8_layer(owner)],
            missing_fp8_state=[key for key, owner in stateless.items() if _is_fp8_layer(owner)],
            left_as_built=[member.name for member in excused],
            thawed=[
                m.name for m, tensor in matches.tensors.items() if m.role == "trained" and tensor.role != "trained"
            ],
            joined_pairs=matches.joined,
        )

    @classmethod
    def joined(cls, parts: list["MatchReport"]) -> "MatchReport":
        whole = cls()
        for part in parts:
            whole.used |= part.used
            whole.unplaced |= part.unplaced
        for key, value in vars(whole).items():
            if isinstance(value, list):
                value += dict.fromkeys(name for part in parts for name in getattr(part, key))
        return whole

    def check(self, index: Index, request: Request, unequal: list[str]) -> list[str]:
        """Raises if the load must not continue. Returns what is worth saying. `unequal` are some of `joined_pairs`."""
        unused = [name for at, name in enumerate([*index.tensors, *index.model.extra_state]) if not self.used >> at & 1]
        is_needless = {name: is_extra_state(name) and _is_fp8_or_empty(index, name) for name in unused}
        unused_fp8_state = [name for name in unused if is_needless[name]]
        unexpected = [name for name in unused if not is_needless[name]]
        if self.unplaced:
            raise PlacementError(*make_rule_examples(self.unplaced))
        tolerable = [
            *_about("The checkpoint lacks", self.missing, "of the model's tensors"),
            *_about("The model lacks", unexpected, "of the checkpoint's tensors"),
            *_about("The checkpoint lacks", self.missing_extra_state, "modules' extra state"),
            *_about("The model ties", unequal, "pairs that differ in the checkpoint"),
            *_about("The run tied", self.lost_ties, "sets of parameters that the job trains apart"),
        ]
        fatal = _about("The shapes differ for", [*self.misshapen, *self.longer], "of the tensors")
        fatal += _about("Nothing gives values to", self.unfilled, "tensors on the meta device")
        trained = {tensor.name for tensor in index.model.with_role("trained")}
        wanted = trained or set(index.tensors)
        matches_nothing = bool(wanted) and wanted <= set(unexpected) and request.custom_load_fn is None
        strictly = request.match_strictly or (
            request.needs_trained and (self.missing_trained or unequal or self.lost_ties)
        )
        if fatal or (tolerable and (strictly or matches_nothing)):
            advice = "Build the model that was saved; rename= maps names that have changed."
            if self.longer:
                advice += " If you have added rows, as for new tokens, grow=True (--grow) keeps the saved ones."
            if self.lost_ties:
                advice += " Tie the parameters again before you build the optimizer."
            if unequal:
                advice += " Untie these parameters, since one would get the other's values."
            if self.unfilled:
                advice += " A tensor that the checkpoint does not fill has to be built on a real device."
            if not (fatal or matches_nothing or unequal or request.needs_trained):
                advice += " load_module_strict=False loads the rest."
            raise ModelMismatchError(
                f"{index.path}: does not fit the model. Nothing was loaded. {advice}", *fatal, *tolerable
            )
        return [
            *tolerable,
            *_about(
                "The model has grown in",
                self.grown,
                "tensors, whose new elements keep their values and have zero moments",
                len(self.grown),
            ),
            *_about("The checkpoint lacks", self.missing_frozen, "frozen parameters, which keep their values", 3),
            *_about("The checkpoint lacks", self.left_as_built, "tensors that the model does without", 3),
            *_about("The checkpoint lacks", self.missing_fp8_state, "modules' FP8 state, which is reset", 3),
            *_about("The model has no place for", unused_fp8_state, "modules' FP8 state", 3),
            *_about("The checkpoint has no optimizer state for", self.thawed, "parameters, whose state is reset", 3),
        ]


def _is_fp8_layer(module: Any) -> bool:
    return bool(type(module).set_extra_state.__module__.startswith(_FP8_LIBRARIES)) or unpickles_state(module)


def _is_fp8_or_empty(index: Index, name: str) -> bool:
    """Whether saved extra state means nothing to a layer of another library."""
    decoded = (decode(value, index.path) for value in index.model.extra_state[name])
    return all(each.state is None or each.encoding == "empty tensor" or get_recipe(each.state) for each in decoded)


def _find_unmatched(
    index: Index, live: LiveModule, matches: Matches, hooks: HookEffects
) -> tuple[list[LiveTensor], ...]:
    """Those that are missed, and those that the model does without."""
    absent = [m for m in live.tensors.values() if m not in matches.tensors and m not in hooks.supplied]
    absent = [member for member in absent if 0 not in member.shape and not member.is_never_saved]
    # The saving job's state dict left such a buffer out too.
    optional = index.detail(Dispensable) or Dispensable()
    excused = [
        m
        for m in absent
        if m in hooks.excused or m.name in optional or (m.role == "buffer" and m.name in index.model.absent)
    ]
    return [member for member in absent if member not in excused], excused


def _about(start: str, names: list[str], end: str, shown: int = _SHOWN_NAMES) -> list[str]:
    return [f"{start} {len(names)} {end}: {listed(names, shown)}."] if names else []
