"""`verify --server`: whether a running server answers like a release. It needs no torch."""
