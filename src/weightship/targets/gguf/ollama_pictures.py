"""Gives Ollama the projector file, and checks that it then reads a picture.

Without one, Ollama answers a chat with a picture all the same for many architectures, and never
sees the picture. So this check runs the released weights, or the first layers of a large model.
"""

import logging
from pathlib import Path

import httpx

from weightship.errors import CheckFailed
from weightship.model.libraries import torch_lock
from weightship.model_tasks.image_text_to_text import PictureQuestion
from weightship.release.manifest import Check, not_run, passed
from weightship.targets.gguf.first_layers import describe_cut, small_enough_to_hold
from weightship.targets.gguf.installation import find_ollama
from weightship.targets.gguf.kind import GgufFiles
from weightship.targets.gguf.media_replies import ROOM_FOR_TEXT
from weightship.targets.gguf.modelfile import MODELFILE
from weightship.targets.gguf.ollama_needs import not_run_without_memory
from weightship.targets.gguf.servers import ANSWER_SECONDS, OLLAMA_MODEL
from weightship.targets.gguf.stand_in import ollama_with_file
from weightship.targets.gguf.vision_families import Family
from weightship.targets.target import worker_threads

_CHECK = "Ollama picture"
# Given a projector file, Ollama 0.24 runs a llama.cpp that is too old to load these model types.
_TEXT_ONLY = ("qwen3_5", "qwen3_5_moe")

_log = logging.getLogger(__name__)


def with_projector(modelfile: str, family: Family, file_name: str) -> str:
    """Returns a Modelfile with a second FROM for the projector file, if Ollama can run that."""
    if family.config.model_type in _TEXT_ONLY:
        return modelfile
    model, _, settings = modelfile.partition("\n")
    return f"{model}\nFROM ./{file_name}\n{settings}"


def check_picture_in_ollama(files: GgufFiles, projector: Path, family: Family) -> list[Check]:
    """Checks that a picture adds its tokens to Ollama's prompt, or raises CheckFailed.

    The result is empty without a Modelfile or Ollama, which the Modelfile's own check reports. Too
    little memory holds the release.
    """
    program, modelfile = find_ollama(), files.folder / MODELFILE
    if not modelfile.exists():
        return []
    if family.config.model_type in _TEXT_ONLY:
        why = "Ollama 0.24 cannot load this model with a projector, so the Modelfile has none"
        return [not_run(_CHECK, f"{why}, and Ollama refuses pictures. Use llama-server for those")]
    if program is None:
        return []
    file_type = files.settings.types[0]
    with torch_lock():
        question = PictureQuestion(*family.native_size())
        expected = family.tokens_for(question.width, question.height)
    with small_enough_to_hold(files.paths[file_type]) as path:
        label = f"{describe_cut(files, path)} and the projector file"
        if held := not_run_without_memory(_CHECK, label, path, projector):
            return [held]
        _log.info("Showing Ollama %s", question)
        with ollama_with_file(program, modelfile.read_text("utf-8"), path) as server:
            seeing, blind = (
                _prompt_length(server, question.text, images, expected + ROOM_FOR_TEXT)
                for images in ([question.png_base64()], [])
            )
    added = f"{question} adds {seeing - blind} tokens to Ollama's prompt"
    if seeing - blind < expected:
        raise CheckFailed(f"Ollama does not read a picture: {added}, and not its {expected}.")
    ignored = " It takes no limits on a picture's size." if family.server_options() else ""
    detail = f"with {label}, {added}, for the picture's own {expected}."
    return [passed(_CHECK, f"{detail}{ignored} Its answer is not compared")]


def _prompt_length(server: httpx.Client, text: str, images: list[str], context: int) -> int:
    """Has Ollama begin a reply to a message with `images`, and returns how many tokens it read."""
    options = {"num_ctx": context, "num_predict": 1, "num_gpu": 0, "use_mmap": True}
    request = {
        "model": OLLAMA_MODEL,
        "messages": [{"role": "user", "content": text, "images": images}],
        "stream": False,
        "options": options | {"num_thread": worker_threads()},
    }
    answer = server.post("/api/chat", json=request, timeout=ANSWER_SECONDS)
    if not answer.is_success:
        raise CheckFailed(f"Ollama fails with the projector file: {answer.text[:300]}")
    return answer.json()["prompt_eval_count"]
