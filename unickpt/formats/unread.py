"""Names the files in a checkpoint's folder that nothing reads, unless they are known to hold no training state."""

import os
import re
from collections.abc import Iterator, Sequence

from unickpt.core.index import Index
from unickpt.errors import listed
from unickpt.storage import source

_STATELESS = re.compile(
    r"\..*|latest(_universal|_checkpointed_iteration\.txt)?|training_args\.bin|events\.out\.tfevents\..*"
    r"|(LICENSE|NOTICE|README|Thumbs\.db|__pycache__|__MACOSX|additional_chat_templates|huggingface|tokenizer)"
    r"|.*(config|token|vocab|merges|template|index|meta|args|results|piece|tekken).*\.(json|model)"
    r"|(?!.*(state|rng|random|sampler|loader)).*\.(yaml|yml|toml|txt|csv)|.*\.(md|log|py|sh|jinja|tiktoken|png|jpg)"
)
_OPTIMIZER = re.compile(r"(?i)(.*[_./-])?opt(im(i[sz]ers?)?)?([_-][\w-]*)?(/|\.(pt|pth|bin|safetensors))")


def describe_unread_files(index: Index, read_by_caller: str) -> list[str]:
    """A warning, if there are any."""
    unread = _unread(index.path, index.origin.files) if source.is_folder(index.path) else ()
    if not (names := [name for name in unread if not re.fullmatch(read_by_caller, name)]):
        return []
    return [
        f"{index.path}: also holds {listed(names, 20)}, which is not part of what was read. Any training state in it "
        "is not carried over."
    ]


def list_unread_optimizers(index: Index) -> list[str]:
    """Those of the files that are named as an optimizer's."""
    unread = _unread(index.path, index.origin.files) if source.is_folder(index.path) else ()
    return list(filter(_OPTIMIZER.fullmatch, unread))


def _unread(folder: str, read: Sequence[str]) -> Iterator[str]:
    """A folder of which nothing was read is named as a whole."""
    files = set(read)
    entered = {path[len(folder) + 1 :].partition(os.sep)[0] for path in read}
    listing = source.list_folder(folder)
    for name in (*listing.files, *listing.folders):
        path = os.path.join(folder, name)
        if name not in entered and not _STATELESS.fullmatch(name):
            yield name + ("/" if name in listing.folders else "")
        elif name in entered and path not in files:
            inside = [file for file in source.list_folder(path).files if os.path.join(path, file) not in files]
            yield from (f"{name}/{file}" for file in inside if not _STATELESS.fullmatch(file))
