"""The reader behind `unickpt.storage_reader`, with the translations that a job's keys may call for."""

from functools import cache

from unickpt.api.names import Names
from unickpt.checkpoint.find import locate
from unickpt.checkpoint.open import make_read_options
from unickpt.checkpoint.session import storage_session
from unickpt.core.account import check_transform, describe_omissions, list_omissions
from unickpt.core.index import Index
from unickpt.errors import raise_all
from unickpt.export.base_model import Base
from unickpt.live.dcp_keys import Keys
from unickpt.live.dcp_reader import CheckpointReader
from unickpt.models.canonical import HF, Target, Translated
from unickpt.models.family_loading import load_families
from unickpt.models.quantised import decode
from unickpt.models.schemes import Naming
from unickpt.models.torchtitan import forms, hub
from unickpt.models.torchtitan.job import TitanJob
from unickpt.models.torchtitan.translate import make_heads_getter
from unickpt.models.translate import find_saved_config, translate_for_titan
from unickpt.storage.source import PathLike


def make_reader(
    path: PathLike,
    tag: str | None,
    rules: PathLike | None,
    weights_only: bool,
    base: PathLike | None,
    trust: frozenset[str],
    verify: bool,
    strict: bool,
) -> CheckpointReader:
    def told(result: Index) -> Index:
        translation = result.detail(Translated)
        keys.notes += translation.notes if translation else []
        keys.notes += [f"Left out: {line}." for line in describe_omissions(list_omissions(result))]
        return result

    @cache
    def to_plain() -> Index:
        plain = translate_for_titan(
            decoded := decode(index), TitanJob(), Target(Naming(HF), config=config, strict=strict), load_families(None)
        )
        check_transform(decoded, plain)
        if not forms.are_its_names(index.tensors):
            keys.notes.append(
                "A reader does not see the job, which is taken to be the stock model with the run's settings."
            )
        return hub.with_router_bias(told(plain))

    def to_titan(form: forms.Form | None) -> Index:
        plain = to_plain()
        get_heads = make_heads_getter(plain, find_saved_config(plain, config), load_families(None), None)
        return forms.from_plain(plain, [form], get_heads) if form else plain

    with storage_session(path, beside=[base]) as folder:
        index = locate(folder, tag).read(make_read_options(rules, weights_only))
        raise_all(index.refusals)
        config = None if base is None else Base.at(base, strict).config
        keys = Keys(index, lambda: told(Names("dcp", HF, base=base).apply(index, strict)), to_titan)
        return CheckpointReader(index, keys, trust, verify, strict)
