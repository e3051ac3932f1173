"""Exports FP8 and int8 folders in the compressed-tensors format, which vLLM serves.

- `target.py` writes and checks a folder. Start there.
- `quantising.py` chooses the weights, quantises them and checks the result. It imports torch.
- `files_check.py` checks the folder's prompts, stop tokens and attention window.
- `outputs_check.py` compares its logits and answers with the saved model's.
- `runtime.py` runs the folder in transformers, in a worker process.
"""
