# One large release, spread by shard over a Dask cluster. Needs the extra `cluster`.
# Every worker must see the checkpoint, its base and the output at the same paths.
checkpoint: ../runs/adapter
serving:
  max_shard_size: 5GB
cluster:
  address: ${DASK_SCHEDULER}
output: ../releases/{name}/{id}
