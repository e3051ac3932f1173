"""Takes a LoRA and a full fine-tune of every model type to every format, and judges each release.

Start at `__main__.py`. docs/families.md has the results.
"""
