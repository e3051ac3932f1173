import json
import random
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.formats import hct_files
from tests.checkpoints.formats.hct_files import every_layout, htns, lossless, write_folder
from tests.inspection.looking import SAMPLES, needs_samples
from weightship.checkpoints.checkpoint import open_checkpoint
from weightship.checkpoints.formats.weights import Hints
from weightship.errors import InputError
from weightship.tensors.lazy import stored_parts

LAYOUTS = every_layout()
MATRIX = LAYOUTS["raw"][1]
SOME = lossless(torch.ones(2))


def weights_of(folder, names=()):
    return open_checkpoint(str(folder), Hints(known_names=lambda: names)).weights


def open_one(folder, content):
    return weights_of(write_folder(folder, {"w": content})).tensors["w"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_range_of_every_layout_decodes(tmp_path, layout):
    rng = random.Random(layout)
    for seed, shape in enumerate([(7, 13), (1, 40), (33, 1), (16, 32)]):
        content, expected = every_layout(*shape, seed)[layout]
        tensor = open_one(tmp_path / str(seed), content)
        np.testing.assert_allclose(tensor.load(), expected, atol=1e-5)
        read = tensor.reader()
        for _ in range(20):
            start, stop = sorted(rng.choices(range(tensor.numel + 1), k=2))
            np.testing.assert_allclose(read(start, stop), expected.flat[start:stop], atol=1e-5)


@pytest.mark.parametrize("dtype", hct_files.DTYPE_CODES)
@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (2, 3, 4)])
def test_blocks_keep_dtype_shape_and_bits(tmp_path, dtype, shape):
    source = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 20).to(dtype)
    found = open_one(tmp_path, lossless(source, version=2, block=7)).load()
    assert found.dtype == dtype
    assert torch.equal(found, source)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_observer_sees_the_file_once_and_in_order(tmp_path, layout):
    content = LAYOUTS[layout][0]
    tensor, seen = open_one(tmp_path, content), bytearray()

    def on_read(stored, offset, chunk):
        assert [stored] == stored_parts(tensor)
        assert offset == len(seen)
        seen.extend(chunk)

    list(tensor.tiles(on_read))
    assert seen == content


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_truncation_is_an_error_that_names_the_file(tmp_path, layout):
    content = LAYOUTS[layout][0]
    for size in [*range(0, len(content), 11), len(content) - 1]:
        with pytest.raises(InputError, match=r"w\.hct cannot be decoded"):
            open_one(tmp_path, content[:size]).load()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_changed_byte_is_refused_or_harmless_where_there_are_hashes(tmp_path, layout):
    content, expected = LAYOUTS[layout]
    rng, refused = random.Random(0), 0
    for _ in range(150):
        damaged = bytearray(content)
        damaged[rng.randrange(len(content))] ^= rng.randrange(1, 256)
        try:
            found = open_one(tmp_path, damaged).load()
        except InputError as error:
            assert "w.hct" in str(error)
            refused += 1
        else:
            if not content.startswith(b"HCTN\1"):
                np.testing.assert_allclose(found, expected, atol=1e-5)
    assert refused


def test_fragments_that_upstream_would_pad_with_zeros_are_refused(tmp_path):
    lossy, _ = hct_files.largest_coefficients(MATRIX)
    terms, _ = hct_files.low_rank(*MATRIX.shape, np.random.default_rng(0))
    shortened = struct.pack("<HHI", 2, 3, 1) + lossy[2][8:10]
    for why, bodies, encoding, numbers in [
        ("number of coefficients", [*lossy[:2], shortened], 0, None),
        ("fragment number and count", lossy[:2], 0, None),
        ("missing or repeated", lossy, 0, [0, 1, 1]),
        ("head of fragment 0", hct_files.interleaved(MATRIX)[:2], 0, None),
        ("fragment 0 is truncated", [terms[0][:-4]], 2, None),
        ("hold no values", terms[2:], 2, None),
        ("random-projection", terms, 1, None),
    ]:
        with pytest.raises(InputError, match=why):
            open_one(tmp_path, htns(bodies, MATRIX.shape, encoding, numbers=numbers)).load()


def test_a_huge_claim_is_refused_from_the_header(tmp_path):
    with pytest.raises(InputError, match="the limit for a file of"):
        open_one(tmp_path, htns(hct_files.pairs(MATRIX), (50_000, 50_000), 0))


@pytest.mark.parametrize("shape", [(4, 16_777_213), (16_777_213, 4), (2, 4099, 4099), (2**21,)])
def test_a_long_side_needs_a_file_of_a_size_to_match(tmp_path, shape):
    with pytest.raises(InputError, match="rows or columns"):
        open_one(tmp_path, htns(hct_files.pairs(MATRIX), shape, 0))
    assert open_one(tmp_path, htns([bytes(1 << 20)], shape, 0)).shape == shape


def test_zstd_that_libzstd_rejects_is_refused_on_opening(tmp_path):
    content = bytearray(lossless(torch.arange(64.0), zstd=True))
    content[78:] = bytes([0xFF]) * (len(content) - 78)
    with pytest.raises(InputError, match=r"w\.hct .*not standard zstd.*LZ4"):
        open_one(tmp_path, content)


def test_lz4_may_start_its_last_match_near_the_end(tmp_path):
    block = bytes([0x80]) + b"abcdefgh" + bytes([4, 0, 0x50]) + b"vwxyz"
    header = bytearray(hct_files.blocks(bytes(17), (17,), 3)[:64])
    header[20:28] = struct.pack("<Q", len(block))
    tensor = open_one(tmp_path, header + struct.pack("<II", 0, len(block)) + block)
    assert tensor.load().numpy().tobytes() == b"abcdefghefghvwxyz"


def test_names_are_mapped_forward_and_never_guessed(tmp_path):
    names = ["layers.0.self_attn.q_norm.weight", "mlp.gate_up_proj.weight_scale"]
    write_folder(tmp_path, dict.fromkeys([*names, "stray.bias"], SOME))
    (tmp_path / "._stray_bias.hct").write_bytes(b"\0\5\26\7")
    weights = weights_of(tmp_path, [*names, "absent.weight"])
    assert (weights.format, set(weights.tensors)) == ("hct", {*names, "stray_bias"})
    assert [fault.split()[0] for fault in weights.faults] == ["stray_bias.hct"]
    assert list(weights_of(tmp_path / "stray_bias.hct", ["stray.bias"]).tensors) == ["stray.bias"]


def test_a_file_that_fits_two_names_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a_b_c\.hct: a\.b_c or a_b\.c"):
        weights_of(write_folder(tmp_path, {"a_b_c": SOME}), ["a.b_c", "a_b.c"])


def test_the_manifest_gives_names_and_true_shapes(tmp_path):
    content, expected = every_layout(6, 4)["bundle"]
    write_folder(tmp_path, {"x": content})
    manifest = {
        "conv.weight": {"file": "x.hct", "shape": [2, 3, 4]},
        "lost.weight": {"file": "lost.hct", "shape": [1]},
    }
    (tmp_path / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8-sig")
    weights = open_checkpoint(str(tmp_path), Hints(known_names=pytest.fail)).weights
    np.testing.assert_allclose(
        weights.tensors["conv.weight"].load(), expected.reshape(2, 3, 4), atol=1e-5
    )
    assert weights.faults == ("lost.weight is in manifest.json, but lost.hct is missing",)

    for why, entry in [
        (r"its shape is \[6, 4\], but", {"conv.weight": {"file": "x.hct", "shape": [4, 6]}}),
        ("for both", {"conv_weight": manifest["conv.weight"]}),
        ("has no `file`", {"version": 1}),
    ]:
        (tmp_path / "manifest.json").write_text(json.dumps(manifest | entry))
        with pytest.raises(InputError, match=why):
            weights_of(tmp_path)


@needs_samples
def test_haagentis_own_files_decode_as_upstream_does():
    folders = [path for path in (SAMPLES / "hct").iterdir() if any(path.glob("*.hct"))]
    assert len(folders) == 11
    for folder in folders:
        reference = next(folder.glob("*.safetensors"), SAMPLES / "hct/source/model.safetensors")
        expected = load_file(reference)
        if folder.name == "edge-zstd-nonstandard":
            with pytest.raises(InputError, match=r"up_proj_weight\.hct .*not standard zstd"):
                weights_of(folder, expected)
            continue
        weights = weights_of(folder, expected)
        assert (set(weights.tensors), weights.faults) == (set(expected), ())
        tolerance = 1e-5 if reference.stem == "upstream-decoded" else 0
        for name, tensor in weights.tensors.items():
            found = tensor.load().float()
            torch.testing.assert_close(found, expected[name].float(), atol=tolerance, rtol=0)
