"""Tokenizers of a few hundred tokens, which split text by the rules of the published ones."""

import importlib.util
import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CORPUS = [
    "The ferry leaves the harbour at seven, and it is back before the lamps are lit.",
    "You are a helpful assistant. What is the weather like in the mountains today?",
    "I don't know, but we'll ask the user and the system; then the model will answer.",
    "She counted 12 boats, 345 gulls and 6789 herrings.\n\nNothing else was moving.",
    "def total(prices):\n    return sum(price for price in prices)",
    "Über den Fluß, à côté du café: 你好，世界",  # noqa: RUF001
]

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_MARKS_OR_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


def _either(*patterns):
    """Joins patterns into one that ends with the usual rules for white space."""
    return "|".join((*patterns, _SPACES))


QWEN2 = (_either(_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}", _MARKS),)
QWEN35 = (_either(_ENDINGS, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)
LLAMA3 = (_either(_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _MARKS),)
O200K = (_either(*(f"{word}{_ENDINGS}?" for word in _CASED), r"\p{N}{1,3}", _MARKS_OR_SLASH),)
TEKKEN = (_either(*_CASED, r"\p{N}", _MARKS_OR_SLASH),)
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)


@dataclass(frozen=True)
class ByteLevel:
    """A byte-level BPE tokenizer.

    Attributes:
        rules: The patterns that split text. With none, it is split as GPT-2 does.
        special: The special tokens, with spaces between them.
        roles: Entries of tokenizer_config.json, such as `eos_token`.
        template: The name of a published chat template in TRL's package.
        plain: Added tokens that are not special, such as `<think>`.
        special_first: Whether the special tokens have the lowest ids, or else the highest.
        whole_words: Whether a word that is in the vocabulary skips the merges.
        stripping: The added tokens that swallow the blanks after them.
        in_settings: Further special tokens, which only tokenizer_config.json lists.
    """

    rules: tuple[str, ...]
    special: str
    roles: dict
    template: str | None
    plain: str = ""
    tokenizer_class: str = "PreTrainedTokenizerFast"
    special_first: bool = False
    whole_words: bool = False
    adds_bos: bool = False
    stripping: str = ""
    in_settings: str = ""

    def save(self, folder):
        """Writes the tokenizer's files, and returns the id of each token."""
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=self.whole_words))
        splits = [pre_tokenizers.Split(tokenizers.Regex(rule), "isolated") for rule in self.rules]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes]) if splits else to_bytes
        backend.decoder = decoders.ByteLevel()
        if self.tokenizer_class == "Qwen2Tokenizer":
            backend.normalizer = normalizers.NFC()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=384,
            special_tokens=self.special.split() if self.special_first else [],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(CORPUS, trainer)
        backend.add_special_tokens(self._added(self.special))
        backend.add_tokens(self._added(self.plain))
        if self.adds_bos:
            bos = self.roles["bos_token"]
            backend.post_processor = processors.TemplateProcessing(
                single=f"{bos} $A",
                pair=f"{bos} $A {bos}:1 $B:1",
                special_tokens=[(bos, backend.token_to_id(bos))],
            )
        backend.save(str(folder / "tokenizer.json"))
        backend.add_special_tokens(self._added(self.in_settings))
        _save_settings(folder, self, backend)
        return backend.get_vocab()

    def _added(self, texts):
        """Returns the added tokens whose texts these are, with spaces between them."""
        return [
            tokenizers.AddedToken(text, normalized=False, rstrip=text in self.stripping.split())
            for text in texts.split()
        ]


@dataclass(frozen=True)
class SentencePiece:
    """A SentencePiece BPE tokenizer that falls back to bytes.

    Attributes:
        options: What SentencePiece's trainer is told, such as the ids of BOS and EOS.
        special: The special tokens among its pieces, with spaces between them.
        added: Special tokens that come after the pieces, and that tokenizer.model lacks.
        has_model_file: Whether tokenizer.model is published beside tokenizer.json.
        respelt: Texts of TRL's template, each with what this family has in its place.
    """

    tokenizer_class: str
    roles: dict
    template: str | None
    options: dict = field(default_factory=dict)
    special: str = ""
    added: str = ""
    has_model_file: bool = True
    adds_bos: bool = True
    respelt: dict = field(default_factory=dict)

    def save(self, folder):
        """Writes the tokenizer's files, and returns the id of each token."""
        from sentencepiece import SentencePieceTrainer

        written = io.BytesIO()
        symbols = [*self.special.split(), *self.options.get("user_defined_symbols", ())]
        SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_writer=written, vocab_size=448, model_type="bpe",
            byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
            num_threads=1, minloglevel=2, **self.options | {"user_defined_symbols": symbols},
        )  # fmt: skip
        (folder / "tokenizer.model").write_bytes(written.getvalue())
        kind = getattr(transformers, self.tokenizer_class)
        tokenizer = kind.from_pretrained(folder, add_bos_token=self.adds_bos)
        tokenizer.add_tokens(f"{self.special} {self.added}".split(), special_tokens=True)
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
        if not self.has_model_file:
            (folder / "tokenizer.model").unlink()
        _save_settings(folder, self, tokenizer.backend_tokenizer)
        template = folder / "chat_template.jinja"
        for old, new in self.respelt.items():
            template.write_text(template.read_text().replace(old, new))
        return tokenizer.get_vocab()


def _save_settings(folder, vocabulary, backend):
    """Writes the chat template, and tokenizer_config.json with its list of the added tokens."""
    added = json.loads(backend.to_str())["added_tokens"]
    settings = {
        "tokenizer_class": vocabulary.tokenizer_class,
        "add_bos_token": vocabulary.adds_bos,
        "added_tokens_decoder": {token.pop("id"): token for token in added},
        "clean_up_tokenization_spaces": False,
        "model_max_length": 131072,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | vocabulary.roles, indent=2))
    if vocabulary.template:
        template = (TEMPLATES / f"{vocabulary.template}.jinja").read_text()
        (folder / "chat_template.jinja").write_text(template)
