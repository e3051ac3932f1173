"""The files that make a model folder a release."""

MANIFEST = "release.json"
TENSOR_TABLE = "tensors.parquet"
CHECKSUMS = "SHA256SUMS"
SIGNATURE = "model.sig"
RECORDS = (MANIFEST, TENSOR_TABLE, CHECKSUMS, SIGNATURE)
