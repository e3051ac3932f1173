"""Copies published releases to registries: the Hugging Face Hub, and MLflow. Start at `pushing`.

Modules:
    pushing: Decides what is pushed and what a registry serves, and keeps that equal to `latest`.
    registry: The interface of a registry, `open_registry`, and the translation of clients' errors.
    hub, mlflow_registry: One implementation each, imported only when it is used.
    mlflow_model: Lays a release out as an MLflow model.
    weightship_scorers: The loader that such a model carries if it is a reranker or a reward model.
"""
