"""Finds llama.cpp's name for the rules by which a BPE tokenizer splits a text into words."""

import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from weightship.errors import InputError
from weightship.targets.gguf.converter_folder import read_tokenizer_json

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BLANKS
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_REST_WITH_SLASH = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _BLANKS
_O200K = "".join(f"{word}{_ENDINGS}?|" for word in _BY_CASE) + r"\p{N}{1,3}" + _REST_WITH_SLASH
_TEKKEN = "|".join(_BY_CASE) + r"|\p{N}" + _REST_WITH_SLASH
_QWEN35 = f"{_ENDINGS}|{_LEAD}" + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _BLANKS
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*" + _BLANKS,
)
# The key is the rules that split text, and whether a word in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_WORDS + r"\p{N}" + _REST,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), False): "dbrx",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), True): "llama-bpe",
    ((_O200K,), False): "gpt-4o",
    ((_O200K,), True): "gpt-4o",  # The converter itself gives gpt-oss this name.
    ((_TEKKEN,), True): "tekken",
    (_DEEPSEEK_V3, False): "deepseek-v3",
}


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
    content = read_tokenizer_json(folder)
    if "max_input_chars_per_word" in content.get("model", {}):
        return "default"  # The tokenizer is WordPiece, for which llama.cpp ignores the name.
    skips_merges = bool(content.get("model", {}).get("ignore_merges"))
    rules = _splitting_rules(content.get("pre_tokenizer") or {})
    if name := _PRE_TOKENIZERS.get((rules, skips_merges)):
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
            return (pattern.replace("\r", r"\r").replace("\n", r"\n"),)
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
