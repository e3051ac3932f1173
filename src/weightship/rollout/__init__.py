"""Puts the live release on its server: runs a recipe's `rollout.command`, and checks the server.

docs/rollout.md describes it for users. Start at `attempt.try_rollout`, which rolls out one release.
`tasks/rolling_out.py` decides when that happens, and goes back after a failure.

- `attempt`: the check of the settings before any work, and one release's rollout.
- `command`: fills in and runs the user's command.
- `server`: waits until the server answers like the release.
- `watching`: ends a wait on a signal, or once `latest` has moved on.
- `secrets`: keeps what the settings may hold out of messages.
"""
