"""The tasks that examine the staged release: its files, its behaviour, and its dataset's tokens.

Each returns a new `Staged`, whose manifest records what was found.
"""

import logging
import time
from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.witness_choice import witness_checks
from weightship.checks.server.predecessor import predecessor_of
from weightship.checks.server.recording import record_saved, with_models
from weightship.datasets.opening import open_dataset
from weightship.datasets.tokenizer import open_tokenizer
from weightship.errors import InputError
from weightship.model.libraries import torch_lock
from weightship.model.plan import Plan
from weightship.model_tasks.reading import read_dataset
from weightship.progress import format_size
from weightship.recipe.loading import from_arguments
from weightship.recipe.publishing import Evaluate
from weightship.recipe.settings import Cluster, Verify, Vocab
from weightship.release.evidence import Evidence
from weightship.release.manifest import InputRecord, not_run, with_kind
from weightship.release.proof import witness_proof
from weightship.release.staged import BehaviourResult, Staged
from weightship.storage.folders import LocalFolder
from weightship.storage.locate import locate
from weightship.tasks._cluster import open_cluster
from weightship.tasks._step import step

_log = logging.getLogger(__name__)


@step("verify-hashes")
def verify_hashes(staged: Staged, *, cluster: Cluster | Mapping[str, Any] | None = None) -> Staged:
    """Reads the staged files back, and checks that they are what the tasks wrote and nothing else.

    Call it after the last export: `verify_behaviour` and `publish` refuse a folder that has changed
    since. A file that was read back while it was written, and is unchanged, is not read again.

    Args:
        staged: What `save_serving` or an export returned.
        cluster: The recipe's `cluster` section, to read the shards on Dask workers.

    Raises:
        CheckFailed: A file is changed, missing or extra, a weight is not finite, or the model's
            index, config and tokenizer disagree.
    """
    from weightship.release.verify import check_files, scan_files

    if not staged.manifest.files:
        raise InputError("verify_hashes takes what save_serving or an export returned.")
    files = staged.open_files()
    scans = {
        name: read_back.scan
        for name, read_back in staged.read_backs.items()
        if name in files and read_back.is_valid_for(files[name])
    }
    if scans:
        _log.info(
            "Read back %s while writing", format_size(sum(files[name].size for name in scans))
        )
    unread = {name: file for name, file in files.items() if name not in scans}
    with open_cluster(cluster) as cluster_map:
        scans |= scan_files(unread, staged.manifest, cluster_map)
    checks = check_files(LocalFolder(staged.folder), files, staged.manifest, scans, [])
    return (
        staged.replace(verified={name: file.fingerprint for name, file in files.items()})
        .with_manifest_fields(checks=tuple(c for c in staged.manifest.checks if c.kind != "files"))
        .with_added(checks=with_kind(checks, "files"))
    )


@step("verify-behaviour")
@torch_lock()
def verify_behaviour(
    plan: Plan, staged: Staged, verify: Verify | Mapping[str, Any] | None = None
) -> Staged:
    """Checks that the staged model answers like its unmerged checkpoint, and matches any witness.

    Args:
        plan: The plan that `save_serving` wrote.
        staged: What `verify_hashes` returned.
        verify: The recipe's `verify` section. With `behaviour: false`, the check is recorded as not
            run.

    Raises:
        CheckFailed: The model behaves differently, or the folder has changed since `verify_hashes`.
    """
    verify = from_arguments(Verify, verify or {}, "verify_behaviour's verify")
    staged.require_verified("verify_behaviour")
    if not staged.plan or plan.inputs.origin != staged.plan.inputs.origin:
        raise InputError("verify_behaviour takes the plan that save_serving wrote.")
    if not verify.behaviour:
        why = "the recipe sets verify.behaviour: false"
        # An export's answers are judged beside the saved model's.
        saved = record_saved(staged.plan, staged.folder) if staged.manifest.evidence else None
        return _with_evidence(staged, saved).with_added(
            checks=with_kind([not_run("behaviour", why)], "behaviour")
        )
    try:
        found = _reuse_or_run_check(staged.plan, staged, verify)
    finally:
        plan.inputs.check_unchanged()  # A rewritten input is the likelier cause of a difference.
    checks, witness = with_kind(found.checks, "behaviour"), found.witness
    staged = _with_evidence(staged, found.evidence)
    staged.require_verified("verify_behaviour")
    if witness is None:
        return staged.with_added(checks=checks, required_checks=verify.required_checks())
    record = InputRecord(role="witness", location=witness.label, digest=witness.sha256())
    witnessed = witness_checks(witness, is_proven=witness_proof(checks) is not None)
    return staged.with_added(
        checks=checks, inputs=[record], required_checks=(*verify.required_checks(), *witnessed)
    )


@step("measure-dataset")
@torch_lock()
def measure_dataset(
    staged: Staged, dataset: str, vocab: Vocab, evaluate: Evaluate | None = None
) -> Staged:
    """Counts the tokens of `dataset` with the staged tokenizer, and adds that to the manifest.

    The figures are those of `weightship stats`, and include how often each token that `vocab` adds
    occurs. The `columns` of `evaluate` apply to this dataset too, where it has them.
    """
    from weightship.datasets.statistics import measure

    assert staged.inputs is not None
    is_trusted = staged.inputs.settings.trust_remote_code
    tokenizer = open_tokenizer(str(staged.folder), trust_remote_code=is_trusted)
    file, added = open_dataset(dataset), (*vocab.add_tokens, *vocab.add_special_tokens)
    records = read_dataset(file, evaluate.columns if evaluate else {})
    figures = measure(file, records, tokenizer, added_tokens=added)
    # Only the file's name is recorded: release.json is shared, and a path may reveal a `${NAME}`.
    figures["dataset"] = file.name
    return staged.with_manifest_fields(dataset=figures).with_added(
        required_checks=[dataset_check_name(dataset)]
    )


def dataset_check_name(dataset: str) -> str:
    """Returns the name under which a release records that it has measured this dataset.

    The name holds a digest of the file, so a release is not up to date once the dataset changes.
    """
    return f"dataset {locate(dataset).open().sha256()[:12]}"


def _with_evidence(staged: Staged, found: Evidence | None) -> Staged:
    """Returns `staged` with the saved model's recorded answers beside those of its exports.

    Those of the release in service are added too, so that `verify --server` can tell the two apart
    wherever the new one is copied to.
    """
    if (evidence := with_models(staged.manifest.evidence, found)) is None:
        return staged
    before = predecessor_of(staged, evidence)
    return staged.with_manifest_fields(evidence=evidence.model_copy(update={"before": before}))


def _reuse_or_run_check(saved: Plan, staged: Staged, verify: Verify) -> BehaviourResult:
    """Checks that the staged model answers like its checkpoint, unless that was done already.

    `save_serving` may have run the check while it wrote the model that `saved` plans. That result
    is returned if the files and the `verify` settings are still the same.
    """
    # verify-hashes has shown that the files are what the manifest says.
    early = staged.checked_while_writing
    if early and early.is_valid_for(verify, staged.manifest.files):
        _log.info(
            "Checked the release's behaviour while writing: %.1f s in save-serving, of which "
            "%.1f s beside the writer",
            early.seconds,
            early.seconds_beside_writer,
        )
        return early.result
    from weightship.checks.behaviour import check_behaviour

    started = time.monotonic()
    found = check_behaviour(saved, staged.folder, verify)
    _log.info(
        "Checked the release's behaviour on the finished files: %.1f s in verify-behaviour",
        time.monotonic() - started,
    )
    return found
