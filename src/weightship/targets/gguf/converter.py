"""Runs llama.cpp's converter, patched to write our metadata and to hold less in memory.

The converter brings a `gguf` package of its own, so call `convert` in a worker process, and import
neither `gguf` nor transformers at the top of this module.
"""

import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from weightship.errors import Error, InputError, first_line
from weightship.targets.gguf.metadata import ALL_STOPS, STOP_KEYS, Value
from weightship.targets.gguf.streaming import write_streamed
from weightship.targets.gguf.unigram import has_unigram_tokenizer, write_vocabulary

_MERGES = "tokenizer.ggml.merges"
# The published GPT-2 stores its causal masks, which are no weights. The converter fails on them.
_GPT2_MASKS = (".attn.bias", ".attn.masked_bias")

# The converter knows towers by their published names, which differ so from transformers 5's.
_MODEL_PREFIX = re.compile(r"^model\.(?=vision_tower|multi_modal_projector|visual)")
_SIGLIP = re.compile(r"^vision_tower\.(?=embeddings|encoder|post_layernorm|head)")

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp's names for pre-tokenizers. The key is the rules that split text, and whether a word
# that is in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_WORDS + r"\p{N}" + _REST,), False): "qwen2",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), False): "dbrx",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), True): "llama-bpe",
}


@dataclass(frozen=True)
class ProjectorJob:
    """What the converter needs in order to write a projector file.

    Attributes:
        path: The file to write.
        name: The release's name.
        settings: The image processor's settings, in place of those in the model's files.
    """

    path: Path
    name: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class ConversionJob:
    """What the worker process needs in order to convert one model.

    Attributes:
        converter: The folder of llama.cpp's converter.
        model: The saved model's folder.
        outputs: The path to write, by file type: F16 or BF16.
        metadata: GGUF entries that replace the converter's own.
        settings: Attributes to set on the converter's object, such as `is_rerank`.
        trust_remote_code: Whether the converter may see the model's Python files.
        scratch: An empty folder.
        projector: The projector file to write too, for a vision model.
    """

    converter: Path
    model: Path
    outputs: Mapping[str, Path]
    metadata: Mapping[str, Value]
    settings: Mapping[str, Any]
    trust_remote_code: bool
    scratch: Path
    projector: ProjectorJob | None = None


def convert(job: ConversionJob) -> None:
    """Runs llama.cpp's converter on the folder `job.model`, to write the GGUF files `job.outputs`.

    This changes the environment and `sys.path` for good, so call it in a worker process. Raises
    InputError if the converter fails, and CheckFailed if float16 cannot hold a weight. An error of
    the operating system, such as a full disk, is raised as it is.
    """
    # For some tokenizers the converter trusts remote code unasked. It is left none to find.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(job.scratch / "hub"))
    os.environ.update(HF_MODULES_CACHE=str(job.scratch / "modules"))
    # It also writes the folder's name into the file, so that must always be the same.
    folder = job.scratch / "model"
    folder.mkdir()
    for path in job.model.iterdir():
        if path.name != "README.md" and (job.trust_remote_code or path.suffix != ".py"):
            (folder / path.name).symlink_to(path)
    sys.path[:0] = [str(job.converter), str(job.converter / "gguf-py")]
    try:
        for file_type, path in job.outputs.items():
            _convert_file(folder, file_type, path, job)
        if job.projector:
            _convert_projector(folder, job.projector)
    except Error:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        reason = f"{type(error).__name__}: {first_line(error)}".replace(f"{folder}/", "")
        raise InputError(f"llama.cpp's converter cannot convert this model: {reason}") from None


def pre_tokenizer_name(tokenizer: Any, folder: Path, by_fingerprint: Callable[[Any], str]) -> str:
    """Returns llama.cpp's name, such as "qwen2", for the rule by which a BPE tokenizer splits text.

    The rules in `folder`'s tokenizer.json are first looked up in a table of known ones. Failing
    that, it calls `by_fingerprint`, the method of llama.cpp's converter that recognises a tokenizer
    by the ids that it gives one fixed test text. That method fails for a tokenizer that was trained
    anew, or that has an added token which occurs in the test text, such as `333`. So it is retried
    with such added tokens removed, one at a time.

    Raises InputError if no name is found. A wrong name is caught later, when llama.cpp's token ids
    are compared with transformers'.
    """
    file = folder / "tokenizer.json"
    content = json.loads(file.read_bytes()) if file.exists() else {}
    if "max_input_chars_per_word" in content.get("model", {}):
        return "default"  # The tokenizer is WordPiece, for which llama.cpp ignores the name.
    skips_merges = bool(content.get("model", {}).get("ignore_merges"))
    if name := _PRE_TOKENIZERS.get(
        (_splitting_rules(content.get("pre_tokenizer") or {}), skips_merges)
    ):
        return name
    asked: list[str] = []

    def encode(text: str) -> list[int]:
        """Returns the token ids of the converter's test text, and remembers that text."""
        asked.append(text)
        return tokenizer.encode(text)

    while True:
        try:
            return by_fingerprint(SimpleNamespace(encode=encode))
        except NotImplementedError:
            tokenizer = _drop_last_added_token(content, asked[-1])


def _convert_file(folder: Path, file_type: str, path: Path, job: ConversionJob) -> None:
    """Converts the model in `folder` to one GGUF file at `path`, with llama.cpp's converter.

    `file_type` is F16 or BF16. The converter is patched to follow the job's settings and metadata,
    to recognise more tokenizers, and to stream the tensors that it only rearranges.
    """
    import gguf
    import torch

    conversion = importlib.import_module("conversion")
    settings = conversion.ModelBase.load_hparams(folder, False)
    architecture = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
    with torch.inference_mode():
        # The converter would take braces in the file's name for a template.
        draft = path.with_name("draft.gguf")
        model_class = conversion.get_model_class(architecture)
        model = model_class(folder, gguf.LlamaFileType[f"MOSTLY_{file_type}"], draft)
        model = getattr(model, "impl", model)  # Mistral 3's class hands its work to another.
        # For GPT-2, the converter reads a key that transformers has dropped.
        if "n_positions" in model.hparams:
            model.hparams.setdefault("n_ctx", model.hparams["n_positions"])
        vars(model).update(job.settings)
        if model.model_arch == gguf.MODEL_ARCH.BERT and has_unigram_tokenizer(folder):
            model.set_vocab = lambda: write_vocabulary(model.gguf_writer, folder, model.hparams)
        by_fingerprint, prepare_metadata = model.get_vocab_base_pre, model.prepare_metadata

        def prepare_with_our_metadata(vocab_only: bool) -> None:
            """Lets llama.cpp's converter prepare its GGUF metadata, and then adds ours."""
            prepare_metadata(vocab_only=vocab_only)
            _override_metadata(model.gguf_writer, job.metadata)

        model.get_vocab_base_pre = lambda t: pre_tokenizer_name(t, folder, by_fingerprint)
        model.prepare_metadata = prepare_with_our_metadata
        for name in [name for name in model.model_tensors if name.endswith(_GPT2_MASKS)]:
            del model.model_tensors[name]
        write_streamed(model, f"Converting to {file_type}")
    draft.rename(path)


def _convert_projector(folder: Path, job: ProjectorJob) -> None:
    """Converts the vision tower and projector of the model in `folder` to an F16 file."""
    import gguf
    import torch

    conversion = importlib.import_module("conversion")
    settings = conversion.ModelBase.load_hparams(folder, False)
    original: Any = conversion.get_model_class(settings["architectures"][0], mmproj=True)

    class Projector(original):
        """The converter's class for the model, with another choice of tensors."""

        @classmethod
        def filter_tensors(cls, item: tuple[str, Any]) -> Any:
            """Gives a tensor its published name, and keeps the embedding of Pixtral's row break."""
            name, load = item
            if hasattr(cls, "img_break_tok_id") and name.endswith("embed_tokens.weight"):
                return "model.embed_tokens.weight", load
            name = _MODEL_PREFIX.sub("", name)
            return super().filter_tensors((_SIGLIP.sub(r"\g<0>vision_model.", name), load))

    with torch.inference_mode():
        draft = job.path.with_name("draft.gguf")
        model = Projector(folder, gguf.LlamaFileType.MOSTLY_F16, draft, model_name=job.name)
        model.preprocessor_config = job.settings
        write_streamed(model, "Converting the projector")
    draft.rename(job.path)


def _override_metadata(writer: Any, metadata: Mapping[str, Value]) -> None:
    """Adds the GGUF entries in `metadata` to `writer`, and drops the converter's sampling defaults.

    llama.cpp stops only at tokens that a key such as `tokenizer.ggml.eot_token_id` names. So stop
    tokens in `metadata` that have no such key are given unused keys of that kind, of which there
    are at most six. A BPE tokenizer with no merges also gets a dummy merge, since llama.cpp demands
    one.
    """
    import gguf

    written, types = writer.kv_data[0], gguf.GGUFValueType
    for key in [key for key in written if key.startswith("general.sampling.")]:
        del written[key]
    for key, value in metadata.items():
        # llama.cpp reads every integer as unsigned, except for a sampling default.
        is_unsigned = type(value) is int and not key.startswith("general.sampling.")
        value_type = types.UINT32 if is_unsigned else types.get_type(value)
        writer.add_key_value(key.format(arch=writer.arch), value, value_type)
    stops = metadata.get(ALL_STOPS, [])
    assert isinstance(stops, list)
    taken = {key: written[key].value for key in STOP_KEYS if key in written}
    free = [key for key in STOP_KEYS if key not in taken]
    for key, stop in zip(free, [s for s in stops if s not in taken.values()], strict=False):
        writer.add_uint32(key, stop)
    if written["tokenizer.ggml.model"].value == "gpt2" and _MERGES not in written:
        # A tokenizer of bytes has no merges, and llama.cpp demands one. This one never applies.
        writer.add_array(_MERGES, ["<no> <merges>"])


def _splitting_rules(step: dict[str, Any]) -> tuple[str, ...]:
    """Flattens `step`, the `pre_tokenizer` entry of tokenizer.json, into its rules for splitting.

    A rule is "ByteLevel", "Digits", the regex of a `Split`, or "unknown" for a step whose type or
    options are not recognised. A `ByteLevel` step that does not split adds no rule.
    """
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            return tuple(rule for each in steps for rule in _splitting_rules(each))
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ("ByteLevel",) if step.get("use_regex", True) else ()
        case {"type": "Digits", "individual_digits": True}:
            return ("Digits",)
        case {"type": "Split", "pattern": {"Regex": pattern}}:
            return (pattern,)
    return ("unknown",)


def _drop_last_added_token(content: dict[str, Any], text: str) -> Any:
    """Removes one added token from the parsed tokenizer.json `content`, and rebuilds the tokenizer.

    Of the added tokens that occur in `text`, it removes the one listed last, in place. Returns an
    object whose `encode` gives token ids. Raises InputError if no added token occurs in `text`.
    """
    from tokenizers import Tokenizer

    found = [token for token in content.get("added_tokens", ()) if token["content"] in text]
    if not found:
        raise InputError(
            "llama.cpp has no pre-tokenizer that is known to split text as this model's does.\n"
            "Remove gguf from the recipe, or use a newer llama.cpp."
        )
    content["added_tokens"].remove(found[-1])
    backend = Tokenizer.from_str(json.dumps(content))
    return SimpleNamespace(encode=lambda text: backend.encode(text).ids)
