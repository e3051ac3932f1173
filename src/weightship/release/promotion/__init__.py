"""Decides which release is live, moves `latest` to it, and deletes old releases.

docs/promotion.md states the rules for users. Start at `promote`, which carries them out.

Modules:
    promote: Moves `latest`, for a run or for a person, and previews the move for a dry run.
    rules: Whether a release may be promoted, overwritten or deleted, and which state it is in.
    ordering: Compares and sorts releases by their checkpoints, for the rules to go by.
    history: The record of every move of `latest`, which makes rollbacks possible and lasting.
    reverting: Records how a rollout ended, and moves `latest` back after one that failed.
    rollout_owner: Which recipe rolls out a `latest`, for the commands that are given none.
    retention: Deletes the releases that are past `keep`.
    catalogue: Lists releases and finds one by name, for the commands that take a release.
"""
