"""Decides how vLLM is to serve a release that is an unmerged adapter, or says why it cannot.

vLLM is given the base, and takes only the factors from the adapter's folder. So the tokenizer, the
chat template and the stop tokens are the base's, unless an option points at the release's.
"""

from collections.abc import Callable

from weightship.changes import Change, remark
from weightship.checkpoints.files.known_names import (
    GENERATION_CONFIG,
    is_chat_template,
    is_tokenizer_file,
)
from weightship.model.lora.adapter import PATTERN_FIELDS
from weightship.model.lora.config import CONVERT_OR_USE_RESIDUAL, base_rewriting_init
from weightship.model.lora.planning import can_merge
from weightship.model.lora.vllm_limits import max_rank, obstacles
from weightship.model.plan import Plan
from weightship.release.manifest import FolderOption, VllmRecord

# The options that take a folder, each with a test for the files that vLLM then reads there.
_FOLDER_OPTIONS: dict[FolderOption, Callable[[str], bool]] = {
    "--tokenizer": lambda name: is_tokenizer_file(name) or is_chat_template(name),
    "--generation-config": lambda name: name == GENERATION_CONFIG,
}


def plan_vllm(plan: Plan) -> tuple[VllmRecord | None, Change]:
    """Returns what the command that serves the plan's adapter needs, and a remark on it.

    If vLLM is not known to run the adapter as it was trained, there is no record, and the remark
    gives the causes and the way out.
    """
    (adapter,) = plan.release.adapters
    if causes := obstacles(plan):
        return None, remark(
            "Do not serve this adapter with vLLM, which refuses or skips these, or is not proven "
            f"with them: {'; '.join(causes)}. {_way_out(plan)}"
        )
    rank = max_rank(adapter)
    assert rank is not None
    record = VllmRecord(
        base=adapter.config["base_model_name_or_path"],
        revision=adapter.config["revision"],
        max_rank=rank,
        folder_options=tuple(
            option for option, is_read in _FOLDER_OPTIONS.items() if _differs(plan, is_read)
        ),
    )
    needs = [f"--max-lora-rank {rank}", *record.folder_options]
    sentence = f"vLLM can apply this adapter, given `{'`, `'.join(needs)}`."
    if fields := [f"`{field}`" for field in PATTERN_FIELDS if adapter.config.get(field)]:
        sentence += f" Its version must read {' and '.join(fields)}, as 0.32 does."
    return record, remark(sentence)


def _way_out(plan: Plan) -> str:
    """Returns the advice for an adapter that vLLM cannot be given."""
    if base_rewriting_init(plan.release.adapters[0]):
        return CONVERT_OR_USE_RESIDUAL
    return "Serve it with PEFT" + (", or set `lora.merge: true`." if can_merge(plan) else ".")


def _differs(plan: Plan, is_read: Callable[[str], bool]) -> bool:
    """Tells whether the release's files that `is_read` selects differ from the base's."""
    assert plan.inputs.base is not None
    own, of_base = (
        {name: file.sha256() for name, file in files.items() if is_read(name)}
        for files in (plan.release.model.files, plan.inputs.base.files)
    )
    return own != of_base
