"""Which classes and functions a checkpoint may name."""

import re
from functools import lru_cache
from typing import Any

from unickpt.core.objects import Global, walk
from unickpt.errors import UnsafeCheckpointError

_DANGEROUS_MODULES = frozenset(
    """os posix nt subprocess _posixsubprocess commands popen2 sys socket _socket shutil runpy importlib imp zipimport
    pkgutil pty ctypes _ctypes pickle _pickle cPickle marshal shelve code codeop pdb bdb timeit profile cProfile
    trace webbrowser pip pydoc urllib urllib2 http httplib requests ftplib smtplib telnetlib""".split()
)
_DANGEROUS_NAMES = re.compile(
    r"builtins\.(eval|exec|execfile|compile|open|file|apply|input|breakpoint|__import__|globals|locals|vars)(\..*)?"
    r"|_?io\.(open|FileIO)|torch\.(load|serialization\.load|hub\..*|utils\.collect_env\..*)|numpy\.load"
    r"|numpy\..*\.runstring|dill\.(_dill\.)?loads?|.*\.__(globals|builtins|subclasses)__(\..*)?"
)
# Plain records that happen to live in those modules.
_HARMLESS = re.compile(
    r"os\.(stat_result|terminal_size)|(posix|nt)\.(uname|times)_result|(urllib\.parse|urlparse)\.(Parse|Split)Result"
    r"|http\.HTTPStatus|socket\.(AddressFamily|SocketKind)"
)
# Each of these builds data, and none runs code that the file supplies.
_KNOWN = re.compile(
    r"builtins\.(set|frozenset|dict|list|tuple|int|float|complex|bool|str|bytes|bytearray|slice|range|object)"
    r"|collections\.(OrderedDict|defaultdict|Counter|deque)|argparse\.Namespace|types\.SimpleNamespace"
    r"|copyreg\.(_reconstructor|__newobj__|__newobj_ex__)|_codecs\.encode|_?io\.BytesIO|random\.Random"
    r"|pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path|datetime\.(date|time|datetime|timedelta|timezone)"
    r"|signal\.Signals|decimal\.Decimal|fractions\.Fraction|uuid\.(UUID|SafeUUID)"
    r"|numpy\.(ndarray|dtype|dtypes\.\w+DType|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|numpy\.(bool_?|(u?int|float|complex|datetime|timedelta)\d+|(str|bytes|object)_|void|record|matrix)"
    r"|numpy\.((rec\.|char\.)?(rec|char)array|ma\.(core\.)?(_mareconstruct|MaskedArray|MaskedConstant))"
    r"|numpy\._core\._internal\._convert_to_stringdtype_kwargs|array\.(array|_array_reconstructor)|builtins\.Ellipsis"
    r"|numpy\.random\.(_pickle\.__(randomstate|generator|bit_generator)_ctor"
    r"|_(pcg64\.PCG64(DXSM)?|mt19937\.MT19937|philox\.Philox|sfc64\.SFC64)"
    r"|bit_generator\.(SeedSequence|__pyx_unpickle_SeedSequence))"
    r"|torch\.(Size|device|Tensor|Generator|_C\.Generator|strided|(b?float|u?int|complex|bool)(\d\w*)?"
    r"|qu?int\d\w*|bits\d\w*|per_(tensor|channel)_(affine|symmetric)\w*|contiguous_format|channels_last(_3d)?"
    r"|preserve_format|_tensor\._rebuild_from_type_v2|nn\.parameter\.(Parameter|Buffer)"
    r"|_utils\._rebuild_((sparse|nested)_tensor|qtensor|meta_tensor_no_storage|tensor_v[23]|parameter(_with_state)?)"
    r"|return_types\.\w+|serialization\._get_layout|torch_version\.TorchVersion|nn\.init\.\w+_"
    r"|nn\.functional\.(gelu|silu|relu)|_C\._nn\.gelu)"
    r"|deepspeed\.(runtime\.(fp16\.loss_scaler\.(Dynamic)?LossScaler|zero\.config\.ZeroStageEnum)"
    r"|runtime\.data_pipeline\.curriculum_scheduler\.CurriculumScheduler"
    r"|utils\.tensor_fragment\.fragment_address|checkpoint\.universal_checkpoint\.SubparamShape)"
    r"|transformer_engine\.common\.recipe\.(\w+Scaling|CustomRecipe|Format(\.[A-Z]\w+)?|_FormatHelper|MMParams|QParams)"
    r"|megatron\.((core|model|legacy\.model|core\.transformer)\.)?enums\.[A-Z]\w+"
    r"|transformers\.(trainer_utils\.\w+(Strategy|Type)|training_args\.(TrainingArguments|OptimizerNames)"
    r"|trainer_callback\.Trainer(State|Control)|trainer_pt_utils\.AcceleratorConfig|debug_utils\.DebugOption)"
    r"|transformers\.integrations\.deepspeed\.Hf(Trainer)?DeepSpeedConfig"
    r"|accelerate\.(utils\.(dataclasses\.(DistributedType|DeepSpeedPlugin)|deepspeed\.HfDeepSpeedConfig)"
    r"|state\.PartialState)"
    r"|(lightning\.(pytorch|fabric)|pytorch_lightning|lightning_fabric)\."
    r"(utilities\.(data|parsing)\.AttributeDict|trainer\.states\.(TrainerFn|RunningStage|TrainerStatus))"
)


@lru_cache(maxsize=256)
def _is_dangerous(name: Global) -> bool:
    # A dotted name can reach a module through another one that imports it.
    modules = [name.module.split(".")[0], *name.name.split(".")[:-1]]
    is_listed = _DANGEROUS_MODULES.intersection(modules) or _DANGEROUS_NAMES.fullmatch(str(name))
    return bool(is_listed) and not _HARMLESS.fullmatch(str(name))


def refuse_dangerous(path: str, name: Global) -> None:
    if _is_dangerous(name):
        raise UnsafeCheckpointError(
            f"{path}: refers to {name}, which can run commands or reach files when the checkpoint is loaded. "
            "Nothing was run. Do not open this file with torch.load; get it again from a source that you trust."
        )


def is_known(name: Global) -> bool:
    return bool(_KNOWN.fullmatch(str(name)) or _HARMLESS.fullmatch(str(name)))


def list_unknown_names(root: Any) -> list[str]:
    return sorted({str(value) for value, _ in walk(root) if isinstance(value, Global) and not is_known(value)})
