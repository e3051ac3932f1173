"""The gate's built-in scores, one for each kind of model.

`metric.Metric` describes what the gate needs of a score. Each other module here defines one as
`METRIC`, and `registry.METRICS` lists them. The descriptions are imported by runs that only reuse
stored scores, so a metric imports torch inside the functions that run a model.
"""
