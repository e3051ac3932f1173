"""Checks that llama-server answers about a sound like the saved model, which is a Gemma 4."""

import base64
import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from weightship.inference.chat import encode
from weightship.inference.clients import runnable_release
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.model_tasks.examples import voice
from weightship.release.manifest import Check
from weightship.targets.gguf import media_replies
from weightship.targets.gguf.kind import GgufFiles
from weightship.targets.gguf.libmtmd import MARKER
from weightship.targets.gguf.prompts import tokenize
from weightship.targets.gguf.vision_families import Family
from weightship.targets.target import Reference

_MEDIUM, _QUESTION = "sound", "What do you hear?"
_SECONDS, _MOST_TOKENS, _HISS = 2, 64, 0.3

_log = logging.getLogger(__name__)


def check_sound(
    files: GgufFiles, projector: Path, family: Family, reference: Reference, options: Sequence[str]
) -> Check:
    """Sends a sound to llama-server, and checks the reply's first token, or raises CheckFailed.

    `options` are those of the printed command. The saved model gets as many places for the sound as
    llama-server has used, and fails unless its tower fills just those.
    """
    config, tokenizer, extractor = family.config, family.tokenizer, _extractor(reference.model)
    waveform, file = voice(_SECONDS, extractor.sampling_rate), io.BytesIO()
    # Before the logarithm of the spectrum, transformers adds a floor and llama.cpp cuts off at it.
    # A loud hiss keeps each band far above that.
    waveform += np.random.default_rng(0).normal(0, _HISS, len(waveform))
    soundfile.write(file, waveform, extractor.sampling_rate, "FLOAT", format="WAV")
    sound = {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}
    part = {"type": "input_audio", "input_audio": sound}
    request = media_replies.chat_request(part, _QUESTION, tokenizer)
    _log.info("Playing llama-server a sound")
    with media_replies.server_with_projector(files, projector, options, _MOST_TOKENS) as server:
        prompt = media_replies.post(server, "/apply-template", request, _MEDIUM)["prompt"]
        before, _, after = prompt.partition(MARKER)
        start = [*tokenize(server, before, special=True), config.boa_token_id]
        reply = media_replies.post(server, "/v1/chat/completions", request, _MEDIUM)
    end = [config.eoa_token_index, *encode(tokenizer, after)]
    places = reply["usage"]["prompt_tokens"] - len(start) - len(end)
    ids = [*start, *[config.audio_token_id] * places, *end]
    with torch_lock(), runnable_release(reference.saved(), reference.folder) as saved:
        features = extractor([waveform], sampling_rate=extractor.sampling_rate, return_tensors="pt")
        expected = media_replies.first_logits(saved, ids, features, config.image_token_id, _MEDIUM)
    return media_replies.check_reply(reply, expected, _MEDIUM)


@torch_lock()
def _extractor(model: Model) -> Any:
    """Loads the model's feature extractor alone, which needs no torchvision."""
    from transformers import Gemma4AudioFeatureExtractor

    settings = model.json("processor_config.json").get("feature_extractor", {})
    return Gemma4AudioFeatureExtractor.from_dict(settings)
