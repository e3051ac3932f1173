# Measures a chat dataset in the base model's tokens.
flow: stats
dataset: ../runs/data/train.jsonl
tokenizer: ../runs/base
max_length: 4096
out: ../runs/reports/lengths.parquet
plot: ../runs/reports/lengths.png
