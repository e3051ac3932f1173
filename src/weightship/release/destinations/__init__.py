"""The stores that hold releases and their `latest` links: a disk, and S3. Start at `store`.

The rules for what may be published, promoted or removed are the same in every store, and lie
outside this package.

For every store:
    store: The interfaces, and `store_for`, which finds a store's module by its URL scheme.
    lookup: Finds published releases, and reads or opens `latest`.
    preflight: Refuses an output or a `latest` that cannot work, before any work is done.

For a disk:
    disk: Commits and removes a release by a rename, and tries the disk out.
    disk_links: Moves the `latest` symlink, and finds the links that lead to a release.

For stores of objects:
    object_store: The reading that they all share, and the format of a `latest` pointer.
    s3: The store for S3, which joins the next two modules.
    s3_upload: Uploads a release under a claim, and sweeps up after dead uploads.
    s3_promotion: Moves pointers and removes releases, so that neither breaks the other.
"""
