"""Exports FP8 and int8 folders in the compressed-tensors format, which vLLM serves.

- `target.py` writes and checks a folder. Start there.
- `selection.py` chooses the weights, and `quantising.py` quantises them. Both import torch.
- `experts.py` cuts a stack of experts into single matrices.
- `weights_check.py` compares the written tensors with the saved ones.
- `files_check.py` checks the folder's prompts, stop tokens and config.
- `outputs_check.py` compares its logits and answers with the saved model's.
- `runtime.py` runs the folder in transformers, in a worker process.
"""
