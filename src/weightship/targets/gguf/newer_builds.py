"""Makes older builds of llama.cpp refuse a file that they would load and then compute wrongly.

GGUF has no key for the oldest build that may read a file. But every build refuses a file with a
tensor of a type that it does not know, and prints that tensor's name. So the file gets an unused
tensor of a type which came after the last fix that it needs, and the name says what to do.
"""

from typing import Any

import numpy as np

from weightship.targets.gguf.installation import LlamaCpp

# ggml gained this type after llama.cpp's pull requests 23822 and 28335, which mend Gemma 4.
_TYPE = "F8_E4M3"
GUARD = "update llama.cpp: this build would misread the pictures"  # A name has at most 63 bytes.


def add_guard(writer: Any) -> None:
    """Adds the tensor that older builds refuse to a GGUF writer, in the converter's process."""
    import gguf

    writer.add_tensor(GUARD, np.zeros(1, np.uint8), raw_dtype=gguf.GGMLQuantizationType[_TYPE])


def passes_guard(llama_cpp: LlamaCpp) -> bool:
    """Tells whether an installation is new enough to load a guarded file."""
    return _TYPE in llama_cpp.header.read_text("utf-8")
