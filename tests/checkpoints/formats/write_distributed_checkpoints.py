"""Trains and saves tiny Llamas under FSDP, as two gloo ranks. Takes the folder to write in."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import lightning
import torch
import torch.distributed.checkpoint as dcp
from accelerate import PartialState
from accelerate.utils import save_fsdp_model
from checkpoint_samples import small_llama, with_lora
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.fabric.strategies import ModelParallelStrategy
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import StateDictType, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

RANKS = 2


def train(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05)
    ids = torch.randint(31, (2, 6))
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    return optimizer


def keep_live(state, path):
    whole = {name: tensor.full_tensor().clone() for name, tensor in state.items()}
    if torch.distributed.get_rank() == 0:
        save_file(whole, f"{path}.safetensors")


def save_trained(root, mesh):
    model = fully_shard(small_llama(), mesh=mesh)
    weights, moments = get_state_dict(model, train(model))
    keep_live(weights, root / "live")
    dcp.save({"model": weights, "optimizer": moments, "step": 1}, checkpoint_id=root / "nested")
    dcp.save(weights, checkpoint_id=root / "flat")
    torch.save(weights, root / f"one-rank-{mesh.get_rank()}.pt")

    PartialState(cpu=True)  # Its own FSDP plugin wants a GPU; its saving code does not.
    plugin = SimpleNamespace(
        state_dict_type=StateDictType.SHARDED_STATE_DICT, fsdp_version=2, state_dict_config=None
    )
    save_fsdp_model(plugin, None, model, root / "checkpoint-1")

    average = get_model_state_dict(fully_shard(small_llama(seed=1), mesh=mesh))
    keep_live(average, root / "live-ema")
    dcp.save({"model": weights, "ema": average}, checkpoint_id=root / "with-ema")


def save_lora(root, mesh):
    model = fully_shard(with_lora(small_llama()), mesh=mesh)
    train(model)
    keep_live(model.state_dict(), root / "live-lora")
    dcp.save({"model": model.state_dict()}, checkpoint_id=root / "lora")


def save_layouts(root, mesh):
    torch.manual_seed(0)
    layouts = {
        "columns.weight": (torch.randn(5, 7), Shard(1)),
        "middle.weight": (torch.randn(2, 3, 4).bfloat16(), Shard(1)),
        "one_row.weight": (torch.randn(1, 4), Shard(0)),
        "vector": (torch.arange(5), Shard(0)),
        "copied.weight": (torch.randn(3, 3).half(), Replicate()),
        "scalar": (torch.tensor(2.5), Replicate()),
    }
    state = {name: distribute_tensor(t, mesh, [place]) for name, (t, place) in layouts.items()}
    keep_live(state, root / "live-layouts")
    dcp.save(state, storage_writer=dcp.FileSystemWriter(root / "layouts", thread_count=2))


def save_with_fabric(root):
    strategy = ModelParallelStrategy(
        parallelize_fn=lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]),
        data_parallel_size=RANKS,
        tensor_parallel_size=1,
    )
    fabric = lightning.Fabric(
        accelerator="cpu", devices=RANKS, strategy=strategy, plugins=TorchElasticEnvironment()
    )
    fabric.launch()
    model = fabric.setup(small_llama(seed=2))
    keep_live(model.state_dict(), root / "live-fabric")
    fabric.save(root / "fabric.ckpt", {"model": model, "step": 3})


def run_rank(rank, root):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "GROUP_RANK": "0"}
    os.environ |= {"WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS)}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    torch.distributed.init_process_group(
        "gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=RANKS
    )
    mesh = init_device_mesh("cpu", (RANKS,))
    save_trained(root, mesh)
    save_lora(root, mesh)
    save_layouts(root, mesh)
    save_with_fabric(root)
    torch.distributed.barrier()


if __name__ == "__main__":
    # Forking spares each rank the imports, which take longer than the work.
    torch.multiprocessing.start_processes(
        run_rank, (Path(sys.argv[1]),), nprocs=RANKS, start_method="fork"
    )
