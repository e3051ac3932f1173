# Lists a checkpoint's tensors, with the range and the NaN count of each.
flow: inspect
model: ../runs/checkpoint
values: true
out: ../runs/reports/tensors.parquet
