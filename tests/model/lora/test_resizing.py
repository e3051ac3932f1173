"""An adapter whose training resized the vocabulary may hold only some of the resized tensors."""

import families
import peft
import tiny
import torch
import transformers

BOTH_ENDS = {"modules_to_save": ["embed_tokens", "lm_head"]}


def train(tmp_path, family, new_tokens, *, trainable=False, **settings):
    """Adds tokens, resizes the model to its tokenizer, and saves a LoRA as PEFT does by default."""
    base = families.save_base(tmp_path / "base", family)
    model, tokenizer = families.load(base), transformers.AutoTokenizer.from_pretrained(base)
    old = len(tokenizer)
    tokenizer.add_tokens([f"<new{number}>" for number in range(new_tokens)])
    model.resize_token_embeddings(len(tokenizer))
    if trainable:
        settings["trainable_token_indices"] = list(range(old, len(tokenizer)))
    config = peft.LoraConfig(target_modules=r".*language_model.*\.q_proj", **settings)
    live = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for parameter in (each for each in live.parameters() if each.requires_grad):
            parameter.add_(0.05 * torch.randn_like(parameter))
    live.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", live, torch.tensor([[40, len(tokenizer) - 1, 41]])


def assert_answers_like(out, live, ids):
    found, expected = tiny.logits(tiny.load(out), ids), tiny.logits(live, ids)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_lost_rows_are_filled_only_on_request(tmp_path, out, refused):
    adapter, live, ids = train(tmp_path, "gemma4", 3, **BOTH_ENDS)
    refused(adapter, "lacks the new rows", "embed_tokens_per_layer", "fill_missing_from_base: true")
    release = tiny.release(adapter, out, fill_missing_from_base=True)
    assert any("with the mean of the base's" in each for each in release.manifest.changes)
    assert_answers_like(out, live, ids)


def test_spare_rows_are_cut_off_as_the_config_of_training_says(tmp_path, out):
    adapter, live, ids = train(tmp_path, "gemma3", 3)
    live.config.save_pretrained(adapter)
    tiny.release(adapter, out)
    assert_answers_like(out, live, ids)


def test_trainable_tokens_are_all_the_new_rows_of_tied_embeddings(tmp_path, out):
    adapter, live, ids = train(tmp_path, "gemma3", 70, trainable=True)
    tiny.release(adapter, out)
    assert_answers_like(out, live, ids)
