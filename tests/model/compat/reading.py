"""What a reader makes of a folder. As a script, it runs under transformers 4.57."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers

IDS = torch.randint(4, 100, (2, 24), generator=torch.Generator().manual_seed(1))
TEXTS = ["In 2024, the quick fox said: hi!", " a lazy dog\n", "東京 <laugh> the fox</s>"]
CHAT = [{"role": "user", "content": "the quick fox"}, {"role": "assistant", "content": "a dog"}]


def logits_of(model):
    more = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=IDS, **more).logits


def habits_of(tokenizer):
    """All that a server asks of a tokenizer."""
    encoded = [dict(tokenizer(text)) for text in TEXTS]
    ids = [each["input_ids"] for each in encoded]
    roles = ("bos_token_id", "eos_token_id", "pad_token_id", "image_token", "padding_side")
    return {
        "encoded": encoded,
        "pair": tokenizer(*TEXTS[:2])["input_ids"],
        "decoded": tokenizer.batch_decode(ids, skip_special_tokens=True),
        "roles": [getattr(tokenizer, role, None) for role in roles],
        "special": sorted(tokenizer.all_special_ids),
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(CHAT, tokenize=False),
    }


def read_logits(folder):
    name = json.loads(Path(folder, "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report["missing_keys"]
    return logits_of(model)


def read_habits(folder):
    return habits_of(transformers.AutoTokenizer.from_pretrained(folder))


def in_transformers_4(read, folders, scratch):
    """Maps each folder to `read(folder)`, or to the text of its error. Takes one process."""
    import pytest

    python = os.environ.get("TRANSFORMERS_4_PYTHON")
    if not python:
        pytest.skip("missing program: a Python with transformers 4.57 (`make test` builds it)")
    result = scratch / "read.pt"
    arguments = [read.__name__, json.dumps(folders, default=str), result]
    subprocess.run([python, __file__, *arguments], check=True)
    return dict(zip(folders, torch.load(result), strict=True))


def _attempt(read, folder):
    try:
        return read(folder)
    except Exception as error:
        return repr(error)


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.57")
    transformers.logging.set_verbosity_error()
    function = globals()[sys.argv[1]]
    torch.save([_attempt(function, folder) for folder in json.loads(sys.argv[2])], sys.argv[3])
