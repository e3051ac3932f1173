"""Text-to-speech models, judged by the live model's own `forward` and `generate`.

CSM and Dia have one vocabulary of text and one of audio codes. Orpheus has its codes as tokens.
"""

import shutil
from pathlib import Path

import families
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import weightship
from weightship import record_witness
from weightship.checks import behaviour

SAMPLE = Path(__file__).parents[3] / "shared/samples/families/speech-with-two-vocabularies"
SIZES = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.1,
}  # fmt: skip
NEW = ["<laugh>", "<sigh>"]
TEXT = torch.randint(4, 250, (1, 12), generator=torch.Generator().manual_seed(0))


def csm():
    codes = {"vocab_size": 35, "num_codebooks": 4}
    codec = SIZES | {
        "model_type": "mimi", "codebook_dim": 16, "codebook_size": 32, "num_filters": 4,
        "num_quantizers": 4, "upsample_groups": 32, "upsampling_ratios": [4, 2],
        "vector_quantization_hidden_dimension": 16,
    }  # fmt: skip
    config = transformers.CsmConfig(
        **SIZES, **codes, text_vocab_size=260, codec_config=codec, codebook_pad_token_id=34,
        depth_decoder_config=SIZES | codes | {"backbone_hidden_size": 32},
        bos_token_id=1, pad_token_id=0, audio_token_id=258, audio_eos_token_id=259,
    )  # fmt: skip
    return transformers.CsmForConditionalGeneration(config), tiny.tokenizer()


def dia():
    decoder = SIZES | {
        "cross_num_attention_heads": 4, "cross_num_key_value_heads": 4, "cross_head_dim": 8,
        "cross_hidden_size": 32,
    }  # fmt: skip
    config = transformers.DiaConfig(encoder_config=SIZES, decoder_config=decoder)
    return transformers.DiaForConditionalGeneration(config), transformers.DiaTokenizer()


def orpheus():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<custom_token_{index}>" for index in range(70)])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|audio|>"]})  # It has no row.
    return tiny.llama(vocab_size=330, tie_word_embeddings=True), tokenizer


def train(folder, build, kind):
    """Saves a base and a fine-tune with its witness, and returns the latter and the live model."""
    torch.manual_seed(0)
    model, tokenizer = build()
    base, checkpoint = folder / "base", folder / "checkpoint"
    model.save_pretrained(base)
    tokenizer.save_pretrained(base)
    if kind == "full":
        live = families.save_full(checkpoint, base)
    else:
        live = families.save_lora(checkpoint, base, target_modules=tiny.PROJECTIONS)
    record_witness(live, tokenizer, checkpoint)
    return checkpoint, live


def speak(model, ids=TEXT, **options):
    return model.generate(input_ids=ids, max_new_tokens=20, do_sample=False, **options)


def assert_speaks_like(release, live, build):
    served = tiny.load(release)
    expected = tiny.logits(live, TEXT)
    found = tiny.logits(served, TEXT)
    # Only Orpheus may come to predict more tokens.
    found = found[..., : expected.shape[-1]] if build is orpheus else found
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    options = {"depth_decoder_do_sample": False} if build is csm else {}
    assert speak(served, **options).equal(speak(live, **options))
    weightship.verify(release)


@pytest.mark.parametrize("tokens", [[], NEW], ids=["as trained", "added tokens"])
@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize("build", [csm, dia, orpheus])
def test_release_speaks_like_the_live_model(build, kind, tokens, tmp_path, out):
    checkpoint, live = train(tmp_path, build, kind)
    release = tiny.release(checkpoint, out, vocab={"add_tokens": tokens})
    assert_speaks_like(out, live, build)
    assert not [c for c in release.manifest.checks if "witness" in c.name and c.status != "passed"]
    if tokens:
        ids = transformers.AutoTokenizer.from_pretrained(out)("a<laugh>b<sigh>").input_ids
        assert len(ids) == 4
        assert speak(tiny.load(out), torch.tensor([ids])).numel()


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_tokens_that_training_added_to_csm(kind, tmp_path, out):
    model, tokenizer = csm()
    tiny.save_base(tmp_path / "base", model)
    live = tiny.load(tmp_path / "base")
    tokenizer.add_tokens(NEW)
    tokenizer.eos_token = "<|speech_end|>"  # As an audio code, its id must not end the speech.
    live.embed_text_tokens = torch.nn.Embedding(262, 32)
    live.config.text_vocab_size = 262
    if kind == "lora":
        live = tiny.adapt(live, modules_to_save=["embed_text_tokens"])
    live.save_pretrained(tmp_path / "checkpoint")
    tokenizer.save_pretrained(tmp_path / "checkpoint")
    tiny.release(tmp_path / "checkpoint", out, base=tmp_path / "base")
    assert tiny.load(out).generation_config.eos_token_id is None
    new = torch.tensor([[5, 260, 261]])
    torch.testing.assert_close(
        tiny.logits(tiny.load(out), new), tiny.logits(live, new), atol=2e-4, rtol=0
    )


def test_advice_for_tokens_without_rows_grows_the_text_vocabulary(tmp_path, out, refused):
    checkpoint, live = train(tmp_path, csm, "lora")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(NEW)
    record_witness(live, tokenizer, checkpoint)
    tokenizer.save_pretrained(checkpoint)
    refused(checkpoint, "past the 260 rows", "vocab.pad_to_multiple: 1")
    tiny.release(checkpoint, out, vocab={"pad_to_multiple": 1})
    assert_speaks_like(out, live, csm)
    assert tiny.load(out).embed_text_tokens.num_embeddings == 262


def test_what_audio_codes_rule_out_is_refused(tmp_path, refused):
    checkpoint, _ = train(tmp_path, csm, "lora")
    refused(checkpoint, "audio codes", "Remove vocab.eos_token", vocab={"eos_token": "</s>"})
    refused(checkpoint, "lora.merge: true", vocab={"add_tokens": NEW}, lora={"merge": False})


def test_audio_head_with_further_codes_is_caught(tmp_path, out, monkeypatch):
    checkpoint, _ = train(tmp_path, csm, "lora")
    instantiate = behaviour.instantiate

    def with_wider_head(release, **options):
        model = instantiate(release, **options)
        model.lm_head.register_forward_hook(lambda *call: torch.nn.functional.pad(call[2], (0, 2)))
        return model

    monkeypatch.setattr(behaviour, "instantiate", with_wider_head)
    with pytest.raises(weightship.CheckFailed, match="37 logits, not 35"):
        tiny.release(checkpoint, out, verify={"witness": "off"})


def test_role_gives_a_row_to_a_token_that_lacks_one(tmp_path, out):
    checkpoint, live = train(tmp_path, orpheus, "lora")
    tiny.release(checkpoint, out, vocab={"pad_token": "<|audio|>"})
    assert tiny.load(out).config.vocab_size == 331
    tiny.assert_same_logits(out, live)


@pytest.mark.skipif(not SAMPLE.is_dir(), reason="the shared samples are not beside the checkout")
def test_sample_with_two_vocabularies(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "sample")
    weightship.run(folder / "recipe.yaml")
    expected = load_file(folder / "expected.safetensors")
    found = tiny.logits(tiny.load(folder / "out"), expected["input_ids"])
    torch.testing.assert_close(found, expected["logits"], atol=2e-4, rtol=0)
