"""A fault in a token's row or an expert that the probe never reaches is stopped too."""

import pytest
import tiny

import weightship
from tests.targets.gguf import kit
from weightship.targets.target import Reference

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 64, "head_dim": 16}
EMBEDDING = "model.embed_tokens.weight"
PROBE = list(range(10, 50))


def lose_a_row(tensors):
    tensors[EMBEDDING][200] = 0


def swap_two_rows(tensors):
    tensors[EMBEDDING][[200, 201]] = tensors[EMBEDDING][[201, 200]]


def lose_an_expert(tensors):
    tensors["model.layers.1.mlp.experts.3.up_proj.weight"].zero_()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def never_choose_the_last_expert(tensors):
        router = tensors["model.layers.1.mlp.gate.weight"]
        router[1], router[3] = -router[0], 0

    folder = kit.save_model(tmp_path_factory.mktemp("unreached") / "model", "qwen3_moe", **EXPERTS)
    tiny.edit_tensors(folder / "model.safetensors", never_choose_the_last_expert)
    return folder


@pytest.mark.parametrize(
    ("fault", "module"),
    [
        (lose_a_row, "embed_tokens"),
        (swap_two_rows, "embed_tokens"),
        (lose_an_expert, "1.mlp.experts"),
    ],
)
def test_it_is_stopped(fault, module, model, misled, out, monkeypatch):
    misled(lambda folder: tiny.edit_tensors(folder / "model.safetensors", fault))
    monkeypatch.setattr(Reference, "probe_ids", lambda _: (PROBE, len(PROBE)))
    with pytest.raises(weightship.CheckFailed, match=rf"lost or moved .*\s+.*{module}"):
        kit.release(model, out)
