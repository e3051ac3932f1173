"""A streamed model reads one expert at a time, and answers as transformers' own loading does."""

import pytest
import torch
from architectures import tiny_model

from weightship import progress, tasks
from weightship.inference import layers
from weightship.inference.building import instantiate
from weightship.inference.on_disk import OnDisk
from weightship.inference.pieces import finite_codes_as_float32

IDS = torch.randint(3, 100, (1, 24), generator=torch.Generator().manual_seed(0))


def streamed(family, folder, **saving):
    live = tiny_model(family).eval()
    live.save_pretrained(folder, **saving)
    return live, instantiate(tasks.load_checkpoint(str(folder)).source, streamed=True)


@pytest.mark.parametrize("saving", [{}, {"save_original_format": False}], ids=["apart", "stacked"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss", "granitemoe"])
@torch.no_grad()
def test_no_stack_of_experts_is_read_whole(family, saving, tmp_path, monkeypatch):
    live, model = streamed(family, tmp_path, **saving)
    read, ranks = OnDisk.read, set()
    monkeypatch.setattr(OnDisk, "read", lambda self: ranks.add(self.ndim) or read(self))
    torch.testing.assert_close(model(IDS).logits, live(IDS).logits, atol=1e-5, rtol=1e-4)
    assert 3 not in ranks


def test_every_finite_fp8_code_is_decoded_as_torch_does():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    expected, found = codes.float(), finite_codes_as_float32(codes)
    is_finite = expected.isfinite()
    assert torch.equal(found[is_finite], expected[is_finite])
    assert found[~is_finite].tolist() == [480, -480]


@torch.no_grad()
def test_the_first_layers_alone_answer_as_a_model_that_has_no_others():
    model = tiny_model("llama").eval()
    whole = model(IDS).logits
    with layers.first_layers_only(model, 1):
        cut = model(IDS).logits
    assert torch.equal(model(IDS).logits, whole)
    del model.model.layers[1:]
    assert torch.equal(model(IDS).logits, cut) and not torch.allclose(cut, whole)


@torch.no_grad()
def test_only_a_long_pass_tells_its_layer(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "weightship")
    _, model = streamed("llama", tmp_path)
    model(IDS)
    assert "layer 2" not in caplog.text
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0)
    model(IDS)
    assert f"Running {tmp_path}: layer 2 of 2" in caplog.text
