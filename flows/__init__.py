"""The ways into a release. Importing this package imports no Prefect.

Start at pipeline.py: its `make_release` orders the tasks, and every way in ends there.

    weightship run --direct    calls `make_release` itself
    weightship.run()           api.py, the Python API
    weightship run             local.py finds or starts a server, and local_flow.py runs on it
    a deployment               release.py, which deploy/ registers and serves
"""
