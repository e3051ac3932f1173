"""Trains a model that is split over two processes, with and without `record_witness`.

Run it with RANK set, a folder, the name of one of KINDS, and `witnessed` or `plain`.
"""

import datetime
import json
import os
import sys
from pathlib import Path

import tiny
import torch
from torch import distributed
from torch.distributed import _functional_collectives as functional

from weightship import record_witness


def exchanging(collective):
    """A layer of the user's own that talks to the other rank, as experts do."""

    def prepare(model):
        def exchange(_, __, output):
            return output + collective(output.detach().clone())

        model.model.layers[1].mlp.register_forward_hook(exchange)
        return model, lambda loss: loss.backward()

    return prepare


def summed(tensor):
    distributed.all_reduce(tensor)
    return tensor


def deepspeed_engine(model, settings, **options):
    import deepspeed

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    settings = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 1}} | settings
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings, **options)
    return engine, lambda loss: (engine.backward(loss), engine.step())


def autotp(model):
    return deepspeed_engine(model, {"tensor_parallel": {"autotp_size": 2}})


def ulysses(model, disable_in_eval=False):
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    groups = UlyssesSPAttentionHF.register_with_transformers(
        model, "sdpa", sequence_parallel_size=2, micro_batch_size=1, disable_in_eval=disable_in_eval
    )
    settings = {"sequence_parallel_size": 2, "train_micro_batch_size_per_gpu": 1}
    return deepspeed_engine(model, settings, mpu=groups)


KINDS = {
    "all_reduce": exchanging(summed),
    "functional": exchanging(lambda x: functional.all_reduce(x, "sum", distributed.group.WORLD)),
    "deepspeed-zero": lambda model: deepspeed_engine(model, {}),
    "deepspeed-autotp": autotp,
    "deepspeed-ulysses": ulysses,
    "deepspeed-ulysses-off-in-eval": lambda model: ulysses(model, disable_in_eval=True),
}


def main(folder, kind, is_witnessed):
    rank = int(os.environ["RANK"])
    meeting, timeout = f"file://{folder}/meeting", datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", meeting, timeout, world_size=2, rank=rank)
    if kind.startswith("deepspeed"):
        import deepspeed

        deepspeed.comm.torch.build_shm_op = lambda: None  # A speed-up that needs a compiler.
        deepspeed.init_distributed("gloo")
    plain = tiny.llama().train()
    model, learn = KINDS[kind](plain)
    ids, losses = tiny.IDS[:1], []
    positions = torch.arange(ids.shape[1])[None] + ("ulysses" in kind) * rank * ids.shape[1]
    for step in range(3):
        loss = model(input_ids=ids, position_ids=positions, labels=ids, use_cache=False).loss
        learn(loss)
        losses.append(loss.item())
        if step == 0 and is_witnessed:
            record_witness(plain, tiny.tokenizer(), folder)
    (folder / f"losses-{rank}.json").write_text(json.dumps(losses))
    distributed.barrier()
    os._exit(0)  # gloo's threads sometimes abort an interpreter that shuts down.


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "witnessed")
