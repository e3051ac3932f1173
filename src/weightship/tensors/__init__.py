"""Lazy tensors: frozen descriptions that can compute any range of their elements on demand.

A model is a mapping from names to such tensors, so it can be planned, compared and written without
being held in memory. Start with `lazy.py`.

- `lazy`: the `Tensor` base class, `Stored` (elements in a file), and the cutting into tiles.
- `views`: casts, strided views and concatenations of other tensors.
- `dtypes`, `arrays`: the element types, and how NumPy holds and converts them.
- `arithmetic`: thread limits, sums and means that make results repeat bit for bit.
- `compare`: whether two tensors are equal.
- `digests`: the hashes behind a release's id, and the check of an archive's CRC-32s.
- `byte_scans`: searches of raw bytes for NaN, infinity and runs of zeros.
- `page_cache`: which of the bytes that were read stay in the kernel's cache.

Listing a model has to stay quick. So no module here imports torch until it is needed, and only
`arrays`, `arithmetic` and `byte_scans` import NumPy at the top.
"""
