import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from weightship.checkpoints.tokenizer import (
    read_tokens,
    with_added_tokens,
    without_limits,
    without_merges,
)
from weightship.errors import InputError
from weightship.storage.files import MemoryFile

LOOKALIKES = [
    "merges",
    "added_tokens",
    '"merges": ["a b"]',
    '"added_tokens": []',
    "padding",
    '"padding": {}',
    "}",
    "]",
    "\\",
    '"',
]
texts = st.sampled_from(LOOKALIKES) | st.text(max_size=4)


@st.composite
def tokenizer_files(draw):
    merges = st.lists(texts, max_size=4) | st.lists(st.lists(texts, min_size=2, max_size=2))
    vocab = {token: index for index, token in enumerate(draw(st.lists(texts, unique=True)))}
    content = {"model": {"vocab": vocab, "merges": draw(merges)}}
    if draw(st.booleans()):
        added = enumerate(draw(st.lists(texts, max_size=3)), 100)
        content["added_tokens"] = [{"id": index, "content": text} for index, text in added]
    text = json.dumps(
        content,
        indent=draw(st.sampled_from([None, 2])),
        ensure_ascii=draw(st.booleans()),
        sort_keys=draw(st.booleans()),
    )
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
    return content, MemoryFile("tokenizer.json", text.encode(encoding))


@settings(derandomize=True, deadline=None)
@given(tokenizer_files())
def test_only_the_merges_are_cut(sample):
    content, file = sample
    content["model"]["merges"] = []
    assert json.loads(without_merges(file).read()) == content


@settings(derandomize=True, deadline=None)
@given(tokenizer_files(), texts)
def test_only_the_added_tokens_grow(sample, token):
    content, file = sample
    content.setdefault("added_tokens", []).append({"id": 200, "content": token})
    assert json.loads(with_added_tokens(file, {200: {"content": token}}).read()) == content


@settings(derandomize=True, deadline=None)
@given(tokenizer_files(), texts)
def test_only_truncation_and_padding_are_dropped(sample, token):
    content, file = sample
    assert without_limits(file) == (file, {})
    limits = {
        "truncation": {"stride": 0},
        "padding": {"strategy": {"Fixed": 8}, "pad_token": token},
    }
    file, found = without_limits(MemoryFile(file.label, json.dumps(content | limits).encode()))
    assert (json.loads(file.read()), found) == (content | dict.fromkeys(limits), limits)


@pytest.mark.parametrize("content", [b'{"a": "\xe9"}', b'{"a": "b"}\xc3'], ids=["Latin-1", "cut"])
def test_text_that_is_not_unicode_is_reported(content):
    with pytest.raises(InputError, match="not UTF-8"):
        without_merges(MemoryFile("tokenizer.json", content))


def test_damage_among_the_merges_is_still_reported():
    file = MemoryFile("tokenizer.json", b'{"model": {"vocab": {}, "merges": ["a b" "c d"]}}')
    with pytest.raises(InputError, match="not valid JSON"):
        read_tokens({"tokenizer.json": file})


def test_a_file_with_other_content_is_read_anew():
    for index in (1, 2):
        file = MemoryFile("vocab.json", b'{"a": %d}' % index)
        assert read_tokens({"vocab.json": file}).ids == {"a": index}
