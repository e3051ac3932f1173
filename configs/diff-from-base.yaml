# Shows what training changed, by layer and module.
flow: diff
a: ../runs/base
b: ../runs/checkpoint
values: true
out: ../runs/reports/changes.parquet
plot: ../runs/reports/changes.png
