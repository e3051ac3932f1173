"""From each kind of checkpoint and base to a release, judged against the live model."""

import copy
import os
import shutil

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints.formats.checkpoint_samples import LORA_ALPHA, small_llama, with_lora
from weightship.errors import InputError

IDS = tiny.IDS % 31
ALPHA = {"lora": {"alpha": LORA_ALPHA}}

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "release"


@pytest.fixture
def base(tmp_path):
    small_llama().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def assert_released(checkpoint, out, live, tolerance=1e-4, **recipe):
    release = tiny.release(checkpoint, out, **recipe)
    assert {c.status for c in release.manifest.checks if "behaviour" in c.name} == {"passed"}
    released = tiny.load(out)
    # transformers forgives stray tensors and a doubled prefix; servers do not.
    assert set(load_file(out / "model.safetensors")) <= set(released.state_dict())
    found, expected = tiny.logits(released, IDS), tiny.logits(live, IDS)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def assert_needs_alpha(checkpoint, out, base):
    with pytest.raises(InputError, match="alpha"):
        tiny.release(checkpoint, out, base=base)
    assert not out.exists()


def restored(model, path):
    model.load_state_dict(load_file(path))
    return model.eval()


def fit_with_lightning(path, **models):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, loss, hook):
            super().__init__()
            self.save_hyperparameters()
            for name, model in models.items():
                self.add_module(name, model)

        def training_step(self, ids):
            return self.model(input_ids=ids, labels=ids).loss

        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.05)

    trainer = lightning.Trainer(accelerator="cpu", max_steps=2, barebones=True)
    trainer.fit(Task(torch.nn.CrossEntropyLoss(), os.getcwd), torch.utils.data.DataLoader(IDS))
    trainer.save_checkpoint(path)
    return path


@pytest.mark.slow
def test_a_lightning_checkpoint(tmp_path, base, out):
    live = small_llama()
    assert_released(fit_with_lightning(tmp_path / "last.ckpt", model=live), out, live, base=base)


@pytest.mark.slow
def test_lora_inside_a_lightning_checkpoint(tmp_path, base, out):
    live = with_lora(small_llama())
    checkpoint = fit_with_lightning(tmp_path / "last.ckpt", model=live)
    assert_needs_alpha(checkpoint, out, base)
    assert_released(checkpoint, out, live, base=base, **ALPHA)


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["lightning", "fabric", "safetensors"])
def test_state_key_chooses_between_a_model_and_its_average(tmp_path, base, out, writer):
    import lightning

    models = {"model": small_llama(seed=1), "ema": small_llama(seed=2)}
    checkpoint = tmp_path / "last.ckpt"
    if writer == "lightning":
        fit_with_lightning(checkpoint, **models)
    elif writer == "fabric":
        lightning.Fabric(accelerator="cpu").save(checkpoint, models | {"step": 3})
    else:
        save_file(torch.nn.ModuleDict(models).state_dict(), checkpoint)
    with pytest.raises(InputError, match=r"(?s)state_key(?=.*model)(?=.*ema)"):
        tiny.release(checkpoint, out, base=base)
    with pytest.raises(InputError, match="state_key 'absent'"):
        tiny.release(checkpoint, out, base=base, state_key="absent")
    for key, live in models.items():
        assert_released(checkpoint, tmp_path / key, live, base=base, state_key=key)


@pytest.mark.parametrize("prefix", ["", "model.", "module._orig_mod.", "net.language_model."])
@pytest.mark.parametrize("save", [torch.save, save_file], ids=["torch", "safetensors"])
def test_a_bare_state_dict(tmp_path, base, out, save, prefix):
    live = small_llama(seed=1)
    save({prefix + name: tensor for name, tensor in live.state_dict().items()}, tmp_path / "w")
    assert_released(tmp_path / "w", out, live, base=base)


@pytest.mark.parametrize("left_out", [None, "lm_head.weight"])
def test_tied_weights_are_written_once(tmp_path, out, left_out):
    small_llama(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    live = small_llama(seed=1, tie_word_embeddings=True)
    torch.save({k: v for k, v in live.state_dict().items() if k != left_out}, tmp_path / "w.pt")
    assert_released(tmp_path / "w.pt", out, live, base=tmp_path / "base")
    assert "lm_head.weight" not in load_file(out / "model.safetensors")


@pytest.mark.parametrize(
    "spoil",
    [lambda head: None, lambda head: head[:16], torch.flatten, lambda head: torch.ones(0)],
    ids=["absent", "one rank's rows", "flattened", "not gathered"],
)
def test_a_head_that_is_not_whole_is_refused(tmp_path, base, out, spoil):
    state = small_llama(seed=1).state_dict()
    torch.save(state | {"lm_head.weight": spoil(state["lm_head.weight"])}, tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        tiny.release(tmp_path / "w.pt", out, base=base)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("named", "state_key", "live"),
    [
        ("checkpoint-1", None, "live"),
        ("nested", None, "live"),
        ("with-ema", "ema", "live-ema"),
        ("fabric.ckpt", None, "live-fabric"),
    ],
)
def test_a_distributed_checkpoint(fsdp_saves, base, out, named, state_key, live):
    model = restored(small_llama(), fsdp_saves / f"{live}.safetensors")
    assert_released(fsdp_saves / named, out, model, base=base, state_key=state_key)
    assert not [path for path in out.rglob("*") if path.suffix in (".distcp", ".pt")]


@pytest.mark.slow
def test_lora_inside_a_distributed_checkpoint(fsdp_saves, base, out):
    live = restored(with_lora(small_llama()), fsdp_saves / "live-lora.safetensors")
    assert_needs_alpha(fsdp_saves / "lora", out, base)
    assert_released(fsdp_saves / "lora", out, live, base=base, **ALPHA)


@pytest.mark.parametrize("case", ["stage1", "stage2", "stage3", "stage3-bf16"])
def test_a_zero_checkpoint_in_a_trainers_folder(zero_saves, tmp_path, out, case):
    saved = zero_saves / case
    checkpoint = shutil.copytree(saved / "checkpoint", tmp_path / "checkpoint-2")
    shutil.copy(saved / "base" / "config.json", checkpoint)
    live = restored(tiny.load(saved / "base"), saved / "live.safetensors")
    assert_released(checkpoint, out, live)
    dtypes = {tensor.dtype for tensor in load_file(out / "model.safetensors").values()}
    assert dtypes == {torch.bfloat16 if "bf16" in case else torch.float32}
    assert not [path for path in out.iterdir() if path.is_dir() or path.name == "latest"]


@pytest.mark.parametrize("case", ["stage2-lora", "stage3-lora", "stage3-lora-only"])
def test_lora_inside_a_zero_checkpoint(zero_saves, out, case):
    saved = zero_saves / case
    live = restored(with_lora(tiny.load(saved / "base")), saved / "live.safetensors")
    assert_needs_alpha(saved / "checkpoint", out, saved / "base")
    assert_released(saved / "checkpoint", out, live, base=saved / "base", **ALPHA)


def in_four_bits(model, tmp_path, **options):
    """The model as transformers quantises it, saved in tmp_path/base."""
    model.save_pretrained(tmp_path / "original")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    quantised = type(model).from_pretrained(
        tmp_path / "original", quantization_config=config, device_map="cpu"
    )
    quantised.save_pretrained(tmp_path / "base")
    for module in quantised.modules():
        # On some CPUs bitsandbytes would switch to a bfloat16 kernel outside training.
        module.support_avx512bf16_for_cpu = False
    return quantised


def assert_plain(out):
    assert "quantization_config" not in tiny.read_json(out / "config.json")
    assert {t.dtype for t in load_file(out / "model.safetensors").values()} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "double"), [("nf4", True), ("fp4", False)])
def test_qlora_merges_into_its_four_bit_base(tmp_path, out, kind, double):
    model = small_llama(hidden_size=64, intermediate_size=128)
    options = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": double}
    live = with_lora(in_four_bits(model, tmp_path, **options))
    live.save_pretrained(tmp_path / "adapter")
    assert_released(tmp_path / "adapter", out, live, 1e-3, base=tmp_path / "base")
    assert_plain(out)


@pytest.mark.slow
def test_a_qlora_state_dict_needs_no_quantization_config(tmp_path, out):
    live = with_lora(in_four_bits(small_llama(hidden_size=64, intermediate_size=128), tmp_path))
    torch.save({"state_dict": torch.nn.ModuleDict({"net": live}).state_dict()}, tmp_path / "a.ckpt")
    assert_released(tmp_path / "a.ckpt", out, live, 1e-3, base=tmp_path / "original", **ALPHA)
    assert_plain(out)


@pytest.mark.slow
def test_four_bit_gpt2_gets_its_conv1d_layout_back(tmp_path, out):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=31, eos_token_id=0, n_embd=64, n_layer=1, n_head=2)
    live = with_lora(in_four_bits(transformers.GPT2LMHeadModel(config), tmp_path), ["c_proj"])
    live.save_pretrained(tmp_path / "adapter")
    assert_released(tmp_path / "adapter", out, live, 1e-3, base=tmp_path / "base")


def test_lora_merges_into_an_fp8_base(tmp_path, base, out):
    model = small_llama()
    state = copy.deepcopy(model.state_dict())
    for name, weight in model.named_parameters():
        if "_proj" in name:
            scales = 0.01 + torch.rand([-(-size // 8) for size in weight.shape]) / 100
            wide = torch.kron(scales, torch.ones(8, 8))[: weight.shape[0], : weight.shape[1]]
            state[name] = (state[name] / wide).to(torch.float8_e4m3fn)
            state[f"{name}_scale_inv"] = scales
            weight.data = state[name].float() * wide
    save_file(state, base / "model.safetensors")
    live = with_lora(model)
    live.save_pretrained(tmp_path / "adapter")

    for quantization, message in [(None, "FP8"), ({"quant_method": "hqq"}, "with hqq")]:
        tiny.edit_json(base / "config.json", quantization_config=quantization)
        with pytest.raises(InputError, match=message):
            tiny.release(tmp_path / "adapter", out, base=base)
    quantization = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    tiny.edit_json(base / "config.json", quantization_config=quantization)
    assert_released(tmp_path / "adapter", out, live, base=base)
    assert_plain(out)
