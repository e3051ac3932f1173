"""Saves the tiny model that is fine-tuned: a family as it is published, or another type shrunk."""

import itertools
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from tests.support import architectures, families
from tests.support.families.saving import roughen
from tests.support.families.vocabularies import ByteLevel
from tests.support.forks import describe

Inputs = dict[str, torch.Tensor]

NAMES = [*families.FAMILIES, *sorted(architectures.CLASSES.keys() - families.FAMILIES.keys())]
MOST_PARAMETERS = 30_000_000

# MLX quantises in groups of 64, and onnxruntime's attention wants heads of 16.
_SMALL = architectures.Sizes(vocabulary=448, width=64, inner=128, expert=64, head=16, image=32)
# For a model whose code takes the width of its heads, or the size of its pictures, for granted.
_LARGER = replace(_SMALL, width=256, inner=256, heads=2, head=None, image=None)
_TOKENIZER = ByteLevel(
    rules=(),
    special="<|endoftext|> <|im_start|> <|im_end|>",
    roles={"pad_token": "<|endoftext|>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"},
    template="smollm2",
    special_first=True,
)


class NoModel(Exception):
    """No tiny model of a type could be built and run."""


def save_base(name: str, folder: Path) -> Inputs:
    """Saves the model of a family or type, and returns inputs on which it runs."""
    if name in families.FAMILIES:
        return _working_inputs(families.load(families.save_base(folder, name)))
    problems = []
    for sizes, derive in itertools.product((_SMALL, _LARGER), (False, True)):
        try:
            return _save_shrunk(architectures.tiny_config(name, sizes, derive), folder)
        except Exception as error:
            problems.append(str(error) if isinstance(error, NoModel) else describe(error))
            shutil.rmtree(folder, ignore_errors=True)
    raise NoModel(problems[0])


def answer(model: torch.nn.Module, inputs: Inputs) -> torch.Tensor:
    """Returns a model's logits, or its first output if it has none."""
    torch.manual_seed(0)  # Some speech models draw noise.
    with torch.no_grad():
        outputs = model(**inputs)
    logits = getattr(outputs, "logits", None)
    return outputs[0] if logits is None else logits


def _save_shrunk(config: transformers.PreTrainedConfig, folder: Path) -> Inputs:
    """Saves a model of that config, and returns inputs on which the saved model runs."""
    with torch.device("meta"):
        count = architectures.build(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise NoModel(f"It still has {count:,} parameters.")
    model = architectures.build(config)
    roughen(model)
    inputs = _working_inputs(model)
    model.save_pretrained(folder)
    if "input_ids" in inputs:
        _TOKENIZER.save(folder)
    if not torch.allclose(answer(families.load(folder), inputs), answer(model, inputs), atol=1e-4):
        raise NoModel("transformers loads another model than it saved.")
    return inputs


def _working_inputs(model: transformers.PreTrainedModel) -> Inputs:
    """Returns the first of the usual inputs for which a model gives finite numbers."""
    problems = []
    for inputs in _usual_inputs(model):
        try:
            if answer(model, inputs).isfinite().all():
                return inputs
            problems.append("Its outputs are not finite.")
        except Exception as error:
            problems.append(describe(error))
    raise NoModel(problems[0])


def _usual_inputs(model: transformers.PreTrainedModel) -> Iterator[Inputs]:
    """Yields text, sound or a picture in the shapes that models take, the likeliest first."""
    draw = torch.Generator().manual_seed(3)
    ids = torch.randint(40, 250, (1, 21), generator=draw)  # No tokenizer has special tokens here.
    side = getattr(getattr(model.config, "vision_config", model.config), "image_size", None)
    side = side if isinstance(side, int) else 64
    bins = (80, 128, 160, 320)
    shapes = {
        "pixel_values": [(3, side, side)],
        "input_values": [(4000,), (1, 3840), (1024, 128)],
        "input_features": [*((40, n) for n in bins), *((n, 40) for n in bins)],
    }
    others = {
        name: [{name: torch.randn(1, *shape, generator=draw)} for shape in each]
        for name, each in shapes.items()
    }
    text = {"input_ids": ids}
    firsts = others.get(str(model.main_input_name), [text])
    seconds = [{}, text, *others["pixel_values"], {"attention_mask": torch.ones_like(ids)}]
    replies = [{"decoder_input_ids": ids % 20}, {}]
    if not model.config.is_encoder_decoder:
        replies.reverse()
    for reply, second, first in itertools.product(replies, seconds, firsts):
        yield first | second | reply
