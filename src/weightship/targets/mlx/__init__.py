"""Exports a folder for mlx-lm, quantised or not.

- `target.py` writes and checks the folder. Start there.
- `windows.py` refuses a model whose attention window mlx-lm lacks.
- `runtime.py` holds all that imports MLX, and runs in a worker process that has no torch.
"""
