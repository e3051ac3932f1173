"""A model as a plan holds it, and the steps that plan a release of it. Start at load.py.

No step changes its arguments. One that has something to tell the user returns what it made and,
last, a new list of `Change`s. One that takes a whole `Plan` returns `plan.after(...)` instead.
"""
