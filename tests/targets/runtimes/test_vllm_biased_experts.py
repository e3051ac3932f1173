"""What vLLM does with gpt-oss's experts in 8 bits, which is why `compressed` refuses them.

The folders are made by hand. A test that fails with a newer vLLM means that the refusal may go.
"""

import re

import pytest
import tiny
import vllm_server

from tests.support.vllm_families import LIMITS, tune
from weightship.targets.compressed.quantising import SCHEMES, quantization_config
from weightship.targets.compressed.selection import Selection
from weightship.tensors.dtypes import torch_dtype

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick"), pytest.mark.xdist_group("vllm")]

TWO_DEVICES = ("--tensor-parallel-size", "2")


@pytest.fixture
def tuned(tmp_path):
    vllm_server.require()
    return tune("gpt_oss", tmp_path)


def with_8_bit_experts(tuned, out, scheme_name, *, stacked):
    """Releases the model, quantises its experts in place, and returns the command to serve it."""
    scheme = SCHEMES[scheme_name]

    def quantise(tensors):
        for name in [each for each in tensors if re.search(r"experts\.\w+_proj$", each)]:
            # An expert of gpt-oss has a column for each output.
            scales = tensors[name].float().abs().amax(1, keepdim=True) / scheme.high
            codes = tensors.pop(name) / scales
            codes = (codes.round() if scheme.kind == "int" else codes).to(torch_dtype(scheme.dtype))
            if stacked:
                tensors |= {name: codes, f"{name}_scales": scales}
                continue
            experts, _, projection = name.rpartition(".")
            stacks = {"weight": codes, "weight_scale": scales, "bias": tensors.pop(f"{name}_bias")}
            for leaf, stack in stacks.items():
                for number, each in enumerate(stack):
                    tensors[f"{experts}.{number}.{projection}.{leaf}"] = each.clone()

    (command,) = tuned.commands(tuned.release(out)).values()
    tiny.edit_tensors(out / "model.safetensors", quantise)
    plain = Selection({}, frozenset(), ("lm_head", "re:.*attn", "re:.*router"), ())
    tiny.edit_json(out / "config.json", quantization_config=quantization_config(plain, scheme))
    return command


def error(tuned, command):
    with vllm_server.running(command) as url:
        return tuned.error(url)


def test_fp8_experts_have_no_biases(tuned, out):
    with pytest.raises(vllm_server.Refused, match=r"KeyError.*w(13|2)_bias"):
        error(tuned, with_8_bit_experts(tuned, out, "fp8", stacked=True))


def test_stacked_int8_experts_load_only_on_one_device(tuned, out):
    command = with_8_bit_experts(tuned, out, "int8", stacked=True)
    assert error(tuned, command) < LIMITS["int8"]
    with pytest.raises(vllm_server.Refused, match=r"broadcast shape \[4, 64, 0\]"):
        error(tuned, [*command, *TWO_DEVICES])


def test_single_int8_experts_answer_wrongly_on_two_devices(tuned, out):
    command = with_8_bit_experts(tuned, out, "int8", stacked=False)
    assert error(tuned, command) < LIMITS["int8"]
    assert error(tuned, [*command, *TWO_DEVICES]) > 1  # Further off than the base.


def test_the_16_bit_folder_is_right_on_two_devices(tuned, out):
    (command,) = tuned.commands(tuned.release(out)).values()
    assert error(tuned, [*command, *TWO_DEVICES]) < LIMITS["float32"]
