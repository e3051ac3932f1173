import random
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from weightship.datasets import counting
from weightship.datasets.counting import TokenCounter, can_count_by_word

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = "|".join(
    [
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{upper}{_LOWER}{lower}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for upper, lower in ("*+", "+*")
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
PIECES = [
    *"     \n\n\r\t\xa0\x85\x1c\u2028\u3000\u200b\u0301aaB1.'/語😀",
    "'s",
    "<x>",
    "<m>",
    "a" * 45,
]


def texts(seed, count=400):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randrange(25))) for _ in range(count)]


def split(regex):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(regex), "isolated"), byte_level])


def trained(pre_tokenizer=None, normalizer=None, added=()):
    """Its merges are learnt across spaces, so that a wrong cut changes the count."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([text.replace("a" * 45, "a") for text in texts(0)], trainer)
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.normalizer = normalizer
    tokenizer.add_tokens(["<x>", *added])
    return tokenizer


def exact(tokenizer, batch):
    return [len(tokenizer.encode(text, add_special_tokens=False)) for text in batch]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"added": [AddedToken("<m>", lstrip=True), "  ", "\n "]},
        {"pre_tokenizer": split(LLAMA_3)},
        {"pre_tokenizer": split(LLAMA_3.replace("{1,3}", "")), "normalizer": normalizers.NFC()},
        {"pre_tokenizer": split(O200K)},
    ],
    ids=["gpt2", "added whitespace", "llama3", "qwen", "o200k"],
)
def test_counting_by_word_is_exact(monkeypatch, options):
    monkeypatch.setattr(counting, "MAX_REMEMBERED_WORDS", 2000)
    tokenizer = trained(**options)
    assert can_count_by_word(tokenizer)
    counter = TokenCounter(SimpleNamespace(backend_tokenizer=tokenizer))
    for batch in [*map(texts, range(1, 6)), ["a \0 b", "a \1b"], [""], []]:
        assert counter.count(batch) == exact(tokenizer, batch)

    # As a chat template does: parts are joined by other text, and may be stripped or left out.
    groups = list(zip(*map(texts, range(6, 10)), strict=True))
    wholes = [glue + one + glue + two.strip() + glue for glue, one, two, _ in groups]
    overlapping = [(whole, group[1:]) for whole, group in zip(wholes, groups, strict=True)]
    assert any(len(counting._split_out_parts(*pair)) == 3 for pair in overlapping)
    assert counter.count_overlapping(overlapping) == exact(tokenizer, wholes)


@pytest.mark.parametrize(
    "options",
    [
        {"added": [AddedToken("<m>", rstrip=True)]},
        {"added": ["a a"]},
        {"normalizer": normalizers.Strip()},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)},
        {"pre_tokenizer": split(r"\p{L}+ ?|" + LLAMA_3)},
    ],
)
def test_tokenizers_that_look_across_spaces_get_whole_texts(options):
    tokenizer, batch = trained(**options), texts(1)
    counter = TokenCounter(SimpleNamespace(backend_tokenizer=tokenizer))
    assert counter.count(batch) == exact(tokenizer, batch)
    assert counter.count_overlapping([(text, [text]) for text in batch]) == exact(tokenizer, batch)
    assert counter._count_by_word(batch) != exact(tokenizer, batch)


def test_a_tokenizer_written_in_python_is_counted_too():
    from transformers import ByT5Tokenizer

    counter = TokenCounter(ByT5Tokenizer())
    assert counter.count(["é", "abc"]) == counter.count_with_uses(["é", "abc"]) == [2, 3]
