"""Exports a folder for mlx-lm, quantised or not.

- `target.py` writes and checks the folder. Start there.
- `suitability.py` refuses a model that mlx-lm cannot load, or would answer long texts wrongly with.
- `adapting.py` restates what mlx-lm would misread.
- `runtime.py` has the jobs that run in a worker process, which has MLX and no torch.

Only that worker imports the rest:

- `loading.py` has mlx-lm load a folder, and gives its weights as lazy tensors.
- `slabs.py` reads those a few rows at a time on threads, and `quantisation.py` converts the rows.
- `converting.py` writes the export, and `comparing.py` ties it to the saved model.
- `running.py` runs a model, through the layers of `streaming.py`, which hold no weights.
- `prompting.py` asks mlx-lm's tokenizer for prompts.
"""
