"""Recipes: YAML files that say what to release, and how."""
