"""Proves a decoder's folder in onnxruntime-genai: its logits, prompts, stops and windows.

Call `run_folder` in a worker process, through `run_isolated`. It needs no torch.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from weightship.errors import CheckFailed
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.model_tasks.chats import Chat
from weightship.model_tasks.text_generation import Prompt
from weightship.release.manifest import Check, passed
from weightship.targets.onnx.decoders import WINDOW, prompt_ids
from weightship.targets.onnx.runtime import GRAPH, running_in
from weightship.targets.onnx.usage import load_card


def run_folder(
    folder: Path, ids: list[int], examples: Sequence[Chat | str], stops: Collection[int]
) -> tuple[np.ndarray, list[Prompt]]:
    """Runs the folder by its card's code, or raises CheckFailed if it does not run.

    Returns a row of logits for each of the `ids`, and the prompt for each example. A prompt has
    those of the `stops` at which the runtime does end a reply.
    """
    with running_in("onnxruntime-genai"):
        card = load_card(folder)
        generator, rows = _generator(card, len(ids) + 1), []
        for part in (ids[:-1], ids[-1:]):  # The last token goes in alone, to test the cache too.
            generator.append_tokens(np.array(part, np.int32))
            rows.append(generator.get_output("logits")[0])
        kept = frozenset(stop for stop in stops if _ends_reply(card, ids[0], stop))
    prompts = [Prompt(prompt_ids(card["encode"], example), kept) for example in examples]
    return np.concatenate(rows), prompts


@torch_lock()
def check_windows(folder: Path, model: Model) -> tuple[Check, ...]:
    """Checks that each layer of the graph has the model's sliding window, if the model has one.

    The setting is compared, since a window is mostly longer than the probe of the logits.
    """
    import onnx

    from weightship.model.architecture import attention_window, text_config

    if (window := attention_window(model)) is None:
        return ()
    config = text_config(model)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    sizes = {"sliding_attention": window, "full_attention": -1}
    expected = [sizes[kind] for kind in kinds if kind in sizes]
    nodes = onnx.load(folder / GRAPH, load_external_data=False).graph.node
    found = [each.i for node in nodes for each in node.attribute if each.name == WINDOW]
    if found != expected:
        raise CheckFailed(
            f"onnx/ lacks the model's sliding window of {window} tokens, so it would give other "
            "answers beyond that length.\nRemove onnx."
        )
    detail = f"{window} tokens, in the same {expected.count(window)} of {len(kinds)} layers"
    return (passed("onnx sliding window", detail),)


def _generator(card: dict[str, Any], max_length: int) -> Any:
    """Returns a new greedy generator for the model that the card's code has loaded."""
    options = card["genai"].GeneratorParams(card["model"])
    options.set_search_options(max_length=max_length, do_sample=False, num_beams=1)
    return card["genai"].Generator(card["model"], options)


def _ends_reply(card: dict[str, Any], first: int, token: int) -> bool:
    """Tells whether the runtime ends a reply once the model chooses `token` after `first`."""
    generator = _generator(card, 8)
    generator.append_tokens(np.array([first], np.int32))
    logits = np.zeros_like(generator.get_logits())
    logits[..., token] = 100
    generator.set_logits(logits)
    generator.generate_next_token()
    return generator.is_done()
