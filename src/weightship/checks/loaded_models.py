"""What each check of a model is given: the two loaded models, and probe inputs to run them on.

The probes are those that a witness records (`client.witness.probes`), turned into tensors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from weightship.checkpoints.keys import plain_name
from weightship.client.witness import probes
from weightship.model.plan import Adapted

# The keyword arguments of one call of a model's method.
Arguments = dict[str, Any]

_LOW_IDS = 32


@dataclass(frozen=True)
class SourceAndRelease:
    """The source and the release, each both as a running model and as a description.

    Attributes:
        source: The reference: a transformers model, with PEFT's layers in it if there are adapters.
            The libraries loaded it from the input files if they could, and else from `planned`.
        release: The transformers model that was loaded from `written`.
        planned: The source as the plan describes it.
        written: The release as it was read back from its files.
        text_ids: The probe texts, tokenized.
        source_vocab_size: How many token ids the source knows. The release's further ids are new.
        reference_label: What `source` is and who read it, for the report.
    """

    source: Any
    release: Any
    planned: Adapted
    written: Adapted
    text_ids: list[int]
    source_vocab_size: int
    reference_label: str


def adapted_layers(model: Any) -> dict[str, nn.Module]:
    """Returns the layers that PEFT has wrapped in a running model, by name.

    A wrapper that lies inside another wrapper is left out.
    """
    layers: dict[str, nn.Module] = {}
    for name, layer in model.named_modules():
        is_wrapper = isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)
        if is_wrapper and plain_name(f"{name}.") == f"{name}.":
            layers[name] = layer
    return layers


def probe_token_ids(model: Any, text_ids: Sequence[int], vocab_size: int) -> torch.Tensor:
    """Returns a batch of one test sequence: `text_ids`, then seeded random ids below `vocab_size`.

    Special ids, such as an image's placeholder, are filtered out, and the sequence is cut to 256
    ids, or fewer if the model's context is short.
    """
    return torch.tensor([probes.token_ids(model, text_ids, vocab_size)])


def main_inputs(model: Any, ids: torch.Tensor | None) -> Arguments:
    """Returns test arguments for the model's `forward`: `ids` for text, or seeded noise otherwise.

    Image and audio models get the noise. `ids` is a batch of one sequence, or None for a model that
    states no vocabulary's size. If that reads text, as CANINE reads characters, it gets low ids.
    """
    if ids is None and model.main_input_name == "input_ids":
        ids = probe_token_ids(model, [], _LOW_IDS)
    inputs = probes.main_inputs(model, [] if ids is None else ids[0].tolist())
    return probes.build_arguments(model, "forward", inputs)


def tower_inputs(model: Any) -> Iterator[tuple[str, Arguments]]:
    """Yields a method name and test arguments for each image or audio encoder of the model.

    An example is "get_image_features" with an image of noise. Text alone does not run those
    encoders.
    """
    for method, inputs in probes.tower_inputs(model):
        yield method, probes.build_arguments(model, method, inputs)
