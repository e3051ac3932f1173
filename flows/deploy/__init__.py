"""The Prefect server, the deployments on it, and their runner."""
