"""Makes the converter write the model's own tokenizer, with one token for each row.

The converter picks its way of reading a tokenizer by the model's family, and each way has gaps. So
what it writes is completed from tokenizer.json. Only `text_rows` runs outside its process.
"""

from pathlib import Path
from typing import Any

from weightship.errors import Error
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.targets.gguf.converter_folder import SPACE, is_sentencepiece, read_tokenizer_json
from weightship.targets.gguf.pre_tokenizers import pre_tokenizer_name
from weightship.targets.gguf.unigram import has_unigram_tokenizer, write_vocabulary

_TOKENS, _TYPES, _SCORES, _MERGES, _KIND = (
    f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "scores", "merges", "model")
)
_EMBEDDING = "token_embd.weight"
_UNUSED_SCORE = -10000.0


@torch_lock()
def text_rows(model: Model) -> int | None:
    """Returns how many of the model's tokens its GGUF file has, or None if the config lacks that.

    Gemma 3n's last tokens stand for pictures and sound. Its towers embed those, so they are left
    out with the towers.
    """
    from weightship.model.architecture import text_config

    config = text_config(model)
    if config.model_type == "gemma3n_text":
        return min(config.vocab_size, config.vocab_size_per_layer_input)
    return getattr(config, "vocab_size", None)


def patch_vocabulary(model: Any, folder: Path) -> None:
    """Changes how the converter's object `model` writes the tokenizer that lies in `folder`."""
    import gguf

    by_family, by_fingerprint = model.set_vocab, model.get_vocab_base_pre

    def set_vocab() -> None:
        """Adds the tokenizer to the file's metadata."""
        content = read_tokenizer_json(folder)
        if model.model_arch == gguf.MODEL_ARCH.BERT and has_unigram_tokenizer(folder):
            write_vocabulary(model.gguf_writer, folder, model.hparams)
            return
        try:
            by_family()
        except Error:
            raise
        except Exception:
            if is_sentencepiece(content) or "merges" not in content.get("model", {}):
                raise
            model._set_vocab_gpt2()  # The family usually has another kind of tokenizer than this.
        _complete(model.gguf_writer, content.get("added_tokens", []))

    model.set_vocab = set_vocab
    model.get_vocab_base_pre = lambda each: pre_tokenizer_name(each, folder, by_fingerprint)


def stop_forcing_bos(writer: Any) -> None:
    """Renames Gemma 4's kind of tokenizer, for which llama.cpp adds BOS whatever the file says.

    Under Sarvam's name it applies the same rules, and heeds the file. On Gemma 4's published
    vocabulary, both give the same ids and the same text.
    """
    if writer.kv_data[0][_KIND].value == "gemma4":
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("sarvam-moe")


def _complete(writer: Any, added_tokens: list[dict[str, Any]]) -> None:
    """Gives the written vocabulary one token for each row, and the added tokens that it lacks."""
    import gguf

    written, kinds = writer.kv_data[0], gguf.TokenType
    if written[_KIND].value == "gpt2" and _MERGES not in written:
        # A tokenizer of bytes has no merges, and llama.cpp demands one. This one never applies.
        writer.add_array(_MERGES, ["<no> <merges>"])
    if _TYPES not in written or _EMBEDDING not in writer.tensors[0]:
        return
    rows = writer.tensors[0][_EMBEDDING].shape[0]
    # Some of the converter's ways give bytes, and others text. A GGUF list cannot have both.
    tokens = [each.encode() if isinstance(each, str) else each for each in written[_TOKENS].value]
    lacking = range(len(tokens), rows)
    tokens = [*tokens[:rows], *(f"[PAD{index}]".encode() for index in lacking)]
    types = [*written[_TYPES].value[:rows], *(kinds.UNUSED for _ in lacking)]
    for token in added_tokens:
        index, text = token["id"], token["content"]
        if index < rows and types[index] in (kinds.NORMAL, kinds.UNUSED):
            # llama.cpp reads and prints an added token as it stands, like Gemma's runs of spaces.
            tokens[index] = (text if text.strip(SPACE) else " " * len(text)).encode()
            types[index] = kinds.CONTROL if token["special"] else kinds.USER_DEFINED
    written[_TOKENS].value, written[_TYPES].value = tokens, types
    if scores := written.get(_SCORES):
        scores.value = [*scores.value[:rows], *(_UNUSED_SCORE for _ in lacking)]
