"""Trains on two processes, with and without a witness. Run with RANK set, and a folder."""

import json
import os
import sys
from pathlib import Path

import tiny
import torch
import transformers
from torch import distributed
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

from weightship import record_witness

CPU = torch.device("cpu")


def is_unit(module):
    """As PEFT advises: each block, and apart from it each layer that is trained."""
    is_factor = isinstance(module, torch.nn.Linear) and module.weight.requires_grad
    return is_factor or type(module).__name__ == "LlamaDecoderLayer"


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp1(model, **options):
    def policy(module, recurse, nonwrapped_numel):
        return lambda_auto_wrap_policy(module, recurse, nonwrapped_numel, is_unit)

    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=CPU, **options)


def fsdp1_mixed(model):
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # As accelerate does.
    mixed = fsdp.MixedPrecision(param_dtype=torch.bfloat16)
    return fsdp1(model, use_orig_params=True, mixed_precision=mixed)


def fsdp2(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in [each for each in model.modules() if type(each).__name__ == "LlamaDecoderLayer"]:
        fsdp.fully_shard(module, mesh=mesh, **options)
    return fsdp.fully_shard(model, mesh=mesh, **options)


def fsdp2_mixed(model):
    return fsdp2(model, mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16))


def refuse_probes(module, _):
    if not module.training:
        raise RuntimeError("this layer is for training only")


def train(root, wrap, kind, folder):
    base = transformers.LlamaForCausalLM.from_pretrained(root / "base")
    is_dora = kind == "dora"
    plain = base if kind == "full" else tiny.adapt(base, lora_dropout=0.1, use_dora=is_dora)
    if kind == "unprobed":
        base.model.layers[1].mlp.register_forward_pre_hook(refuse_probes)
    model = wrap(plain.train())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    ids, losses = tiny.IDS[distributed.get_rank()][None], []
    for step in range(4):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == 1 and folder:
            state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
            if distributed.get_rank() == 0:
                plain.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
                tiny.tokenizer().save_pretrained(folder)
            written = record_witness(model, tiny.tokenizer(), folder)
            assert (written is None) == (distributed.get_rank() == 1), folder
    return losses


def main(root):
    distributed.init_process_group(
        "gloo", f"file://{root}/meeting", rank=int(os.environ["RANK"]), world_size=2
    )
    results = {}
    for wrap, kind in (
        (ddp, "dora"),
        (fsdp1, "full"),
        (fsdp1, "unprobed"),
        (fsdp1_mixed, "lora"),
        (fsdp2, "dora"),
        (fsdp2, "unprobed"),
        (fsdp2_mixed, "full"),
    ):
        name = f"{wrap.__name__}-{kind}"
        results[name] = [train(root, wrap, kind, folder) for folder in (None, root / name)]
    (root / f"losses-{distributed.get_rank()}.json").write_text(json.dumps(results))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
