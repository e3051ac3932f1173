"""Which release is live: the rules, the history of `latest`, and the removal of old releases."""
