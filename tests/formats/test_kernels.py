"""The compiled loops change the speed of a release, and nothing else."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from formats.checkpoint_samples import stored
from installing import install_into

from weightship.tensors import kernels
from weightship.tensors.arrays import as_torch, rounded_sum
from weightship.tensors.finite import INFINITY, NAN, fault_in
from weightship.tensors.lazy import bytes_of
from weightship.tensors.sums import column_sums


@pytest.mark.usefixtures("with_and_without_kernels")
def test_a_sum_is_torchs_at_every_length_and_offset():
    """Vectors cover the middle of an array, and other code its ends."""
    chance = np.random.default_rng(0)
    values = chance.integers(1 << 16, size=200, dtype=np.uint16)
    addend = chance.normal(size=200).astype(np.float32)
    with np.errstate(all="ignore"):
        for length in range(140):
            part = slice(length % 33, length % 33 + length)
            found = rounded_sum(values[part], "bfloat16", addend[part].copy(), "bfloat16")
            exact = as_torch(values[part], "bfloat16").float() + torch.from_numpy(addend[part])
            torch.testing.assert_close(
                as_torch(found, "bfloat16"), exact.bfloat16(), rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("value", "fault"), [("max", None), ("inf", INFINITY), ("nan", NAN)], ids=str
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_fault_is_found_in_every_place(dtype, value, fault, sign):
    kind = getattr(torch, dtype)
    planted = torch.tensor(torch.finfo(kind).max if value == "max" else float(value), dtype=kind)
    for place in range(101):
        values = torch.linspace(-2, 2, 101, dtype=kind)
        values[place] = planted.copysign(sign)
        assert fault_in(bytes_of(values), dtype) == fault


@pytest.mark.parametrize("shape", [(1, 5), (3000, 1), (3000, 2), (700, 333), (3, 140_000)], ids=str)
def test_column_sums_are_the_same_bits(shape, compiled, monkeypatch):
    seeded = torch.Generator().manual_seed(0)
    # So far apart that the order of the additions shows, even in float64.
    scales = 2.0 ** torch.randint(-40, 40, shape, generator=seeded)
    values = (torch.randn(shape, generator=seeded) * scales).bfloat16()
    found = column_sums(stored(values))
    np.testing.assert_allclose(found, values.double().sum(0), rtol=1e-9)
    monkeypatch.setattr(kernels, "compiled", None)
    assert found.tobytes() == column_sums(stored(values)).tobytes()


def test_arrays_that_do_not_fit_are_refused(compiled):
    halves, floats = np.zeros(8, np.uint16), np.zeros(8, np.float32)
    for values, addend in [(halves[:7], floats), (halves, floats[:7])]:
        with pytest.raises(ValueError, match="lengths differ"):
            compiled.add_and_round(halves.copy(), values, addend)
    for width in (0, 3):
        with pytest.raises(ValueError, match="not whole"):
            compiled.add_rows(np.zeros(width), halves)
    with pytest.raises(ValueError, match="contiguous"):
        compiled.largest_magnitude(halves[::2])


@pytest.mark.slow
@pytest.mark.parametrize("setting", [{"CC": "no-compiler"}, {"CFLAGS": "-ffast-math"}], ids=str)
def test_an_install_that_cannot_compile_them_releases_the_same_weights(setting, compiled, tmp_path):
    target = tmp_path / "installed"
    environment = os.environ | setting | {"PYTHONPATH": str(target)}

    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    install_into(target, environment)
    assert python("-c", "from weightship.tensors.kernels import *; print(compiled)") == "None\n"

    model = tiny.llama(torch.bfloat16, hidden_size=256, intermediate_size=1536)
    tiny.save_adapter(tmp_path / "lora", tiny.save_base(tmp_path / "base", model), size=0.02)
    usual = tiny.release(tmp_path / "lora", tmp_path / "usual", vocab={"add_tokens": ["<a>"]})
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("{checkpoint: lora, output: plain, vocab: {add_tokens: [<a>]}}")
    python("-m", "weightship", "run", recipe, "--direct")
    weights = [folder / "model.safetensors" for folder in (usual.path, tmp_path / "plain")]
    assert weights[0].read_bytes() == weights[1].read_bytes()
