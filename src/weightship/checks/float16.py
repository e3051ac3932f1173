"""Tells which models compute in float16, and words the verdict on one that was run in it.

Every other check runs in float32, which has the range of bfloat16 but not that of float16.
`float16_pass` runs the release. This module is apart from it so that targets can use it without
importing PEFT.
"""

from weightship.errors import CheckFailed
from weightship.model.assembly import main_dtype
from weightship.model.model import Model
from weightship.release.manifest import Check, passed

NAME = "finite in float16"
LARGEST = 65_504
USE_BFLOAT16 = "Set serving.dtype: bfloat16, which has the range of float32."


def loads_in_float16(model: Model) -> bool:
    """Tells whether a runtime that is given no dtype would compute this model in float16.

    It would if the config states float16, or states no dtype and most weights are in float16.
    """
    config = model.json()
    named = config.get("dtype") or config.get("torch_dtype")
    return (named or main_dtype(model.tensors)) == "float16"


def overflow_error(subject: str, module: str, hint: str = USE_BFLOAT16) -> CheckFailed:
    """Returns the error for a model whose output is not finite in float16.

    `subject` names the model at the start of the message, as in "The release". `module` is where
    the values first overflow, and `hint` tells the user what to do.
    """
    return CheckFailed(
        f"{subject} gives NaN or infinity in float16, whose largest number is {LARGEST:,}. "
        f"It first overflows in {module}.\n{hint}"
    )


def check_name(target: str) -> str:
    """Returns the name of an export's float16 check, such as "mlx finite in float16" for "mlx"."""
    return f"{target} {NAME}"


def check_export(target: str, runtime: str, overflow: str | None, tokens: int) -> Check:
    """Turns the outcome of running an export in float16 into a passed check, or raises CheckFailed.

    Args:
        target: The export's name, such as "mlx".
        runtime: The name of the library that ran the export.
        overflow: The module in which that run first overflowed, or None if its output was finite.
        tokens: The length of the input, for the report.
    """
    if overflow:
        raise overflow_error(f"In {runtime}, {target}/", overflow)
    return passed(check_name(target), f"{runtime} ran it in float16, over {tokens} tokens")
