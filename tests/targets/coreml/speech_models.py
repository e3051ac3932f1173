"""Tiny real speech models with their processors, saved as transformers saves them."""

import json
import shutil
import string
import subprocess

import pytest
import tokenizers
import torch
import transformers

LETTERS = list(string.ascii_lowercase)


def save_wav2vec2(folder, family="Wav2Vec2", normalize=True, **settings):
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *LETTERS]
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(tokens),
        pad_token_id=0,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=48,
        conv_dim=(16, 16, 16),
        conv_kernel=(10, 8, 4),
        conv_stride=(5, 8, 4),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.2,
        **settings,
    )
    _save(getattr(transformers, f"{family}ForCTC"), config, folder)
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=normalize).save_pretrained(folder)
    return folder


def save_parakeet(folder):
    tokens = ["<unk>", "▁", *LETTERS, "<pad>"]
    encoder = transformers.ParakeetEncoderConfig(
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        intermediate_size=48,
        subsampling_conv_channels=8,
        initializer_range=0.2,
    )
    config = transformers.ParakeetCTCConfig(
        encoder_config=encoder.to_dict(), vocab_size=len(tokens), pad_token_id=len(tokens) - 1
    )
    _save(transformers.ParakeetForCTC, config, folder)
    ids = {token: i for i, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    transformers.ParakeetTokenizer(
        tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>"
    ).save_pretrained(folder)
    transformers.ParakeetFeatureExtractor().save_pretrained(folder)
    return folder


def save_lora(base, folder, strength):
    """A PEFT adapter on the attention projections, whose update is not zero."""
    import peft

    torch.manual_seed(1)
    model = transformers.AutoModelForCTC.from_pretrained(base)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=strength)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return folder


def speak(text, path):
    if shutil.which("espeak-ng") is None:
        pytest.skip("missing program: espeak-ng")
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text], check=True)
    return path


def _save(model_class, config, folder):
    torch.manual_seed(0)
    model = model_class(config)
    # Fresh norms and biases are ones and zeros, behind which a mistake in padding would hide.
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor += 0.2 * (torch.rand_like if "var" in name else torch.randn_like)(tensor)
    model.save_pretrained(folder)
