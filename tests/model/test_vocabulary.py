"""Added tokens get ids and rows, and stop and padding tokens reach every file that has them."""

import families
import pytest
import tiny
import torch
import transformers
from pieces import sentencepiece_model
from safetensors.torch import load_file

import weightship

EMBEDDING = "model.embed_tokens.weight"


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_tokens_are_added_in_order_and_padded(adapter, live, base, out):
    vocab = {"add_tokens": ["<laugh>", "</s>", "<sigh>", "<laugh>"], "pad_to_multiple": 64}
    tiny.release(adapter, out, vocab=vocab)
    ids = tokenizer_of(out).get_vocab()
    assert (ids["<laugh>"], ids["<sigh>"], ids["<|pad_token_319|>"], len(ids)) == (
        260,
        261,
        319,
        320,
    )
    assert tokenizer_of(base).get_vocab().items() <= ids.items()
    assert tokenizer_of(out).encode("a<laugh>b")[1] == 260
    tiny.assert_same_logits(out, live)


@pytest.mark.parametrize("rows", [260, 262, 512])
def test_new_rows_are_the_mean_of_the_real_ones(rows, tmp_path, out):
    config = transformers.PhiConfig(
        vocab_size=rows,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.PhiForCausalLM(config)
    torch.nn.init.normal_(model.lm_head.bias)
    base = tiny.save_base(tmp_path / "base", model)
    tiny.release(base, out, vocab={"add_tokens": ["<a>", "<b>"], "pad_to_multiple": 8})
    before, after = (load_file(folder / "model.safetensors") for folder in (base, out))
    for name in (EMBEDDING, "lm_head.weight", "lm_head.bias"):
        assert len(after[name]) == max(rows, 264)
        assert after[name][:260].equal(before[name][:260])
        assert after[name][264:].equal(before[name][264:])
        mean = before[name][:260].mean(0)
        torch.testing.assert_close(after[name][260:264], mean.expand(4, *mean.shape))


def test_new_rows_inside_the_padding_of_adapted_embeddings(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tiny.llama(vocab_size=320))
    live = tiny.save_adapter(tmp_path / "adapter", base, target_modules=["embed_tokens", "lm_head"])
    tiny.release(tmp_path / "adapter", out, vocab={"pad_to_multiple": 64})
    found, expected = (tiny.logits(model)[..., :260] for model in (tiny.load(out), live))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_described_token_starts_at_its_texts_mean(base, out):
    vocab = {"add_tokens": ["<a>", "<laugh>", "<b>"], "describe": {"<laugh>": "haha!"}}
    tiny.release(base, out, vocab=vocab)
    rows = load_file(out / "model.safetensors")[EMBEDDING]
    torch.testing.assert_close(rows[261], rows[tiny.tokenizer().encode("haha!")].mean(0))
    torch.testing.assert_close(rows[262], rows[:260].mean(0))


def test_new_eos_replaces_the_old_everywhere(base, out):
    (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    tiny.release(base, out, vocab={"eos_token": "<|speech_end|>"})
    assert tokenizer_of(out).eos_token_id == 3
    assert tiny.read_json(out / "special_tokens_map.json")["eos_token"] == "<|speech_end|>"
    for name in ("config.json", "generation_config.json"):
        expected = tiny.read_json(base / name) | {"eos_token_id": 3}
        assert tiny.read_json(out / name).items() >= expected.items()


@pytest.mark.parametrize("merge", [True, False])
def test_eos_that_was_just_added_is_not_the_only_stop(merge, adapter, base, out):
    tiny.edit_json(base / "generation_config.json", eos_token_id=[3, 2])
    vocab = {"add_tokens": ["<end>"], "eos_token": "<end>"}
    tiny.release(adapter, out, vocab=vocab, lora={"merge": merge})
    assert tokenizer_of(out).eos_token_id == 260
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [260, 3, 2]


def test_roles_stops_and_template(base, tmp_path, out):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}<end>")
    vocab = {
        "add_special_tokens": ["<end>", "<fill>"],
        "eos_token": "<end>",
        "extra_stop_tokens": ["</s>"],
        "pad_token": "<fill>",
        "chat_template": tmp_path / "chat.jinja",
    }
    tiny.release(base, out, vocab=vocab)
    tokenizer = tokenizer_of(out)
    assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (260, 261)
    assert tokenizer.decode([260, 261], skip_special_tokens=True) == ""
    assert tiny.load(out).generation_config.eos_token_id == [260, 2]
    assert tokenizer.chat_template == tiny.read_json(out / "tokenizer_config.json")["chat_template"]
    chat = [{"role": "user", "content": "hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "hi<end>"


@pytest.mark.parametrize("key", ["eos_token", "pad_token", "extra_stop_tokens"])
def test_unknown_token_is_an_error_not_id_zero(key, base, refused):
    refused(base, f"vocab.{key}", "Did you mean <|speech_end|>", vocab={key: "<|speach_end|>"})


def test_id_that_only_the_config_knows_is_not_taken(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tiny.llama(vocab_size=261, pad_token_id=260))
    tiny.release(base, out, vocab={"add_tokens": ["<a>"]})
    assert tokenizer_of(out).encode("<a>") == [261]
    before, after = (load_file(f / "model.safetensors")["lm_head.weight"] for f in (base, out))
    assert after[:261].equal(before)


def test_tokens_added_without_resizing_are_refused_or_given_rows(adapter, out, refused):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(adapter)
    refused(adapter, "[PAD]", "260 rows")
    tiny.release(adapter, out, vocab={"pad_to_multiple": 1})
    assert tiny.load(out).config.vocab_size == 261


def test_eos_that_training_changed_stops_generation(adapter, out):
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = "<|speech_end|>"
    tokenizer.save_pretrained(adapter)
    tiny.release(adapter, out)
    assert tiny.load(out).generation_config.eos_token_id == [3, 2]


def test_classifier_gets_the_padding_that_it_was_trained_with(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tiny.llama(torch.bfloat16, pad_token_id=None))
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(base, num_labels=1, pad_token_id=0)
    tiny.adapt(model, task_type="SEQ_CLS").save_pretrained(tmp_path / "reward")
    tiny.tokenizer().save_pretrained(tmp_path / "reward")
    tiny.release(tmp_path / "reward", out)
    assert tiny.logits(tiny.load(out)).shape == (2, 1)


def save_classifier(folder, base, *, whole=False, **settings):
    """Its tokenizer pads with id 2."""
    kind = transformers.AutoModelForSequenceClassification
    live = kind.from_pretrained(base, num_labels=1, **settings).eval()
    if not whole:
        live = tiny.adapt(live, task_type="SEQ_CLS", target_modules=["q_proj", "query"])
    live.save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(folder)
    return live


def assert_same_scores(out, live):
    padded = torch.cat([tiny.IDS, torch.full((2, 3), 2)], dim=1)
    found, expected = (tiny.logits(model, padded) for model in (tiny.load(out), live))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_trained_padding_replaces_the_bases_stale_id(base, tmp_path, out, refused):
    live = save_classifier(tmp_path / "reward", base, pad_token_id=2)
    refused(tmp_path / "reward", "padding id 2", "lora.merge: true", lora={"merge": False})
    tiny.release(tmp_path / "reward", out)
    assert_same_scores(out, live)


@pytest.mark.parametrize("pad_id", [0, 7])
def test_whole_classifier_keeps_the_padding_of_its_own_config(pad_id, base, tmp_path, out):
    live = save_classifier(tmp_path / "reward", base, whole=True, pad_token_id=pad_id)
    tiny.release(tmp_path / "reward", out, base=base)
    assert_same_scores(out, live)


def test_padding_id_that_positions_count_from_stays(tmp_path, out, refused):
    config = transformers.RobertaConfig(
        vocab_size=260, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
        initializer_range=0.3,
    )  # fmt: skip
    base = tiny.save_base(tmp_path / "base", transformers.RobertaForMaskedLM(config))
    live = save_classifier(tmp_path / "classifier", base)
    refused(tmp_path / "classifier", "counts positions", vocab={"pad_token": "<|speech_end|>"})
    tiny.release(tmp_path / "classifier", out)
    assert_same_scores(out, live)


def test_template_in_the_bases_config_outlives_a_tokenizer_without_one(adapter, base, out):
    (base / "chat_template.jinja").unlink()
    tiny.edit_json(base / "tokenizer_config.json", chat_template=tiny.CHAT)
    tiny.tokenizer().save_pretrained(adapter)
    (adapter / "chat_template.jinja").unlink()
    tiny.release(adapter, out)
    assert tokenizer_of(out).chat_template == tiny.CHAT


def test_further_adapters_tokenizer_never_displaces_a_trained_one(
    adapter, base, tmp_path, out, refused
):
    model, trained, other = tiny.load(base), tiny.tokenizer(), tiny.tokenizer()
    trained.add_tokens(["<new>"])
    model.resize_token_embeddings(261)
    tiny.adapt(model).save_pretrained(tmp_path / "grown", save_embedding_layers=True)
    trained.save_pretrained(tmp_path / "grown")
    lora = {"adapters": [{"path": adapter}]}

    other.add_tokens(["<other>"])
    other.save_pretrained(adapter)
    refused(tmp_path / "grown", "<other>", "other ids", lora=lora)
    tiny.tokenizer().save_pretrained(adapter)
    tiny.release(tmp_path / "grown", out, lora=lora)
    assert tokenizer_of(out).encode("<new>") == [260]


def test_tokens_added_under_unmerged_tied_trainable_tokens(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tiny.llama(tie_word_embeddings=True))
    tiny.save_adapter(tmp_path / "adapter", base, trainable_token_indices=[5])
    release = tiny.release(
        tmp_path / "adapter", out, lora={"merge": False}, vocab={"add_tokens": ["<a>"]}
    )
    assert {check.status for check in release.checks} == {"passed"}


def sentencepiece_folder(folder):
    tiny.llama(vocab_size=320).save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return "tokenizer.model"


def wordpiece_folder(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "quick", "fox", "##es"]
    config = transformers.BertConfig(
        vocab_size=len(words), hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.BertForMaskedLM(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")
    return "vocab.txt"


@pytest.mark.parametrize("build", [sentencepiece_folder, wordpiece_folder])
def test_folders_without_tokenizer_json(build, tmp_path, out):
    base = tmp_path / "base"
    vocabulary = build(base)
    tiny.release(base, out, vocab={"add_tokens": ["<laugh>"], "pad_to_multiple": 64})
    before, after = tokenizer_of(base), tokenizer_of(out)
    assert after.encode("the quick foxes") == before.encode("the quick foxes")
    assert len(before) in after.encode("the <laugh> fox")
    assert len(after) == tiny.load(out).config.vocab_size
    assert len(after) % 64 == 0
    assert (out / vocabulary).read_bytes() == (base / vocabulary).read_bytes()
    assert tiny.read_json(out / "added_tokens.json")["<laugh>"] == len(before)


def test_added_tokens_get_rows_in_gemmas_table_for_every_layer(tmp_path, out):
    live = families.save_lora(tmp_path / "adapter", families.save_base(tmp_path / "base", "gemma4"))
    tiny.release(tmp_path / "adapter", out, vocab={"add_tokens": ["<a>"], "pad_to_multiple": 512})
    tiny.assert_same_logits(out, live)
    assert (
        tiny.logits(tiny.load(out), torch.tensor([[len(tokenizer_of(out)) - 1]])).isfinite().all()
    )


def test_tokens_past_gemma_3ns_text_are_refused(tmp_path, refused):
    base = families.save_base(tmp_path / "base", "gemma3n_text")
    rows = tiny.read_json(base / "config.json")["vocab_size"]
    model = families.load(base)
    model.config.vocab_size += 8
    type(model)(model.config).save_pretrained(base)
    refused(base, f"no text from id {rows} on", vocab={"pad_to_multiple": 2048})


def test_plain_token_that_the_base_is_published_with_needs_no_row(adapter, base, live, out):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<unused>"])
    tokenizer.save_pretrained(base)
    tiny.release(adapter, out)
    tiny.assert_same_logits(out, live)


def test_table_that_misses_the_new_tokens_is_caught(tmp_path, out, monkeypatch):
    base = families.save_base(tmp_path / "base", "gemma4")
    monkeypatch.setattr("weightship.model.vocab_size.PER_LAYER_SIZE", "forgotten")
    with pytest.raises(weightship.CheckFailed, match="no row for its token"):
        tiny.release(base, out, vocab={"add_tokens": ["<a>"], "pad_to_multiple": 512})
