"""What the tests of every format share."""

import peft
import torch
import transformers

from weightship.checkpoints.formats import read_weights
from weightship.checkpoints.formats.weights import Hints
from weightship.storage.files import MemoryFile
from weightship.storage.locate import locate
from weightship.tensors.lazy import Stored, bytes_of

LORA_ALPHA = 6


def stored(values):
    content = bytes(bytes_of(values.detach().contiguous().reshape(-1)))
    dtype = str(values.dtype).removeprefix("torch.")
    return Stored(tuple(values.shape), dtype, MemoryFile("test", content), 0)


def small_llama(seed=0, **settings):
    """Its odd sizes do not divide among two ranks."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 21} | settings
    config = transformers.LlamaConfig(
        num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def with_lora(model, targets=("q_proj", "v_proj", "up_proj")):
    torch.manual_seed(7)
    config = peft.LoraConfig(
        r=2, lora_alpha=LORA_ALPHA, target_modules=list(targets), init_lora_weights=False
    )
    return peft.get_peft_model(model, config).eval()


def read(path, state_key=None):
    return read_weights(locate(str(path)), Hints(state_key))


def assert_same(lazy, expected):
    """Names, shapes, types and every byte, read tile by tile as a release does."""
    assert sorted(lazy) == sorted(expected)
    for name, tensor in expected.items():
        assert lazy[name].shape == tuple(tensor.shape), name
        assert f"torch.{lazy[name].dtype}" == str(tensor.dtype), name
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
        found = b"".join(bytes(bytes_of(tile)) for tile in lazy[name].tiles())
        assert found == (bytes(bytes_of(flat)) if flat.numel() else b""), name
