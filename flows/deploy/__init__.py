"""Turns a folder of configs into Prefect deployments, and runs the server and runner for them.

A config is a YAML file: a recipe, or the options of an inspect, diff or stats flow. Start at
commands.py.

    commands.py         what `weightship serve` and `weightship deploy` do
    specs.py            reads the configs, and says which deployments they describe
    deployments.py      registers those deployments and their automations on a server
    runner.py           executes the runs of served deployments
    server.py           starts a server of our own, and points Prefect's client at a server
    server_process.py   the child process in which that server runs

Prefect reads its settings as it is imported. So commands.py and server.py import it only inside
`server.connected_to`, and the modules that need it are imported there too.
"""
