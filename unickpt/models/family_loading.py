"""Make families of their files, and say what is wrong with a user's."""

import re
from functools import cache
from typing import Any, get_args

from unickpt.errors import UsageError, listed
from unickpt.models import family_files
from unickpt.models.catalog import Catalog, get_built_in
from unickpt.models.expressions import list_variables
from unickpt.models.family import Entry, Family
from unickpt.models.family_files import Document, File
from unickpt.models.qkv import QkvOrder
from unickpt.models.settings import KNOWN
from unickpt.models.tables import Row, list_fields
from unickpt.storage import source
from unickpt.storage.source import PathLike

_OF_TEXTS = ("config", "from_config", "to_config", "requires", "notes")
_OPTIONAL: Document = {"prefix": "", "ignored": [], "remote_code": []}
_OPTIONAL |= {key: {} for key in ("settings", "defaults", "fixed", "mtp", "inside", *_OF_TEXTS[1:])}
_TYPES = {"model_type": str, "architecture": str, "qkv": str, "config": dict, "tensors": dict}
_INNER_TYPES = {
    "mtp": {"count": str, "names": dict, "copies": dict},
    "inside": {"model_type": str, "prefix": str, "others": list},
}
_NEEDED_SETTINGS = """hidden_size num_layers num_attention_heads vocab_size tied layernorm_epsilon normalization
    positions activation add_bias_linear""".split()
_QUOTED_VALUE = re.compile(r"true|false|[-+]?\.?\d[\d._]*(e[-+]?\d+)?", re.IGNORECASE)
_ROW_KEYS = {
    "name": {"add"},
    "transpose": set(),
    "split": {"sizes", "groups"},
    "join": {"sizes", "groups", "transposed"},
}


def load_families(path: PathLike | None = None) -> list[Family]:
    """The first that fits a Megatron run is chosen, and the user's own comes first. It knows the others' modules."""
    if path is None:
        return list(_load_built_in())
    if not source.exists(path := source.absolute(path)) or source.is_folder(path):
        raise UsageError(f"{path}: there is no such family file.")
    try:
        return [_make_family(family_files.read_own(path)), *_load_built_in()]
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: is not a family: {error}. See docs/families.md.") from None


@cache
def _load_built_in() -> tuple[Family, ...]:
    return tuple(map(_make_family, family_files.list_families()))


def _make_family(file: File) -> Family:
    files = list(family_files.list_sources(file))
    own = [each for each in files if not each.is_built_in]
    document, catalog = _OPTIONAL | family_files.merge(files), get_built_in().extend(own) if own else get_built_in()
    _check_types(document)
    entries = [_make_entry(name, entry, catalog) for name, entry in document["tensors"].items()]
    if own:
        _check_meaning(document, entries, catalog)
    document |= {"tensors": entries, "catalog": catalog}
    return Family(**document)


def _check_types(document: Document) -> None:
    types = _TYPES | {key: type(value) for key, value in _OPTIONAL.items()}
    if unknown := sorted(document.keys() - types.keys()):
        raise ValueError(f"it has the unknown key {listed(unknown)}")
    if wrong := [key for key, kind in types.items() if not isinstance(document.get(key), kind)]:
        raise ValueError(f"{listed(wrong)} is missing, or of the wrong type")
    for table, kinds in _INNER_TYPES.items():
        if wrong := [key for key, value in document[table].items() if not isinstance(value, kinds.get(key, ()))]:
            raise ValueError(f"{listed(wrong)} in [{table}] is unknown, or of the wrong type")
    tables = [*(document[key] for key in _OF_TEXTS), *(document["mtp"].get(key, {}) for key in ("names", "copies"))]
    if wrong := [key for table in tables for key, value in table.items() if not isinstance(value, str)]:
        raise ValueError(f"the value of {listed(wrong)} must be a string")
    values = [pair for key in ("settings", "defaults", "fixed") for pair in document[key].items()]
    if wrong := [key for key, value in values if isinstance(value, str) and _QUOTED_VALUE.fullmatch(value)]:
        raise ValueError(f"the value of {listed(wrong)} is in quotes, and so would be text. Take them away")
    if document["qkv"] not in get_args(QkvOrder):
        raise ValueError('qkv must be "blocks" or "interleaved"')


def _check_meaning(document: Document, entries: list[Entry], catalog: Catalog) -> None:
    given = [*document["settings"], *document["config"].values(), *document["from_config"]]
    texts = [*document["to_config"].values(), *document["requires"], *document["notes"]]
    texts += [text for entry in entries for text in (*entry.sizes, entry.groups)]
    used = {*given, *catalog.variables, *(name for text in texts for name in list_variables(text))}
    for text in document["from_config"].values():
        list_variables(text)
    known = sorted({*KNOWN, *catalog.arguments})
    if unknown := sorted(used.difference(known)):
        raise ValueError(f"Megatron has no setting {listed(unknown)}. It has {listed(known, len(known))}")
    if lacking := [key for key in _NEEDED_SETTINGS if key not in given]:
        raise ValueError(f"neither [settings] nor [config] gives {listed(lacking)}")
    if not {"embedding.word_embeddings", "output_layer"} <= document["tensors"].keys():
        raise ValueError('[tensors] needs "embedding.word_embeddings" and "output_layer", each in quotes')
    if document["inside"] and not {"model_type", "prefix"} <= document["inside"].keys():
        raise ValueError("[inside] needs a model_type and a prefix")
    for template in (*document["ignored"], *document["inside"].get("others", ())):
        _check_fields(str(template), ("layer", "path", "rest", "kind"))
    for pair in (pair for key in ("names", "copies") for pair in document["mtp"].get(key, {}).items()):
        _check_fields(pair[0], ("layer", "mtp"))
        _check_fields(pair[1], ("layer", "mtp"))


def _make_entry(name: str, entry: Any, catalog: Catalog) -> Entry:
    entry = {"name": entry} if isinstance(entry, str) else entry
    verbs = [verb for verb, more in _ROW_KEYS.items() if verb in _keys(entry) and _keys(entry) <= {verb, *more}]
    if not verbs:
        forms = "{ transpose = NAME }, { name = NAME, add = NUMBER }, { split = [NAMES] } or { join = [NAMES] }"
        raise ValueError(f"{name} must be a name, {forms}")
    is_join, sizes, groups = verbs == ["join"], entry.get("sizes", []), entry.get("groups", "1")
    parts = entry[verbs[0]] if is_join or "split" in entry else [entry[verbs[0]]]
    if not all(
        isinstance(each, list) and all(isinstance(word, str) for word in each) for each in (parts, sizes, [groups])
    ):
        raise ValueError(f"the names and sizes of {name} must be lists of strings, and its groups a string")
    if type(entry.get("add", 0)) not in (int, float):
        raise ValueError(f"the add of {name} must be a number")
    fields = {list_fields(part) for part in parts}
    allowed = [{list_fields(name)}, *([{list_fields(name) | {"expert"}}] if is_join else [])]
    if len(sizes) not in (0, len(parts)) or fields not in allowed:
        raise ValueError(f"{name} needs a size for each part, and {{layer}} and {{expert}} on both sides or none")
    for template in (name, *parts):
        _check_fields(template, ("layer", "expert", "kind") if is_join else ("layer", "expert"))
    kind = "" if is_join or name in catalog.members else ".{kind}"  # a module's row covers its weight and its bias
    row = Row(
        whole=name + kind,
        parts=tuple(part + kind for part in parts),
        transposed="transpose" in entry,
        is_whole_transposed=bool(entry.get("transposed")),
        added=entry.get("add", 0),
    )
    return Entry(row, tuple(sizes), groups, is_join)


def _keys(entry: Any) -> set[str]:
    return set(entry) if isinstance(entry, dict) else set()


def _check_fields(template: str, allowed: tuple[str, ...]) -> None:
    fields = list_fields(template)
    if not template.count("{") == template.count("}") == len(fields) or not fields.issubset(allowed):
        raise ValueError(f"{template} may have {listed([f'{{{field}}}' for field in allowed])}, and only once")
