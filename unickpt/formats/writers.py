"""The table of writers. A live job has no use for them, and is spared their import."""

from collections.abc import Callable
from typing import Any, NamedTuple

from unickpt.core.index import Index
from unickpt.formats.deepspeed.universal import write as universal_writer
from unickpt.formats.megatron_core.write import folder as core_writer
from unickpt.formats.options import WriteOptions
from unickpt.formats.pytorch.write import dcp, hub_folder, lightning, safetensors, torch_file
from unickpt.formats.pytorch.write.state_dicts import ExportOptions
from unickpt.transfer.plan import Plan


class Writer(NamedTuple):
    """What `convert --to` needs of a format."""

    options: type[WriteOptions]
    plan: Callable[[Index, Any, str], Plan]  # with its options, for the output's path
    is_output: Callable[[str], bool]  # whether --force may replace what is at a path
    suffix: str = ""  # of the default path


WRITERS = {
    "universal": Writer(universal_writer.Options, universal_writer.plan, universal_writer.is_output),
    "megatron-core": Writer(core_writer.Options, core_writer.plan, core_writer.is_output),
    "dcp": Writer(ExportOptions, dcp.plan, dcp.is_output),
    "safetensors": Writer(safetensors.Options, safetensors.plan, safetensors.is_output),
    "torch": Writer(torch_file.Options, torch_file.plan, torch_file.is_output, ".pt"),
    "lightning": Writer(lightning.Options, lightning.plan, torch_file.is_output, lightning.SUFFIX),
    "hf": Writer(safetensors.Options, hub_folder.plan_model, safetensors.is_output),
    "peft": Writer(hub_folder.AdapterOptions, hub_folder.plan_adapter, hub_folder.is_adapter_output),
}
