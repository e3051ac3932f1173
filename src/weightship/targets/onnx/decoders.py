"""Builds a text decoder's graph with onnxruntime-genai, and mends what its builder loses.

Call `build` in a worker process, through `run_isolated`.
"""

import importlib
import json
import os
import runpy
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from weightship.checkpoints.files.known_names import open_auxiliary_files
from weightship.errors import InputError, first_line
from weightship.inference.clients import Runnable
from weightship.model.files import TOKENIZER_CONFIG
from weightship.model.model import Model
from weightship.model.vocabulary.chat_template import processor_template
from weightship.model_tasks import text_generation
from weightship.model_tasks.chats import Chat
from weightship.storage.folders import LocalFolder
from weightship.targets.model_folder import copy_auxiliary_files, edit_json
from weightship.targets.onnx import usage
from weightship.targets.onnx.runtime import GRAPH, import_onnxruntime

SETTINGS = "genai_config.json"
WINDOW = "local_window_size"  # The attribute of an attention node.

# onnxruntime-genai strips a tool's definition of its wrapper and of most of its schema, unless the
# template has these words.
_KEEP_TOOLS = "{# tool.function: onnxruntime-genai then leaves the tools as they are. #}"
# The multimodal classes whose text model it builds right. Its graph of Qwen3-VL answers otherwise,
# and that of Qwen3.5 does not run on a CPU.
_WITH_A_TEXT_MODEL = ("Gemma3ForConditionalGeneration", "Mistral3ForConditionalGeneration")


def is_supported(class_name: str) -> bool:
    """Tells whether onnxruntime-genai can build this transformers class as a single graph.

    Its builder script has no list of architectures, so the script's text is searched for the name.
    """
    is_named = f'architectures[0] == "{class_name}"' in _builder_path().read_text("utf-8")
    return is_named and (class_name.endswith("ForCausalLM") or class_name in _WITH_A_TEXT_MODEL)


def build(
    source: Path, folder: Path, stops: list[int], window: int | None, trusted: bool
) -> tuple[str, list[str]]:
    """Exports the text decoder in `source` to float32 ONNX in `folder`, with its small files.

    Args:
        stops: The token ids at which generation ends, if there are any.
        window: How many tokens every layer attends to, for a config that lists no kinds of layer.
        trusted: Whether the tokenizer's own code may run.

    Returns:
        The card's code, and the task's examples for which onnxruntime-genai's own tokenizer gives
        a wrong prompt. If there are any, the code takes transformers' tokenizer instead.

    Raises:
        InputError: The builder fails.
    """
    _run_builder(source, folder)
    # The builder saved the tokenizer anew, which may change it.
    for path in folder.iterdir():
        if not path.name.startswith((GRAPH, SETTINGS)):
            path.unlink()
    copy_auxiliary_files(source, folder)
    if stops:
        edit_json(folder / SETTINGS, lambda settings: settings["model"].update(eos_token_id=stops))
    if window:
        _set_window(folder / GRAPH, window)
    model = Model(source.name, {}, open_auxiliary_files(LocalFolder(source)), trusted)
    runnable, task = Runnable(model, source), text_generation.TASK
    _ship_template(runnable.load_tokenizer().chat_template or processor_template(model), folder)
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


def _run_builder(source: Path, folder: Path) -> None:
    """Runs onnxruntime-genai's builder, or raises InputError. This replaces `sys.argv`."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import_onnxruntime("onnxruntime_genai")
    with tempfile.TemporaryDirectory(prefix="weightship-") as cache:
        sys.argv[1:] = ["-i", str(source), "-o", str(folder), "-c", cache]
        sys.argv += ["-p", "fp32", "-e", "cpu"]
        # A cache of the window's size fails for any `max_length` that is below the window.
        sys.argv += ["--extra_options", "hf_token=false", "windowed_kv_cache=false"]
        try:
            _mend_gemma_3()
            runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
        except Exception as error:  # The builder raises anything for a setting that it lacks.
            raise InputError(f"onnxruntime-genai cannot build it: {first_line(error)}") from None
        finally:
            Path(cache).mkdir(exist_ok=True)  # The builder removes an empty cache folder.


def _mend_gemma_3() -> None:
    """Makes the builder read Gemma 3's RoPE, which transformers 5 states for each kind of layer.

    Only the layers of full attention are scaled, and the builder would scale the others too.
    """
    importlib.import_module("onnxruntime_genai.models")  # That puts `builders` on the path.
    gemma = importlib.import_module("builders.gemma").Gemma3Model
    init_rope, make_caches = gemma.make_rope_init, gemma.__base__.make_rotary_embedding_caches

    def make_rope_init(self: Any, config: Any) -> None:
        """Notes both bases, and has the builder read the rest from the layers of full attention."""
        full, sliding = (config.rope_parameters[f"{k}_attention"] for k in ("full", "sliding"))
        self.rope_attrs["theta"] = full["rope_theta"]
        config.rope_local_base_freq = sliding["rope_theta"]
        init_rope(self, SimpleNamespace(rope_parameters=full))

    def make_both_caches(self: Any) -> None:
        """Makes the cosines and sines of full attention, and then the unscaled ones of windows."""
        self.cos_cache_global_name, self.sin_cache_global_name = "cos_global", "sin_global"
        self.cos_cache_local_name, self.sin_cache_local_name = "cos_local", "sin_local"
        make_caches(self, cos_cache_name="cos_global", sin_cache_name="sin_global")
        self.rope_attrs.update(create_caches=True, theta=self.rope_local_theta, rescale_factors=1)
        make_caches(self, cos_cache_name="cos_local", sin_cache_name="sin_local")

    gemma.make_rope_init = make_rope_init
    gemma.make_rotary_embedding_multi_cache = make_both_caches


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


def _builder_path() -> Path:
    """Returns the path of onnxruntime-genai's builder script, without importing the library."""
    spec = find_spec("onnxruntime_genai")
    assert spec and spec.origin
    return Path(spec.origin).with_name("models") / "builder.py"
