"""The ways to start a release: the Python API, a local run, and the flows of deployments.

Importing this package imports no Prefect. Start at pipeline.py: its `make_release` orders the
tasks, and every way in ends there.

    weightship run --direct    calls `make_release` itself
    weightship.run()           api.py, the Python API
    weightship run             local.py finds or starts a server, and local_flow.py runs on it
    a deployment               release.py, which deploy/ registers and serves

promote.py and look_inside.py hold the other deployed flows. The rest is what the flows share:

    form.py        the fields of the UI's run form, and the recipe that they give
    runs.py        the current flow run: its config, name, log, report and final state
    events.py      the events that automations react to
    stopping.py    what a cancel does before and after the commit point
"""
