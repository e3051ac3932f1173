"""Prefect flows, and the order of the steps. Importing this package imports no Prefect."""
