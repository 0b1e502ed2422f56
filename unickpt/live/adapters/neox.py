"""What a running GPT-NeoX job needs beyond the engine. Its layers hold its arguments."""

from typing import Any

from unickpt.core.index import Index
from unickpt.core.report import Issue
from unickpt.frameworks.neox.settings import NeoxInfo, with_layout
from unickpt.models import neox


def find_job(module: Any) -> NeoxInfo | None:
    args = next((each.neox_args for each in module.modules() if hasattr(each, "neox_args")), None)
    return NeoxInfo(vars(args), has_files=True) if hasattr(args, "padded_vocab_size") else None


def adapt_index(index: Index, job: NeoxInfo) -> Index:
    """The job's tokenizer tells which rows are padding."""
    if not neox.get_neox(index):
        return index
    index = index.with_issues(Issue.each("warning", neox.check_tp(index, job.args["model_parallel_size"])))
    index = neox.with_vocabulary(index, getattr(job.args.get("tokenizer"), "vocab_size", None))
    return neox.for_job(index, is_sequential=not job.args.get("is_pipe_parallel", True))


def adapt_client_state(client: dict[Any, Any], job: NeoxInfo) -> dict[Any, Any]:
    return with_layout(client, job.args["model_parallel_size"], job.args["padded_vocab_size"], job.vocab_multiple)
