"""The texts, pictures and sound on which tasks are proven. They are the same in every run."""

import itertools
from typing import TYPE_CHECKING, Any

from weightship.model.files import TOKENIZER_CONFIG
from weightship.model.model import Model

if TYPE_CHECKING:
    import numpy as np

# Their lengths differ, so that a batch of them has padding.
TEXTS = (
    "Why does bread rise?",
    "Yeast gives off gas, which the dough traps. Mine stayed FLAT, and I'm not happy!",
    "Anna Møller left Zürich for São Paulo at 7:45, and paid Acme Ltd $1,234.50.",
)

_LONGEST_LIMIT = 1024
# In tokens times weights: 512 tokens through a BERT-large take a few seconds on two cores.
_MOST_WORK = 2e11


def overlong_texts(model: Model) -> tuple[str, ...]:
    """Returns one text that has more tokens than the model takes, so that it has to be cut.

    The result is empty if the model takes so many tokens, or is so large, that running the text
    would be slow.
    """
    limits = (
        model.json().get("max_position_embeddings"),
        model.json(TOKENIZER_CONFIG).get("model_max_length"),
        model.json("sentence_bert_config.json").get("max_seq_length"),
    )
    known = [limit for limit in limits if isinstance(limit, int) and 0 < limit <= _LONGEST_LIMIT]
    if not known or min(known) > affordable_tokens(model):
        return ()
    # Past the largest limit, so that the text also crashes a runtime which cuts it nowhere.
    words = itertools.cycle(" ".join(TEXTS).split())
    return (" ".join(itertools.islice(words, max(known) + 8)),)


def affordable_tokens(model: Model) -> int:
    """Returns the most tokens that an example may have, if the model is to run it in seconds."""
    weights = sum(tensor.numel for tensor in model.tensors.values())
    return min(int(_MOST_WORK / max(weights, 1)), _LONGEST_LIMIT)


def is_overlong(text: str) -> bool:
    """Tells whether a text is longer than all of `TEXTS`, and so would pad a batch of them."""
    return len(text) > max(map(len, TEXTS))


def picture(width: int, height: int) -> Any:
    """Returns a PIL image of smooth waves, which differ in each colour and direction.

    So a swap of channels or axes shows, while two ways of resizing give nearly the same pixels.
    """
    import numpy as np
    from PIL import Image

    down, across = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    waves = (5 * across + down, 2 + 7 * down * down, 4 + 6 * across * down - 3 * across)
    return Image.fromarray((127.5 + 120 * np.sin(np.stack(waves, axis=-1))).astype(np.uint8))


def voice(seconds: float, sampling_rate: int) -> "np.ndarray":
    """Returns a waveform that is like a hummed phrase: a gliding pitch, in syllables."""
    import numpy as np

    time = np.arange(int(seconds * sampling_rate)) / sampling_rate
    phase = 2 * np.pi * (130 * time + 6 * np.sin(3 * time))
    harmonics = sum(np.sin(n * phase) * np.cos(n * time) ** 2 / n for n in range(1, 20))
    return (0.2 * harmonics * np.sin(9 * time) ** 2).astype(np.float32)
