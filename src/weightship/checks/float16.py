"""Which models compute in float16, and the verdict on one that was run in it.

Every other check runs in float32, which has the range of bfloat16 but not that of float16.
"""

from weightship.errors import CheckFailed
from weightship.model.assembly import main_dtype
from weightship.model.model import Model
from weightship.release.manifest import Check, passed

NAME = "finite in float16"
LARGEST = 65_504
USE_BFLOAT16 = "Set serving.dtype: bfloat16, which has the range of float32."


def loads_in_float16(model: Model) -> bool:
    """Tells whether a runtime that is given no dtype computes in float16."""
    config = model.json()
    named = config.get("dtype") or config.get("torch_dtype")
    return (named or main_dtype(model.tensors)) == "float16"


def overflows(subject: str, module: str, hint: str = USE_BFLOAT16) -> CheckFailed:
    """Returns the refusal of a model whose output is not finite in float16."""
    return CheckFailed(
        f"{subject} gives NaN or infinity in float16, whose largest number is {LARGEST:,}. "
        f"It first overflows in {module}.\n{hint}"
    )


def check_name(target: str) -> str:
    """Returns the name of the check that a target's folder is finite in float16."""
    return f"{target} {NAME}"


def folder_check(target: str, runtime: str, overflow: str | None, tokens: int) -> Check:
    """Returns that check as passed, or raises CheckFailed if the run named an overflow."""
    if overflow:
        raise overflows(f"In {runtime}, {target}/", overflow)
    return passed(check_name(target), f"{runtime} ran it in float16, over {tokens} tokens")
