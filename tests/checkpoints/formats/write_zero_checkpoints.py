"""Regenerates zero_checkpoints.tar.xz: tiny Llamas trained and saved by DeepSpeed on the CPU.

Run this file with Python, in an environment that also has
DeepSpeed. Each case is a folder that holds DeepSpeed's files in `checkpoint/`, the weights of
the live model in `live.safetensors`, and the model before training in `base/`.
"""

import os
import tarfile
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}

import deepspeed
import peft
import torch
import transformers
from safetensors.torch import save_file

ARCHIVE = Path(__file__).with_name("zero_checkpoints.tar.xz")


class Case(NamedTuple):
    stage: int
    dtype: torch.dtype = torch.float32
    ranks: int = 2
    lora: bool = False
    exclude_frozen: bool = False


CASES = {
    "stage1": Case(1),
    "stage2": Case(2),
    "stage2-bf16": Case(2, torch.bfloat16),
    "stage2-lora": Case(2, lora=True),
    "stage3": Case(3),
    "stage3-bf16": Case(3, torch.bfloat16),
    "stage3-lora": Case(3, lora=True),
    "stage3-lora-only": Case(3, lora=True, exclude_frozen=True),
    # No size here is a multiple of three, so that every partition is padded.
    "stage2-three-ranks": Case(2, ranks=3),
    "stage3-three-ranks": Case(3, ranks=3),
}


def train_and_save(case: Case, folder: Path, rank: int) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=31,
        hidden_size=8,
        intermediate_size=7,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).to(case.dtype)
    if rank == 0:
        model.save_pretrained(folder / "base")
    if case.lora:
        lora = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "v_proj", "up_proj"])
        model = peft.get_peft_model(model, lora)
    else:
        model.model.layers[0].mlp.up_proj.requires_grad_(False)
        model.model.norm.requires_grad_(False)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW([{"params": trained[::2]}, {"params": trained[1::2]}], lr=0.05)
    settings = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": case.dtype == torch.bfloat16},
        "zero_optimization": {
            "stage": case.stage,
            "round_robin_gradients": case.stage == 2,
            "reduce_bucket_size": 10_000,
            "allgather_bucket_size": 10_000,
            "sub_group_size": 60,
            "stage3_param_persistence_threshold": 10,
        },
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    torch.manual_seed(1 + rank)
    for _ in range(2):
        ids = torch.randint(config.vocab_size, (2, 6))
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
    engine.save_checkpoint(folder / "checkpoint", exclude_frozen_parameters=case.exclude_frozen)

    gathered = deepspeed.zero.GatheredParameters(list(model.parameters()))
    with gathered if case.stage == 3 else nullcontext():
        if rank == 0:
            live = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            save_file(live, folder / "live.safetensors")
    engine.destroy()


def run_rank(rank: int, ranks: int, root: Path) -> None:
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{root}/store-{ranks}", rank=rank, world_size=ranks
    )
    # The shared-memory collectives are an optional speed-up that needs a compiler.
    deepspeed.comm.torch.build_shm_op = lambda: None
    for name, case in CASES.items():
        if case.ranks == ranks:
            train_and_save(case, root / name, rank)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def without_script(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name.endswith(".py") else member


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for count in sorted({case.ranks for case in CASES.values()}):
            torch.multiprocessing.spawn(run_rank, (count, Path(scratch)), nprocs=count)
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for case_name in CASES:
                archive.add(Path(scratch, case_name), case_name, filter=without_script)
