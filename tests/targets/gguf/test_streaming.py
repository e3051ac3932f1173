"""Tensors are converted and quantised in pieces, to the bytes that llama.cpp gives them whole."""

import subprocess
import sys

import numpy as np
import safetensors.torch
import torch

from tests.targets.gguf import kit
from weightship.targets.gguf import ggml, installation, streaming


def changed_in_place(a, b):
    a[0] = 0.0
    return a


def shifted_in_place(a, b):
    a += 1
    return a


# `a` and `b` have the shape (4, 12, 8).
STREAMED = {
    "first rows": lambda a, b: a[:3],
    "q and k": lambda a, b: a.reshape(4, 2, 6, 8).swapaxes(1, 2).reshape(48, 8),
    "stacked experts": lambda a, b: torch.stack([a[1], b[2], a[0]], dim=0),
    "joined": lambda a, b: torch.cat((a, b)),
    "half of fused experts": lambda a, b: a[..., 6:, :].contiguous(),
    "transposed experts": lambda a, b: a.transpose(-1, -2)[:, 1::2],
    "split": lambda a, b: a.split([5, 7], dim=1)[1],
}
COMPUTED = {
    "shifted": lambda a, b: a + 1,
    "shifted in place": shifted_in_place,
    "scaled in place": lambda a, b: a.mul_(2)[:2],
    "changed in place": changed_in_place,
    "sum": lambda a, b: a + b,
    "rounded": lambda a, b: a.half().float(),
    "other bits": lambda a, b: a.view(torch.int32).float(),
    "joined across": lambda a, b: torch.cat([a, b], dim=1),
    "stacked across": lambda a, b: torch.stack([a, b], 1),
    "partly computed": lambda a, b: torch.stack([a, -b]),
}


def streamed_values(path):
    """Runs in a fork, with the converter's own packages."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    converter = installation.find_converter()
    sys.path[:0] = [str(converter), str(converter / "gguf-py")]
    import gguf
    from conversion.base import LazyTorchTensor

    found = {}
    with torch.inference_mode(), gguf.utility.SafetensorsLocal(path) as stored:
        for name, operation in (STREAMED | COMPUTED).items():
            inputs = (LazyTorchTensor.from_local_tensor(stored[n]).to(torch.float32) for n in "ab")
            tensor = streaming._as_rearranged(operation(*inputs))
            found[name] = tensor and tensor.load().float().tolist()
    return found


def test_only_what_the_converter_rearranges_is_streamed(tmp_path):
    kit.llama_cpp()
    a, b = torch.randn(2, 4, 12, 8).bfloat16()
    safetensors.torch.save_file({"a": a.clone(), "b": b.clone()}, tmp_path / "model.safetensors")
    expected = {name: operation(a, b).float().tolist() for name, operation in STREAMED.items()}
    found = kit.in_a_fork(streamed_values, tmp_path / "model.safetensors")
    assert found == expected | dict.fromkeys(COMPUTED)


def test_q8_0_has_the_bytes_of_ggml_for_every_float16():
    """Neighbours in a block give many exact halves, and shuffled values all sorts of scales."""
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite, chance = every[np.isfinite(every)], np.random.default_rng(0)
    halves = np.arange(-254, 254, dtype=np.float16).repeat(32).reshape(-1, 32) / 2
    halves[:, 0] = 127
    coarse = torch.randn(1 << 18).bfloat16().half().numpy()
    parts = (finite, chance.permutation(finite), halves.ravel(), coarse, np.zeros(32, np.float16))
    rows = np.concatenate(parts).reshape(-1, 32)
    values = rows.astype(np.float32)
    llama_cpp = kit.llama_cpp()
    expected = kit.in_a_fork(lambda: ggml.Ggml(llama_cpp).quantise(values, "Q8_0"))
    assert np.array_equal(ggml.quantise_q8_0(rows.view(np.uint8), values), expected)


def test_the_workers_that_call_llama_cpp_start_without_torch():
    """Each would spend seconds on it, and torch's OpenMP would spin in llama.cpp's threads."""
    code = (
        "import sys; sys.modules['torch'] = None; "
        "from weightship.targets.gguf import file_checks, libllama, libmtmd, quantising, ties"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
