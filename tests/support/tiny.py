"""Tiny real models, built and saved by transformers and PEFT."""

import json
import subprocess
import sys

import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import weightship

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY = 260
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
IDS = torch.randint(4, VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(1))
CHAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def tokenizer():
    """Bytes, after <pad>, <s>, </s> and <|speech_end|>."""
    specials = ["<pad>", "<s>", "</s>", "<|speech_end|>"]
    pieces = specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>",
        chat_template=CHAT,
    )  # fmt: skip


def llama(dtype=torch.float32, seed=0, **settings):
    torch.manual_seed(seed)
    defaults = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.1,
        "pad_token_id": 0,
    }
    config = transformers.LlamaConfig(**defaults | settings)
    return transformers.LlamaForCausalLM(config).to(dtype).eval()


def save_base(folder, model=None, **options):
    """Saves a model (by default a Llama) with the tokenizer."""
    (model or llama()).save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def load(folder, kind=None):
    """Stock transformers, in float32. Fails if any tensor is missing."""
    kind = kind or getattr(transformers, read_json(folder / "config.json")["architectures"][0])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval()


def adapt(model, size=0.1, seed=1, **settings):
    """A PeftModel whose trainable tensors have all moved, as after training."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS} | settings)
    adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(size * torch.randn_like(parameter))
    return adapted.eval()


def save_adapter(folder, base, **settings):
    """Adapts the base in that folder, saves the adapter, and returns the live model."""
    live = adapt(load(base), **settings)
    live.save_pretrained(folder)
    return live


def save_trainer_file(
    folder, model, base, *, lora=None, precision="fp32", trained_tokenizer=None, prefix=""
):
    """A `.pt` beside its tokenizer and training_config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    state = {prefix + name: tensor for name, tensor in model.state_dict().items()}
    optimizer = {"state": {0: {"exp_avg": torch.full((64, 64), torch.nan)}}}
    torch.save({"model": state, "optimizer": optimizer, "step": 7}, folder / "checkpoint_7.pt")
    (trained_tokenizer or tokenizer()).save_pretrained(folder)
    config = {
        "modeling": {"parameters": {"model_name": str(base)}},
        "training": {"precision": precision},
        "lora": lora,
    }
    (folder / "training_config.json").write_text(json.dumps(config))
    return folder / "checkpoint_7.pt"


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(input_ids=ids).logits


def assert_same_logits(release, live, tolerance=2e-4):
    """The released folder under stock transformers, against the live, unmerged model."""
    expected = logits(live)
    found = logits(load(release))[..., : expected.shape[-1]]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def release(checkpoint, output, **recipe):
    return weightship.run({"checkpoint": checkpoint, "output": output, **recipe})


def cli(*arguments, **options):
    command = [sys.executable, "-m", "weightship", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def edit_tensors(path, edit):
    from safetensors.torch import load_file, save_file

    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit(tensors) or tensors, path, metadata={"format": "pt"})
