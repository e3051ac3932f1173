"""What a release is, and how one is verified, published, promoted and pushed.

A release is a folder of model files with a manifest (release.json), checksums and, optionally, a
signature. It never changes once it is published. Start at `manifest`, then follow a run through
`staged`, `verify` and `publish`.

The records:
    manifest: The content of release.json, and the result of a run.
    evaluation, scores, evidence, answers: What the gate found, and what a server should answer.
    rollout: How the rollout after a move of `latest` ended.
    proof: How far a release has been proven, and the hold on exports that were never run.
    upgrades: What has to be filled in when a record of an earlier version is read.
    model_card, tensor_table, signature: README.md, tensors.parquet and model.sig.
    adapter_command: The command with which vLLM serves an unmerged adapter.

From staging to the output:
    staged: The release while it is being built, which the tasks pass on.
    verify: The check of a release's files against its records.
    publish: The commit to the output, the test for "up to date", and the `overwrite` policy.
    output: The placeholders in a recipe's `output` and `latest`.
    privacy: The removal of private paths from the manifest.
    lineage: The search for the release that an adapter was trained on.
    keys, id_cache, writing, cluster_map: Signing keys, the cache of ids, synced writes, and the
        interface to a cluster.

The subpackages:
    destinations: The stores that hold releases, which are a disk and S3.
    promotion: Which release is live, and which old ones are deleted.
    registries: Copies of a release on the Hugging Face Hub and in MLflow.
"""
