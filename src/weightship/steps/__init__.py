"""The steps of a release, as plain functions. flows/pipeline.py puts them in order.

Importing a step is cheap: each loads its heavy libraries when it is called.
"""
