"""Has real trainers and quantisers save tiny models, on a CPU. saves.tar.xz holds the results.

Usage: write_saves.py FOLDER NAME...

Their requirements clash, so run each in an environment that has it. `base` comes first.
Beside each save goes NAME.safetensors, with what the trainer's own model made of IDS.

| NAME | Written with |
| base, torchtune | transformers 5.27.1, torchtune 0.6.1 |
| mlx | mlx-lm 0.32.2 |
| dataset | datasets 5.2.0 |
| quantised | AutoGPTQ 0.7.1, auto-round 0.16.1 (AWQ), compressed-tensors 0.21.0 |
| trl, llama_factory | transformers 4.57.6, PEFT 0.18.1, TRL 0.24.0, LLaMA-Factory 0.9.5 |
| swift | The same, with ms-swift 4.6.0 |
"""

import importlib.util
import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

IDS = torch.tensor([[1, 90, 41, 77, 13, 200, 54, 99, 31, 2]])
CHATS = [{"instruction": f"Say {n}.", "output": f"{n} it is."} for n in range(8)]


def expect(name, outputs):
    save_file({"ids": IDS, "outputs": outputs.detach().float().clone()}, f"{name}.safetensors")


def load(folder="base"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def without(*modules):
    """Those that are imported for sound, images or a model hub alone."""
    for name in modules:
        sys.modules[name] = mock.MagicMock(__spec__=mock.MagicMock())


def base():
    sys.path.insert(0, str(Path(__file__).parents[2] / "support"))
    import tiny

    tiny.save_base("base", tiny.llama(intermediate_size=64).bfloat16().float())
    # Both generations of transformers read this spelling.
    tiny.edit_json(Path("base/tokenizer_config.json"), tokenizer_class="PreTrainedTokenizerFast")


def mlx():
    import mlx.core as mx
    import numpy as np
    from mlx_lm import load, lora

    Path("data").mkdir()
    for split in ("train", "valid"):
        lines = (json.dumps({"text": each["output"]}) + "\n" for each in CHATS)
        Path(f"data/{split}.jsonl").write_text("".join(lines))
    for kind in ("lora", "dora", "full"):
        name = f"mlx-{kind}"
        sys.argv[1:] = (
            f"--model base --train --data data --fine-tune-type {kind} --adapter-path {name} "
            "--iters 4 --save-every 2 --num-layers 1 --learning-rate 0.003"
        ).split()
        lora.main()
        model = load("base", adapter_path=name)[0]
        expect(name, torch.tensor(np.array(model(mx.array(IDS.tolist())))))
    Path("mlx-full/0000002_adapters.safetensors").unlink()
    shutil.rmtree("data")


def torchtune():
    """As its LoRA recipe saves, with its own model and checkpointer."""
    without("torchvision", "torchvision.transforms", "torchvision.transforms.v2")
    from torchtune import training
    from torchtune.models.llama3 import lora_llama3
    from torchtune.modules.peft import get_adapter_state_dict, get_merged_lora_ckpt

    checkpointer = training.FullModelHFCheckpointer(
        "base", ["model.safetensors"], "LLAMA3", "torchtune"
    )
    model = lora_llama3(
        ["q_proj", "k_proj"], vocab_size=260, num_layers=2, num_heads=4, num_kv_heads=2,
        embed_dim=32, max_seq_len=64, intermediate_dim=64, norm_eps=1e-6, rope_base=10_000,
        lora_rank=4, lora_alpha=12,
    )  # fmt: skip
    model.load_state_dict(checkpointer.load_checkpoint()["model"], strict=False)
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * ("lora_b" in name)
    expect("torchtune", model.eval()(IDS))
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    config = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "k_proj"], "peft_type": "LORA"}
    saved = {
        training.ADAPTER_KEY: get_adapter_state_dict(state),
        training.MODEL_KEY: get_merged_lora_ckpt(state, 4, 12),
        training.ADAPTER_CONFIG: config,
    }
    checkpointer.save_checkpoint(saved, epoch=0)


def trl():
    import peft
    from trl import AutoModelForCausalLMWithValueHead

    lora = peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, task_type="CAUSAL_LM")
    for name, config in (("trl-policy", None), ("trl-lora-policy", lora)):
        model = AutoModelForCausalLMWithValueHead.from_pretrained("base", peft_config=config).eval()
        Path(name).mkdir()
        model.save_pretrained(name)
        transformers.AutoTokenizer.from_pretrained("base").save_pretrained(name)
        expect(name, model(IDS)[0])


def llama_factory():
    without("torchaudio")
    from llamafactory.hparams import get_infer_args
    from llamafactory.model import load_model, load_tokenizer
    from llamafactory.train.tuner import run_exp

    Path("data").mkdir()
    pairs = [each | {"chosen": each["output"], "rejected": "No."} for each in CHATS]
    Path("data/chats.json").write_text(json.dumps(pairs))
    columns = {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"}
    chats = {"file_name": "chats.json", "columns": {"prompt": "instruction", "response": "output"}}
    info = {"chats": chats, "pairs": chats | {"ranking": True, "columns": columns}}
    Path("data/dataset_info.json").write_text(json.dumps(info))
    for name, stage, kind in (
        ("llama-factory-sft", "sft", "lora"),
        ("llama-factory-reward", "rm", "full"),
        ("llama-factory-lora-reward", "rm", "lora"),
    ):
        shared = {"model_name_or_path": "base", "template": "default", "finetuning_type": kind}
        run_exp(
            shared | {
                "stage": stage, "dataset": "pairs" if stage == "rm" else "chats", "do_train": True,
                "dataset_dir": "data", "output_dir": name, "max_steps": 2, "learning_rate": 0.01,
                "logging_steps": 1, "save_strategy": "no", "use_cpu": True, "report_to": "none",
                "per_device_train_batch_size": 2,
            }
        )  # fmt: skip
        trained = {"model_name_or_path" if kind == "full" else "adapter_name_or_path": name}
        model_arguments, _, tuning, _ = get_infer_args(shared | trained)
        model_arguments.device_map = None  # TRL takes a model on the CPU for one that is offloaded.
        tokenizer = load_tokenizer(model_arguments)["tokenizer"]
        model = load_model(tokenizer, model_arguments, tuning, add_valuehead=stage == "rm")
        expect(name, model(IDS)[2][:, -1:] if stage == "rm" else model(IDS).logits)
    shutil.rmtree("data")


def swift():
    without("modelscope.hub.check_model")
    import peft
    from swift import SftArguments, sft_main

    Path("chats.json").write_text(json.dumps(CHATS))
    arguments = SftArguments(
        model="base", model_type="llama", template="default", dataset=["chats.json"],
        output_dir="swift", add_version=False, max_steps=2, learning_rate=0.01, use_cpu=True,
        torch_dtype="float32", report_to="none", save_only_model=True, dataloader_num_workers=0,
        check_model=False,
    )  # fmt: skip
    sft_main(arguments)
    expect("swift", peft.PeftModel.from_pretrained(load(), "swift/checkpoint-2")(IDS).logits)
    Path("chats.json").unlink()
    for path in list(Path("swift").rglob("*.*")):  # They hold the paths of the machine.
        if path.suffix == ".json":
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
        elif path.suffix != ".safetensors":
            path.unlink()


def dataset():
    import datasets

    splits = {"train": CHATS, "test": CHATS[:3]}
    saved = datasets.DatasetDict({n: datasets.Dataset.from_list(s) for n, s in splits.items()})
    saved.save_to_disk("dataset", num_shards={"train": 3, "test": 1})
    Path("dataset.json").write_text(json.dumps(CHATS))


def quantised():
    for bits in (2, 3, 4, 8):
        _packed(f"gptq-{bits}", bits)
    _packed("awq", 4)
    for scheme in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "NVFP4A16", "MXFP4A16"):
        _compressed(scheme)


def _linear_layers(model):
    found = model.model.named_modules(prefix="model")
    return [(name, layer) for name, layer in found if isinstance(layer, torch.nn.Linear)]


def _finish(name, model, tensors, settings):
    """Only the quantised tensors are kept. The tests take the others from the base."""
    Path(name).mkdir()
    own = {k: t.contiguous() for k, t in tensors.items() if "_proj." in k}
    save_file(own, f"{name}/quantised.safetensors")
    Path(f"{name}/quantization_config.json").write_text(json.dumps(settings))
    expect(name, model(IDS).logits)


def _packed(name, bits):
    """Its layers pack the weights, and the expected outputs come from their forward passes."""
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM

    # The package as a whole needs an older transformers.
    package = Path(importlib.util.find_spec("auto_gptq").origin).parent
    gptq_layer = runpy.run_path(str(package / "nn_modules/qlinear/qlinear_cuda.py"))["QuantLinear"]
    model, top = load(), 2**bits - 1
    for path, layer in _linear_layers(model):
        groups = layer.weight.detach().view(layer.out_features, -1, 16)
        scales = ((groups.amax(2) - groups.amin(2)) / top).half().float()
        zeros = (-groups.amin(2) / scales).round().clamp(1, top)
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, top)
        layer.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
        if name == "awq":
            packed = WQLinear_GEMM.from_linear(layer, 4, 16, False, scales.T, zeros.T, "cpu")
        elif layer.out_features % 32 == 0:
            # As under act-order, a group's columns lie anywhere.
            order = torch.randperm(layer.in_features)
            layer.weight.data = layer.weight.data[:, order]
            packed = gptq_layer(bits, 16, layer.in_features, layer.out_features, True)
            packed.pack(layer, scales, zeros, order.int() // 16)
        else:
            layer.weight.data = load().get_submodule(path).weight.data
            continue
        model.set_submodule(path, packed)
    settings = {"quant_method": name.partition("-")[0], "bits": bits, "group_size": 16}
    _finish(name, model, model.state_dict(), settings)


def _compressed(scheme):
    """llm-compressor's steps, with no calibration. transformers loads the result."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, preset = load(), q.preset_name_to_scheme(scheme, ["Linear"])
    preset.input_activations = None
    weights = preset.weights
    if weights.group_size == 128:
        weights.group_size = 16
    config = q.QuantizationConfig(config_groups={"group_0": preset}, ignore=["lm_head"])
    q.apply_quantization_config(model, config)
    for _, layer in _linear_layers(model):
        groups = layer.weight.view(layer.out_features, layer.weight_scale.shape[1], -1).detach()
        if (overall := getattr(layer, "weight_global_scale", None)) is not None:
            overall.data = generate_gparam(groups.min(), groups.max())
        scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), weights, overall)
        layer.weight_scale.data = scales
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("whole")
    compressor.update_config("whole")
    settings = json.loads(Path("whole/config.json").read_text())["quantization_config"]
    unpacking = transformers.CompressedTensorsConfig(run_compressed=False)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        "whole", quantization_config=unpacking
    )
    tensors = load_file("whole/model.safetensors")
    _finish(f"compressed-{scheme}", loaded.float(), tensors, settings)
    shutil.rmtree("whole")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for each in sys.argv[2:]:
        torch.manual_seed(0)
        globals()[each]()
