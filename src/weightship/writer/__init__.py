"""Writes a plan out as a Hugging Face folder. This is the only place where weights move.

Start at `saving`, which writes the folder and enters it in the manifest.

- `contents` decides which files there are, and which tensors go into each shard.
- `adapter_in_vllm` decides how vLLM is to serve an adapter that stays unmerged.
- `shards` streams the tensors into safetensors files, hashing and reading back as it goes.
- `growing` lets the behaviour check read those files while they are being written.
"""
