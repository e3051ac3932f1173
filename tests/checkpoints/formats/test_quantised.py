import json
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoints.formats.checkpoint_samples import assert_same, stored
from weightship.checkpoints.quantised import dequantise
from weightship.errors import InputError

FP8 = torch.float8_e4m3fn
FLOAT_8 = {"type": "float", "num_bits": 8, "symmetric": True}
quick = settings(derandomize=True, deadline=None, max_examples=60)


def plain(state, quantization=None, **config):
    tensors = {name: stored(values) for name, values in state.items()}
    return dequantise(tensors, config | {"quantization_config": quantization}, "the base")


def compressed_tensors(weights, **more):
    groups = {"group_0": {"weights": weights, "targets": ["Linear"]}}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | more


def four_bit(shape=(6, 128), dtype=torch.float32, **options):
    """A layer's state dict, and what bitsandbytes makes of it."""
    from bitsandbytes import functional

    torch.manual_seed(0)
    weight = (torch.randn(shape) * torch.rand(shape[0], 1)).to(dtype)
    packed, quant_state = functional.quantize_4bit(weight, **options)
    with torch.compiler.set_stance("force_eager"):  # Compiling takes half a minute.
        expected = functional.dequantize_4bit(packed, quant_state)
    assert (expected - weight).norm() < 0.2 * weight.norm()
    siblings = {f"a.weight.{k}": v for k, v in quant_state.as_dict(packed=True).items()}
    return {"a.weight": packed} | siblings, expected


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "blocksize", "storage"),
    [
        ((8, 128), torch.float32, 64, torch.uint8),
        ((7, 33), torch.float16, 64, torch.uint8),
        # Its CPU kernel is wrong where an even width is not a whole number of blocks.
        ((6, 256), torch.bfloat16, 256, torch.bfloat16),
        ((701, 515), torch.float32, 128, torch.uint8),  # Tiles that start inside a byte.
    ],
)
def test_four_bit_weights_are_what_bitsandbytes_computes(
    quant_type, double, shape, dtype, blocksize, storage
):
    options = {"quant_type": quant_type, "blocksize": blocksize, "quant_storage": storage}
    state, expected = four_bit(shape, dtype, compress_statistics=double, **options)
    tensors, scheme = plain(state | {"a.bias": torch.ones(3)})
    assert (sorted(tensors), scheme) == (["a.bias", "a.weight"], "bitsandbytes 4-bit")
    found = torch.cat(list(tensors["a.weight"].tiles())).view(shape)
    torch.testing.assert_close(found, expected, rtol=2 * torch.finfo(dtype).eps, atol=0)


@quick
@given(st.integers(0, 2999), st.integers(1, 500))
def test_any_range_of_a_four_bit_weight_can_be_read(start, count):
    weight = plain(four_bit((35, 101), compress_statistics=True)[0])[0]["a.weight"]
    whole = weight.load().flatten()
    assert torch.equal(weight.reader()(start, start + count), whole[start : start + count])


def state_with(**changes):
    state = {"blocksize": 64, "dtype": "float32", "shape": [6, 128]} | changes
    return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("suffix", "value", "message"),
    [
        (".absmax", None, "a.weight.absmax is missing"),
        (".absmax", torch.ones(6), "6 scales, and its shape needs 12"),
        ("", torch.ones(192, 1, dtype=torch.uint8), "192 bytes of data, and its shape needs 384"),
        (".quant_state.bitsandbytes__fp4", None, "without its quant state"),
        (".quant_state.bitsandbytes__fp4", state_with(blocksize=0), "block size is 0"),
        (".quant_state.bitsandbytes__fp4", state_with(shape=None), "no usable shape"),
        (".quant_state.bitsandbytes__fp4", state_with()[:9], "not valid JSON"),
    ],
)
def test_an_incomplete_four_bit_weight_is_refused(suffix, value, message):
    state = four_bit()[0] | {f"a.weight{suffix}": value}
    with pytest.raises(InputError, match=message):
        plain({name: tensor for name, tensor in state.items() if tensor is not None})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_eight_bit_weights_are_what_bitsandbytes_computes(dtype):
    from bitsandbytes import functional, nn

    layer = nn.Linear8bitLt(40, 7, bias=False, has_fp16_weights=False)
    with torch.compiler.set_stance("force_eager"):
        state = {f"a.{name}": tensor for name, tensor in layer.to("cpu").state_dict().items()}
        expected = functional.int8_vectorwise_dequant(state["a.weight"], state["a.SCB"])
    tensors, scheme = plain(state, {"load_in_8bit": True}, dtype=dtype)
    assert (list(tensors), scheme) == (["a.weight"], "bitsandbytes 8-bit")
    torch.testing.assert_close(tensors["a.weight"].load(), expected.to(getattr(torch, dtype)))


def test_mxfp4_experts_are_what_transformers_computes():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(118, 130, (3, 10, 2), dtype=torch.uint8)
    state = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    expected = {"experts.down_proj": convert_moe_packed_tensors(blocks, scales)}
    assert_same(plain(state, {"quant_method": "mxfp4"})[0], expected)


def test_block_fp8_is_what_transformers_computes():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(4, 8))
    quantizer = SimpleNamespace(quantization_config=config)
    state = Fp8Quantize(quantizer).convert({"a.weight": [torch.randn(12, 16)]})
    assert state["a.weight_scale_inv"].shape == (3, 2)
    parts = {name.removeprefix("a."): [tensor] for name, tensor in state.items()}
    expected = Fp8Dequantize(quantizer).convert(parts, full_layer_name="a.weight")
    tensors, scheme = plain(state, json.loads(config.to_json_string(False)), dtype="float32")
    assert scheme == "FP8"
    assert_same(tensors, expected)


@quick
@given(st.data())
def test_each_fp8_value_takes_the_scale_of_its_block(data):
    stack = data.draw(st.sampled_from([(), (1,), (3,)]))
    height, width, down, across = (data.draw(st.integers(1, 9)) for _ in range(4))
    torch.manual_seed(0)
    weight = torch.randn(*stack, height, width).to(FP8)
    scales = torch.rand(*stack, -(-height // down), -(-width // across))
    wide = scales[..., torch.arange(height) // down, :][..., torch.arange(width) // across]
    quantization = {"quant_method": "fp8", "weight_block_size": [down, across]}
    lazy = plain({"w": weight, "w_scale_inv": scales}, quantization, torch_dtype="float16")[0]["w"]
    start = data.draw(st.integers(0, weight.numel() - 1))
    expected = (weight.float() * wide).half().flatten()
    assert torch.equal(lazy.reader()(start, weight.numel()), expected[start:])


@pytest.mark.parametrize(
    ("quantization", "scale_name", "shape", "spread"),
    [
        ({"quant_method": "fp8"}, "weight_scale", (), lambda s: s),
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_scale_inv", (1,), lambda s: s),
        ({"quant_method": "fp8"}, "scale", (1, 1), lambda s: s),
        ({"quant_method": "fbgemm_fp8"}, "weight_scale", (6, 1), lambda s: s),
        (compressed_tensors(FLOAT_8), "weight_scale", (6,), lambda s: s[:, None]),
        (
            compressed_tensors(FLOAT_8 | {"strategy": "block", "block_structure": [3, 6]}),
            "weight_scale",
            (2, 1),
            lambda s: s.repeat_interleave(3, 0),
        ),
        (
            compressed_tensors(FLOAT_8 | {"strategy": "group", "group_size": 2}),
            "weight_scale",
            (6, 3),
            lambda s: s.repeat_interleave(2, 1),
        ),
    ],
)
@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float8_e8m0fnu])
def test_every_fp8_spelling_is_read(quantization, scale_name, shape, spread, scale_dtype):
    weight, scales = torch.randn(6, 6).to(FP8), (torch.rand(shape) + 0.1).to(scale_dtype)
    kept = {"norm.weight": torch.ones(6), "norm.k_scale": torch.ones(6)}
    state = {"a.weight": weight, f"a.{scale_name}": scales} | kept
    state |= {f"a.{name}": torch.ones(()) for name in ("input_scale", "k_scale", "v_scale")}
    expected = (weight.float() * spread(scales.float())).bfloat16()
    assert_same(plain(state, quantization)[0], {"a.weight": expected} | kept)


def test_fused_experts_take_a_scale_for_each_column():
    weight, scales = torch.randn(2, 3, 4).to(FP8), torch.rand(2, 1, 4)
    state = {"experts.down_proj": weight, "experts.down_proj_scale": scales}
    inner = {"dtype": "float32", "quantization_config": {"quant_method": "fbgemm_fp8"}}
    assert_same(plain(state, text_config=inner)[0], {"experts.down_proj": weight.float() * scales})


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a.weight": torch.ones(6, 6).to(FP8)}, "a.weight has no scale"),
        (
            {"a.weight": torch.ones(6, 6).to(FP8), "a.weight_scale_inv": torch.ones(2, 2)},
            r"scales \[2, 2\], which fit no one layout",
        ),
        (
            {"a.weight": torch.ones(6, 6), "a.weight_scale_inv": torch.ones(1, 1)},
            "a.weight_scale_inv belongs to a weight that is not stored as FP8",
        ),
    ],
)
def test_fp8_scales_are_never_guessed(state, message):
    with pytest.raises(InputError, match=message):
        plain(state, {"quant_method": "fp8"})


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "GPTQ, using the layout marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ, using the layout gemv"),
        ({"quant_method": "tomorrows"}, "tomorrows"),
        ({"bits": 4, "group_size": 64}, "a scheme that its config does not name"),
        (compressed_tensors({"type": "int", "num_bits": 3}), "3-bit int"),
        (compressed_tensors(FLOAT_8 | {"num_bits": 6}), "6-bit float"),
        (compressed_tensors(FLOAT_8 | {"symmetric": False}), "asymmetric"),
        (compressed_tensors(FLOAT_8, transform_config={"config_groups": {}}), "rotations"),
        (compressed_tensors(FLOAT_8, sparsity_config={"format": "sparse-bitmask"}), "sparse"),
    ],
)
def test_other_schemes_are_refused_by_name(quantization, name):
    with pytest.raises(InputError, match=f"(?s)the base is quantised with.*{name}.*16-bit model"):
        plain({"a.weight": torch.ones(2, 2)}, quantization)


@pytest.mark.parametrize(
    ("name", "dtype", "scheme"),
    [
        ("a.weight", FP8, "FP8"),
        ("a.weight_scale_inv", torch.float32, "an FP8 scale"),
        ("a.weight", torch.uint8, "packed"),
        ("a.qweight", torch.int32, "GPTQ or AWQ"),
        ("a.SCB", torch.float32, "bitsandbytes 8-bit"),
        ("experts.down_proj_blocks", torch.uint8, "MXFP4"),
    ],
)
def test_packed_tensors_that_no_config_explains_are_refused(name, dtype, scheme):
    with pytest.raises(InputError, match=f"(?s)no quantization_config.*{name}: {scheme}"):
        plain({name: torch.ones(2, 2).to(dtype)})


def test_a_plain_model_is_left_as_it_is():
    state = {"a.weight": torch.ones(2, 2), "position_ids": torch.arange(3), "scale": torch.ones(1)}
    state |= {"attn.bias": torch.ones(2, 2, dtype=torch.uint8), "a.input_scale": torch.ones(1)}
    tensors, scheme = plain(state)
    assert_same(tensors, state)
    assert scheme is None
