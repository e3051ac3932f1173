"""Exports the saved model for other runtimes, and checks each export in its own runtime.

A target is one such output, such as GGUF files. Start at `target.py`, which defines what a target
provides and what it is given.

- `registry.py` lists the targets, and answers the questions that concern all of them.
- `model_folder.py` holds what the targets that write a whole model folder share.
- `chat_prompts.py` compares such a folder's prompts and stop tokens with the saved model's.
- `towers.py` refuses to leave a trained vision tower out of an export.
- `gguf/`, `compressed/`, `mlx/`, `onnx/` and `coreml/` each hold one target. Start at its own
  `target.py`, which imports nothing heavy, because even an up-to-date run loads it.
"""
