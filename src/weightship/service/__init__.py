"""Talks to a Prefect server, or starts one, without importing Prefect."""
