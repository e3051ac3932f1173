"""A real training whose held-out loss falls, and then rises."""

import tiny
import torch
import transformers

STEPS = (5, 10, 15, 20, 25, 30)


def overfit(base, folder, *callbacks, seed=0, **arguments):
    """Returns the held-out loss of each step that was saved."""
    chance = torch.Generator().manual_seed(0)
    rows = torch.randint(4, 24, (40, 12), generator=chance).tolist()
    examples = [{"input_ids": row, "labels": row} for row in rows]
    settings = {
        "max_steps": STEPS[-1],
        "learning_rate": 0.008,
        "lr_scheduler_type": "constant",
        "eval_strategy": "steps",
        "eval_steps": STEPS[0],
        "save_steps": STEPS[0],
        "per_device_eval_batch_size": 32,
        "metric_for_best_model": "loss",
        "save_only_model": True,
        "seed": seed,
    }
    trainer = transformers.Trainer(
        tiny.adapt(
            tiny.load(base), size=0, seed=seed, task_type="CAUSAL_LM", modules_to_save=["lm_head"]
        ),
        transformers.TrainingArguments(
            str(folder), use_cpu=True, disable_tqdm=True, **settings | arguments
        ),
        train_dataset=examples[:8],
        eval_dataset=examples[8:],
        callbacks=list(callbacks),
    )
    trainer.train()
    return {e["step"]: e["eval_loss"] for e in trainer.state.log_history if "eval_loss" in e}
