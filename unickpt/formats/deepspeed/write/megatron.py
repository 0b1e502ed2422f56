"""What Megatron-DeepSpeed and GPT-NeoX read beside the engine's state, for a new layout."""

import os
from dataclasses import dataclass, replace
from typing import Any

from unickpt.containers.output_file import OutputFile, PlainFile
from unickpt.core.geometry import round_up
from unickpt.core.index import Index
from unickpt.core.layout import Layout
from unickpt.core.objects import fields
from unickpt.frameworks.megatron.args import get_iteration, get_megatron, parse_megatron
from unickpt.frameworks.megatron.rng import make_random_states
from unickpt.frameworks.neox.settings import CONFIGS, FOLDER, with_layout
from unickpt.models import neox
from unickpt.models.vocabulary import with_multiple


@dataclass(frozen=True)
class Relayout:
    """The changes to their checkpoints for a new layout. It leaves any other job's as it is."""

    index: Index
    layout: Layout
    ep: int | None  # if the user gave it
    chosen_rows: int | None  # of the padded vocabulary, likewise
    rows: int | None

    @property
    def _multiple(self) -> int | None:
        return self.chosen_rows and self.chosen_rows // self.layout.tp

    @property
    def _neox_multiple(self) -> int | None:
        """None where the run's own may give the chosen rows."""
        if not (self.chosen_rows and (info := neox.get_neox(self.index))):
            return None
        step = info.vocab_multiple * self.layout.tp
        natural = range(round_up(info.least_vocab_size, step), round_up(info.args["padded_vocab_size"], step) + 1, step)
        return None if self.chosen_rows in natural else self._multiple

    @property
    def files(self) -> dict[str, OutputFile]:
        """GPT-NeoX's configuration, as the run had it."""
        texts = fields(self.index.training.client_state.get(CONFIGS)).items()
        return {f"{FOLDER}/{os.path.basename(name)}": PlainFile(text.encode()) for name, text in texts}

    @property
    def pointers(self) -> dict[str, str]:
        iteration = get_iteration(self.index) if get_megatron(self.index) else None
        return {} if iteration is None else {"latest_checkpointed_iteration.txt": str(iteration)}

    @property
    def notes(self) -> list[str]:
        if self.rows and neox.get_neox(self.index):
            if self._neox_multiple:
                return [f"Launch GPT-NeoX with make_vocab_size_divisible_by: {self._neox_multiple}."]
            return [] if self.chosen_rows else neox.describe_open_padding(self.index, self.layout.tp, self.rows)
        is_needed = get_megatron(self.index) and self._multiple
        return [f"Launch Megatron with --make-vocab-size-divisible-by {self._multiple}."] if is_needed else []

    def client_state(self, client: dict[Any, Any], place: tuple[int, int]) -> dict[Any, Any]:
        """The client state for one `place`, which is a stage and a TP rank."""
        if not (megatron := parse_megatron(client)):
            return with_layout(client, self.layout.tp, self.rows, self._neox_multiple)
        args, layout = megatron.args, self.layout
        changes = {
            "tensor_model_parallel_size": layout.tp,
            "pipeline_model_parallel_size": layout.pp,
            "transformer_pipeline_model_parallel_size": layout.pp,
            "data_parallel_size": layout.dp,
            "world_size": layout.tp * layout.pp * layout.dp,
            "moe_expert_parallel_size": self.ep,
            "zero_stage": layout.zero_stage,
            "padded_vocab_size": self.rows,
        }
        state = args | {key: value for key, value in changes.items() if key in args and value is not None}
        state = with_multiple(state, self._multiple, is_resharded=layout.tp != self.index.layout.tp)
        client = client | {"args": replace(client["args"], state=state)}
        if isinstance(client.get("rng_state"), list) and client["rng_state"]:
            client["rng_state"] = make_random_states(self.index, layout, client, place)
        return client
