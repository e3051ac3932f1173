"""Builds a text decoder's graph with onnxruntime-genai, and adds what its builder leaves out.

Call `build` in a worker process, through `run_isolated`.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from weightship.checkpoints.files.known_names import open_auxiliary_files
from weightship.inference.clients import Runnable
from weightship.model.files import TOKENIZER_CONFIG
from weightship.model.model import Model
from weightship.model.vocabulary.chat_template import processor_template
from weightship.model_tasks import text_generation
from weightship.model_tasks.chats import Chat
from weightship.storage.folders import LocalFolder
from weightship.targets.model_folder import copy_auxiliary_files, edit_json
from weightship.targets.onnx import builder, usage
from weightship.targets.onnx.runtime import GRAPH, import_onnxruntime

SETTINGS = "genai_config.json"
WINDOW = "local_window_size"  # The attribute of an attention node.

# onnxruntime-genai strips a tool's definition of its wrapper and of most of its schema, unless the
# template has these words.
_KEEP_TOOLS = "{# tool.function: onnxruntime-genai then leaves the tools as they are. #}"


def build(
    source: Path, folder: Path, stops: list[int], window: int | None, trusted: bool
) -> tuple[str, list[str]]:
    """Exports the text decoder in `source` to float32 ONNX in `folder`, with its small files.

    Args:
        stops: The token ids at which generation ends, if there are any.
        window: How many tokens every layer attends to, for a config that lists no kinds of layer.
        trusted: Whether the model's own code may run.

    Returns:
        The card's code, and the task's examples for which onnxruntime-genai's own tokenizer gives
        a wrong prompt. If there are any, the code takes transformers' tokenizer instead.

    Raises:
        InputError: The builder fails.
    """
    model = Model(source.name, {}, open_auxiliary_files(LocalFolder(source)), trusted)
    builder.run(model, source, folder)
    # The builder saved the tokenizer anew, which may change it.
    for path in folder.iterdir():
        if not path.name.startswith((GRAPH, SETTINGS)):
            path.unlink()
    copy_auxiliary_files(source, folder)
    if stops:
        edit_json(folder / SETTINGS, lambda settings: settings["model"].update(eos_token_id=stops))
    if window:
        _set_window(folder / GRAPH, window)
    runnable, task = Runnable(model, source), text_generation.TASK
    tokenizer = runnable.load_tokenizer()
    _pad_with_placeholder(folder, model, tokenizer)
    _ship_template(tokenizer.chat_template or processor_template(model), folder)
    examples = task.examples(model)
    misread = _misread_by_genai(folder, examples, task.answer(runnable, examples))
    code = usage.for_decoder(
        is_chat=text_generation.has_chat_template(model),
        by_genai=not misread,
        context=json.loads((folder / SETTINGS).read_bytes())["model"]["context_length"],
        trusted=trusted,
    )
    return code, misread


def prompt_ids(encode: Callable[..., Any], example: Chat | str) -> tuple[int, ...] | None:
    """Returns the ids that the card's `encode` gives for an example, or None if it raises."""
    try:
        if isinstance(example, str):
            ids = encode(example)
        else:
            ids = encode(list(example.messages), list(example.tools) or None, **example.variables)
    except Exception:  # A template may raise anything.
        return None
    return tuple(map(int, ids))


def _set_window(path: Path, window: int) -> None:
    """Gives every attention node of the graph at `path` a sliding window.

    The builder gives one only to the layers that `layer_types` names, which Mistral and Phi-3 lack.
    """
    import onnx

    graph = onnx.load(path, load_external_data=False)
    for node in graph.graph.node:
        for attribute in node.attribute:
            if attribute.name == WINDOW:
                attribute.i = window
    path.write_bytes(graph.SerializeToString())


def _pad_with_placeholder(folder: Path, model: Model, tokenizer: Any) -> None:
    """Makes a picture's placeholder the pad token, if the runtime would skip that in a prompt.

    It does so for Qwen's multimodal families, whose own pad token a prompt may well have.
    """
    kind = json.loads((folder / SETTINGS).read_bytes())["model"]["type"]
    pad = model.json().get("image_token_id") or tokenizer.get_added_vocab().get("<|image_pad|>")
    if pad and kind.startswith(("qwen2_5_vl", "qwen3_vl", "qwen3_5")):
        edit_json(folder / SETTINGS, lambda settings: settings["model"].update(pad_token_id=pad))


def _ship_template(template: Any, folder: Path) -> None:
    """Makes onnxruntime-genai use the chat template that transformers uses, with whole tools.

    The two prefer different files, if both chat_template.jinja and tokenizer_config.json have one.
    """
    if not isinstance(template, str):
        return
    if "tools" in template:
        template = template.removesuffix("\n") + _KEEP_TOOLS
    (folder / "chat_template.jinja").write_bytes(template.encode())
    edit_json(folder / TOKENIZER_CONFIG, lambda config: config.pop("chat_template", None))


def _misread_by_genai(
    folder: Path, examples: Sequence[Chat | str], prompts: Sequence[text_generation.Prompt]
) -> list[str]:
    """Returns what onnxruntime-genai's own tokenizer gets wrong, among the task's examples."""
    try:
        tokenizer = import_onnxruntime("onnxruntime_genai").Tokenizer(str(folder))
    except RuntimeError:
        return ["any text"]
    is_chat = isinstance(examples[0], Chat)
    encode = usage.encoder_of(tokenizer, is_chat=is_chat)
    wrong = [
        str(example)
        for example, prompt in zip(examples, prompts, strict=True)
        if prompt.ids is not None and prompt_ids(encode, example) != prompt.ids
    ]
    return wrong if is_chat else ["plain text"] * bool(wrong)
